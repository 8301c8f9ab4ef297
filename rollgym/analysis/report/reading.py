"""Reads a run folder or verl's rollout dumps into brief records, without their token ids."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollgym.core.fences import last_block
from rollgym.errors import InputError
from rollgym.rollout.record import FORMAT
from rollgym.rollout.trajectory import MID_TURN
from rollgym.runs.folder import SETTINGS, TRAJECTORIES, read_settings
from rollgym.runs.json_lines import read_json_lines
from rollgym.runs.settings import has_scorer
from rollgym.runs.usage import CUT, usage_of

_OUTPUT_CHARACTERS = 800
_STATED = re.compile(r"<answer>([^<]*)</answer>|\\boxed\{(.*)\}|#### *(\S+)")


class Brief(msgspec.Struct, gc=False, kw_only=True):
    source: str
    task_id: str
    sample: int
    status: str
    reason: str | None = None
    reward: float | None
    #: The environment's own reward, if a scorer had a share in `reward`.
    env_reward: float | None = None
    metrics: dict[str, float]
    step: int | None = None
    group: str | None = None
    split: str | None = None
    #: Turns, tokens and seconds, where they are known.
    usage: dict[str, float] = {}
    #: The end of the last reply, or of its code, if it earned anything.
    output: str = ""
    answer: str | None = None
    #: Hashes of the question and of the expected answer, where they are known.
    question: int | None = None
    truth: int | None = None
    #: Where the whole line is.
    file: Path
    offset: int

    @property
    def task(self) -> tuple[str, str]:
        return self.source, self.task_id

    @property
    def siblings(self) -> tuple[object, ...]:
        """The same for the episodes of one group."""
        return self.split, self.step, self.group, self.source, self.task_id

    @property
    def label(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"{self.source}/{self.task_id}, sample {self.sample}{step}"


class Run(NamedTuple):
    name: str
    folder: Path
    #: Empty for verl's dumps.
    settings: dict[str, Any]
    episodes: list[Brief]


class _Segment(msgspec.Struct, gc=False):
    origin: str
    start: int
    end: int
    text: str
    seconds: float | None = None
    finish: str | None = None
    trim: int = 0
    cut: int = 0


class _Line(msgspec.Struct):
    source: str
    task_id: str
    sample: int
    status: str
    reason: str | None
    reward: float | None
    metrics: dict[str, float]
    segments: list[_Segment]
    format: int = FORMAT
    question: str | None = None
    answer: str | None = None
    step: int | None = None
    group: str | None = None
    split: str | None = None


def read_run(folder: Path, validation: Sequence[Path] = ()) -> Run:
    """`validation` lists folders of verl's validation dumps, to go with its training dumps in `folder`."""
    if (folder / SETTINGS).exists() or not _dumps(folder):
        settings = read_settings(folder)
        episodes = list(_recorded(folder / TRAJECTORIES, scored=has_scorer(settings)))
    else:
        settings, episodes = {}, list(_dumped(folder, "train"))
    episodes += (episode for other in validation for episode in _dumped(other, "validation"))
    if not episodes:
        raise InputError(f"{folder} holds no episodes")
    return Run(str(folder), folder, settings, episodes)


def _lines(path: Path, decode: Callable[[bytes], Any]) -> Iterator[tuple[int, Any]]:
    """Each whole line's offset and content."""

    def decode_episode(data: bytes) -> tuple[Any]:
        try:
            # In a tuple, so that a line that says `null` is not taken for a torn one.
            return (decode(data),)
        except (ValueError, msgspec.DecodeError) as error:
            raise InputError(f"not an episode: {error}") from None

    for _, offset, decoded in read_json_lines(path, decode_episode):
        if decoded is not None:
            yield offset, decoded[0]


def _recorded(path: Path, *, scored: bool) -> Iterator[Brief]:
    for offset, line in _lines(path, msgspec.json.Decoder(_Line).decode):
        if line.format != FORMAT:
            raise InputError(f"{path} has format {line.format}, and this rollgym reads {FORMAT}")
        usage = usage_of(line.segments)
        del usage[CUT]  # only the run's summary shows it
        yield Brief(
            **{name: getattr(line, name) for name in _KEPT},
            env_reward=line.metrics.get("env_reward") if scored else None,
            usage=usage,
            output=_output(_last_turn(line.segments)) if (line.reward or 0) > 0 else "",
            question=None if line.question is None else hash(line.question),
            file=path,
            offset=offset,
        )


_KEPT = (
    "source",
    "task_id",
    "sample",
    "status",
    "reason",
    "reward",
    "metrics",
    "answer",
    "step",
    "group",
    "split",
)


def _dumps(folder: Path) -> list[Path]:
    return sorted(
        (path for path in folder.glob("*.jsonl") if path.stem.isdecimal()), key=lambda p: int(p.stem)
    )


def _dumped(folder: Path, split: str) -> Iterator[Brief]:
    """verl writes a file for each step, and names neither tasks nor groups. Both go by the prompt."""
    if not (paths := _dumps(folder)):
        raise InputError(f"{folder} has no files named for steps, as verl's dumps are")
    for path in paths:
        samples: dict[str, int] = {}
        for offset, row in _lines(path, json.loads):  # which, unlike msgspec, takes NaN
            if not (
                isinstance(row, dict)
                and isinstance(row.get("input"), str)
                and "output" in row
                and "score" in row
            ):
                raise InputError(f"{path}: a row of verl's has `input`, `output` and `score`")
            task_id = hashlib.sha256(ascii(row["input"]).encode()).hexdigest()[:12]
            samples[task_id] = samples.get(task_id, -1) + 1
            numbers = {k: float(v) for k, v in row.items() if isinstance(v, int | float) and abs(v) < 1e300}
            reward = None if numbers.pop("failed", 0) else numbers.get("score")
            output = _output(str(row["output"]))
            yield Brief(
                source=str(row.get("data_source", "verl")),
                task_id=task_id,
                sample=samples[task_id],
                status="failed"
                if reward is None
                else "truncated"
                if numbers.get("truncated")
                else "completed",
                reward=reward,
                env_reward=numbers.get("env_reward"),  # a dump has no settings to say otherwise
                metrics={
                    k: v
                    for k, v in numbers.items()
                    if k not in ("score", "reward", "step", "gts", "truncated")
                },
                step=int(path.stem),
                split=split,
                output=output if (reward or 0) > 0 else "",
                answer=_stated(output),
                truth=None if row.get("gts") is None else hash(repr(row["gts"])),
                file=path,
                offset=offset,
            )


def _last_turn(segments: list[_Segment]) -> str:
    """An episode may end on an observation, and a resumed turn has several segments."""
    text, open_turn = "", False
    for segment in segments:
        if segment.origin == "policy":
            text = text * open_turn + segment.text[: len(segment.text) - segment.trim]
            open_turn = segment.finish in MID_TURN
    return text


def _stated(output: str) -> str | None:
    """verl's dumps hold no answers, and replies that differ only in theirs must not pass for copies."""
    return "".join(found[-1]).strip() if (found := _STATED.findall(output)) else None


def _output(text: str) -> str:
    reply = text.rpartition("</think>")[2]
    return (("```" in reply and last_block(reply)) or reply)[-_OUTPUT_CHARACTERS:]
