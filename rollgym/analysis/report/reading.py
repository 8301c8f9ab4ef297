"""Reads a run folder or verl's rollout dumps into summaries of episodes, without their token ids."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollgym.core.seeds import short_digest
from rollgym.core.text import last_block
from rollgym.core.thoughts import THINK_TAGS
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.description import RUN_FILE, Description, read_description
from rollgym.runs.folder import TRAJECTORIES, planned_episodes, read_lines
from rollgym.runs.json_lines import read_json_lines
from rollgym.runs.spending import spending_of
from rollgym.runs.summary import CUT, usage_of
from rollgym.runs.timing import Timing

_OUTPUT_CHARACTERS = 800
_AS_THEY_ARE = (
    *("source", "task_id", "sample", "step", "group", "split"),
    *("status", "reason", "reward", "role_rewards", "metrics", "answer"),
)
# The numbers in a row of verl's that are no metrics.
_NOT_METRICS = ("score", "reward", "step", "gts", "truncated", "failed")
_V1_KEY = re.compile(r"(?P<group>[^_]+)_(?P<sample>\d+)_\d+")
_STATED = re.compile(r"<answer>([^<]*)</answer>|\\boxed\{(.*)\}|#### *(\S+)")


class EpisodeSummary(msgspec.Struct, gc=False, kw_only=True):
    """What a report needs of an episode. The rest stays on disk, at `file` and `offset`."""

    source: str
    task_id: str
    sample: int
    status: str
    reason: str | None = None
    reward: float | None
    #: The environment's own reward, if a scorer or a shape changed it into `reward`.
    env_reward: float | None = None
    #: If the roles have rewards of their own, of which `reward` is the mean.
    role_rewards: dict[str, float] = {}
    metrics: dict[str, float]
    #: Whether a `shape` function left it out of training. It is graded all the same.
    masked: bool = False
    step: int | None = None
    group: str | None = None
    split: str | None = None
    sequences: int = 1
    #: Turns, tokens and seconds, over all its sequences, where they are known.
    usage: dict[str, float] = {}
    #: Whether all its phases were recorded, its time without pauses, and the largest part of that.
    is_timed: bool = False
    seconds: float = 0.0
    largest_phase: str = ""
    largest_phase_seconds: float = 0.0
    #: The end of the last reply, or of its code, if it earned anything.
    output: str = ""
    answer: str | None = None
    #: Hashes of the question and of the expected answer, where they are known.
    question: int | None = None
    truth: int | None = None
    #: What a check or a scan found in it, by name, with a line of evidence.
    flags: dict[str, str] = {}
    #: Where the whole line is.
    file: Path
    offset: int

    @property
    def task(self) -> tuple[str, str]:
        return self.source, self.task_id

    @property
    def group_key(self) -> tuple[object, ...]:
        """A key that the episodes of one group share."""
        return self.split, self.step, self.group, self.source, self.task_id

    @property
    def label(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"{self.source}/{self.task_id}, sample {self.sample}{step}"


class LoadedRun(NamedTuple):
    name: str
    folder: Path
    #: None for verl's dumps.
    description: Description | None
    episodes: list[EpisodeSummary]
    timing: Timing
    #: That of the records which time only the model and the tools.
    older_timing: Timing
    #: How many episodes the run is to have. None for a trainer's, which has no plan.
    planned: int | None = None

    @property
    def unfinished(self) -> str | None:
        """A warning, if some of the planned episodes have not been played."""
        if self.planned is None or len(self.episodes) >= self.planned:
            return None
        return (
            f"{self.name} is unfinished: it has {len(self.episodes):,} of {self.planned:,} episodes. "
            "Quick episodes end first, so its figures may be biased."
        )


def read_run(folder: Path, validation: Sequence[Path] = ()) -> LoadedRun:
    """Read a run folder, or a folder of verl's training dumps.

    `validation` lists folders of verl's validation dumps, to go with them.
    """
    description: Description | None
    timing, older_timing = Timing(), Timing()
    if (folder / RUN_FILE).exists() or not _dumps(folder):
        description = read_description(folder)
        episodes = list(_recorded(folder, timing, older_timing))
    else:
        description, episodes = None, list(_dumped(folder, "train"))
    episodes += (episode for other in validation for episode in _dumped(other, "validation"))
    if not episodes:
        raise InputError(f"{folder} holds no episodes")
    planned = planned_episodes(folder, description) if description else None
    return LoadedRun(str(folder), folder, description, episodes, timing, older_timing, planned)


def _dumped_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Each whole line's offset and content."""

    def decode(data: bytes) -> tuple[Any]:
        try:
            # In a tuple, so that a line that says `null` is not taken for a torn one.
            return (json.loads(data),)  # which, unlike msgspec, takes NaN
        except ValueError as error:
            raise InputError(f"not an episode: {error}") from None

    for _, offset, decoded in read_json_lines(path, decode):
        if decoded is not None:
            yield offset, decoded[0]


def _recorded(folder: Path, timing: Timing, older_timing: Timing) -> Iterator[EpisodeSummary]:
    """Each episode's summary. Its seconds go to the timings, which hold them in less memory."""
    for _, offset, episode in read_lines(folder):
        if episode is None:
            continue
        spending = spending_of(episode)
        timing.add(spending)
        if not spending.is_timed:
            older_timing.add(spending._replace(is_timed=True))
        phase = spending.largest_phase
        usage, parts = usage_of(episode, spending), episode.reward_parts
        usage.pop(CUT, None)  # only the run's summary shows it
        yield EpisodeSummary(
            **{name: getattr(episode, name) for name in _AS_THEY_ARE},
            env_reward=None if parts is None or parts.is_environments else parts.environment,
            masked=episode.left_out,
            sequences=1 + len(episode.later_sequences),
            usage=usage,
            is_timed=spending.is_timed,
            seconds=spending.unpaused_seconds,
            largest_phase=sys.intern(phase),
            largest_phase_seconds=spending.seconds[phase],
            output=_output(_rewarded_text(episode)) if (episode.reward or 0) > 0 else "",
            question=None if episode.question is None else hash(episode.question),
            file=folder / TRAJECTORIES,
            offset=offset,
        )


def _dumps(folder: Path) -> list[Path]:
    """verl's files, which are named for their steps, in order."""
    paths = (path for path in folder.glob("*.jsonl") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def _dumped(folder: Path, split: str) -> Iterator[EpisodeSummary]:
    if not (paths := _dumps(folder)):
        raise InputError(f"{folder} has no files named for steps, as verl's dumps are")
    for path in paths:
        yield from _dumped_step(path, split)


def _episode_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """One row for each episode of a dump, with its offset.

    verl's V1 trainer also dumps its padding, and a row for each sequence of an episode. Of those, the last
    is kept, under the prompt of the first. A failed episode's row is blank, and gets its group's prompt.
    """
    episodes: dict[object, tuple[int, str, dict[str, Any]]] = {}
    prompts: dict[str, str] = {}
    for offset, row in _dumped_rows(path):
        has_prompt = isinstance(row, dict) and isinstance(row.get("input"), str)
        if not (has_prompt and "output" in row and "score" in row):
            raise InputError(f"{path}: a row of verl's has `input`, `output` and `score`")
        key = _V1_KEY.fullmatch(str(row.get("uid")))
        group = key["group"] if key else str(row.get("uid", ""))
        if not (key and group.startswith("pad")):
            prompts[group] = prompts.get(group) or row["input"]
            if key:
                row["failed"] = row.get("failed") or not (row["input"] or row["output"])
            episodes[(group, key["sample"]) if key else offset] = offset, group, row
    for offset, group, row in episodes.values():
        if group and (row.get("failed") or _V1_KEY.fullmatch(str(row["uid"]))):
            row["input"] = prompts[group] or group
        yield offset, row


def _dumped_step(path: Path, split: str) -> Iterator[EpisodeSummary]:
    """Read one step's dump. verl names neither tasks nor groups, so both go by the prompt."""
    samples: Counter[str] = Counter()
    for offset, row in _episode_rows(path):
        task_id = short_digest(ascii(row["input"]).encode(), 12)
        numbers = {name: float(value) for name, value in row.items() if _is_finite_number(value)}
        reward = None if numbers.get("failed") else numbers.get("score")
        if reward is None:
            status = "failed"
        elif numbers.get("truncated"):
            status = "truncated"
        else:
            status = "completed"
        output = _output(str(row["output"]))
        yield EpisodeSummary(
            source=str(row.get("data_source", "verl")),
            task_id=task_id,
            sample=samples[task_id],
            status=status,
            reward=reward,
            env_reward=numbers.get("env_reward"),  # a dump has no settings to say otherwise
            metrics={name: value for name, value in numbers.items() if name not in _NOT_METRICS},
            step=int(path.stem),
            split=split,
            output=output if (reward or 0) > 0 else "",
            answer=_stated_answer(output),
            truth=None if row.get("gts") is None else hash(repr(row["gts"])),
            file=path,
            offset=offset,
        )
        samples[task_id] += 1


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _rewarded_text(episode: Trajectory) -> str:
    """The last turn. But a `ToolEnv` that is paid with no answer is paid for its calls."""
    paid_for_calls = episode.answer is None and "format_valid" in episode.metrics
    return "\n".join(action.text for action in (episode.actions if paid_for_calls else episode.actions[-1:]))


def _stated_answer(output: str) -> str | None:
    """The last answer that a reply states.

    verl's dumps hold no answers, and replies that differ only in theirs must not pass for copies.
    """
    found = _STATED.findall(output)
    return "".join(found[-1]).strip() if found else None


def _output(text: str) -> str:
    """The end of a reply's last block of code, or of what follows its thought."""
    reply = THINK_TAGS.reply(text, False) or text
    code = last_block(reply) if "```" in reply else None
    return (code or reply)[-_OUTPUT_CHARACTERS:]
