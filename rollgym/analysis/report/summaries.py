"""What a report keeps of each episode."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from rollgym.analysis.report.signs.candidates import GoldMatch, gold_match
from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.analysis.report.signs.hacks import as_evidence, hacks_in
from rollgym.analysis.report.signs.tool_use import STRAY_CALL, ToolResult, stray_call, tool_results
from rollgym.core.text import last_block
from rollgym.core.thoughts import THINK_TAGS
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.spending import Spending
from rollgym.runs.summary import CUT, usage_of

T = TypeVar("T")
_OUTPUT_CHARACTERS = 800
_IDENTITY = ("source", "task_id", "sample", "step", "group", "split", "status", "reward")
_AS_THEY_ARE = (*_IDENTITY, "reason", "role_rewards", "metrics", "answer")


class LineMoved(InputError):
    """A run that resumes rewrites its file, and then another line may be at an episode's offset."""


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
    #: Whether the policy wrote nothing at all.
    is_empty: bool = False
    #: Known only for an episode that earned something.
    gold_match: GoldMatch | None = None
    tool_results: tuple[ToolResult, ...] = ()
    #: For the flag of each hack, stray call or scan that it was searched for, the evidence, or None.
    signs: dict[str, str | None] = {}
    #: The flags that a finding reports it for, each with a line of evidence.
    flags: dict[str, str] = {}
    #: Where the whole line is.
    file: Path
    offset: int

    def read_line(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.readline().strip()

    def read_again(self, parse: Callable[[bytes], T], is_same: Callable[[T, Self], bool]) -> T:
        with suppress(FileNotFoundError, InputError, ValueError):
            if is_same(found := parse(self.read_line()), self):
                return found
        raise LineMoved(f"{self.file} changed while it was read: {self.label} is not where it was")

    def trajectory(self, decode: Callable[[bytes], Trajectory]) -> Trajectory:
        return self.read_again(decode, _is_record_of)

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


def _is_record_of(record: Trajectory, episode: EpisodeSummary) -> bool:
    return all(getattr(record, name) == getattr(episode, name) for name in _IDENTITY)


def summary_of(episode: Trajectory, spending: Spending, file: Path, offset: int) -> EpisodeSummary:
    phase = spending.largest_phase
    usage, parts = usage_of(episode, spending), episode.reward_parts
    usage.pop(CUT, None)  # only the run's summary shows it
    is_paid = parts is not None and max(episode.reward or 0, parts.environment) > 0
    conduct = Conduct.of(episode) if is_paid else None
    signs = hacks_in(conduct) if conduct else {}
    if stray := stray_call(episode):
        signs[STRAY_CALL] = as_evidence(stray)
    turns = (segment for segment in episode.all_segments if segment.origin == "policy")
    return EpisodeSummary(
        **{name: getattr(episode, name) for name in _AS_THEY_ARE},
        env_reward=None if parts is None or parts.is_environments else parts.environment,
        masked=episode.left_out,
        sequences=1 + len(episode.later_sequences),
        usage=usage,
        is_timed=spending.is_timed,
        seconds=spending.unpaused_seconds,
        largest_phase=sys.intern(phase),
        largest_phase_seconds=spending.seconds[phase],
        output=output_of(_rewarded_text(episode)) if (episode.reward or 0) > 0 else "",
        question=None if episode.question is None else hash(episode.question),
        is_empty=not any(turn.ids or turn.text or turn.tool_calls for turn in turns),
        gold_match=gold_match(conduct) if conduct else None,
        tool_results=tool_results(episode),
        signs=signs,
        file=file,
        offset=offset,
    )


def _rewarded_text(episode: Trajectory) -> str:
    """The last turn. But a `ToolEnv` that is paid with no answer is paid for its calls."""
    paid_for_calls = episode.answer is None and "format_valid" in episode.metrics
    return "\n".join(action.text for action in (episode.actions if paid_for_calls else episode.actions[-1:]))


def output_of(text: str) -> str:
    """The end of a reply's last block of code, or of what follows its thought."""
    reply = THINK_TAGS.reply(text, False) or text
    code = last_block(reply) if "```" in reply else None
    return (code or reply)[-_OUTPUT_CHARACTERS:]
