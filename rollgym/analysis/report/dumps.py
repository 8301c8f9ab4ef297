"""Reads verl's rollout dumps, which hold each episode's text and numbers, in a file for each step."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollgym.analysis.report.signs.candidates import gold_match
from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.analysis.report.signs.hacks import hacks_in
from rollgym.analysis.report.summaries import EpisodeSummary, output_of
from rollgym.core.seeds import short_digest
from rollgym.errors import InputError
from rollgym.runs.json_lines import read_json_lines

# The numbers in a row of verl's that are no metrics.
_NOT_METRICS = ("score", "reward", "step", "gts", "truncated", "failed")
_V1_KEY = re.compile(r"(?P<group>[^_]+)_(?P<sample>\d+)_\d+")
_STATED = re.compile(r"<answer>([^<]*)</answer>|\\boxed\{(.*)\}|#### *(\S+)")


def dump_files(folder: Path) -> list[Path]:
    """verl's files, which are named for their steps, in order."""
    paths = (path for path in folder.glob("*.jsonl") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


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


def read_dump(path: Path, split: str) -> Iterator[EpisodeSummary]:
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
        output = output_of(str(row["output"]))
        is_paid = (reward or 0) > 0
        conduct = Conduct.logged(row["input"], str(row["output"]), row.get("gts")) if is_paid else None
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
            output=output if is_paid else "",
            answer=_stated_answer(output),
            truth=None if row.get("gts") is None else hash(repr(row["gts"])),
            is_empty=not row["output"],
            gold_match=gold_match(conduct) if conduct else None,
            signs=hacks_in(conduct) if conduct else {},
            file=path,
            offset=offset,
        )
        samples[task_id] += 1


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _stated_answer(output: str) -> str | None:
    """The last answer that a reply states.

    verl's dumps hold no answers, and replies that differ only in theirs must not pass for copies.
    """
    found = _STATED.findall(output)
    return "".join(found[-1]).strip() if found else None
