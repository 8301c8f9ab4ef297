"""What an episode spent: turns, tokens and seconds."""

from collections.abc import Sequence
from typing import Protocol

from rollgym.policies.chat.wire import Usage
from rollgym.rollout.segments import MID_TURN

CUT = "observation_tokens_cut"
_NAMES = ("turns", "sampled_tokens", "observation_tokens", CUT, "model_seconds", "tool_seconds")


class _Segment(Protocol):
    """A whole stored segment, or the few fields of one that a report decodes."""

    start: int
    end: int
    cut: int
    seconds: float | None
    usage: Usage | None
    summary: bool

    @property
    def origin(self) -> str: ...

    @property
    def finish(self) -> str | None: ...


def usage_of(segments: Sequence[_Segment]) -> dict[str, float]:
    usage = dict.fromkeys(_NAMES, 0.0)
    for segment in segments:
        sampled = segment.origin == "policy"
        if sampled and segment.finish not in MID_TURN and not segment.summary:
            usage["turns"] += 1
        usage["sampled_tokens" if sampled else "observation_tokens"] += segment.end - segment.start
        usage["model_seconds" if sampled else "tool_seconds"] += segment.seconds or 0
        usage[CUT] += segment.cut
    turns = [segment for segment in segments if segment.origin == "policy"]
    if turns and not segments[-1].end:
        # A chat API gives no ids. It may count tokens, but does not tell an observation's from the rest.
        del usage["sampled_tokens"], usage["observation_tokens"], usage[CUT]
        if counts := [turn.usage for turn in turns if turn.usage]:
            usage["sampled_tokens"] = sum(count.completion_tokens for count in counts)
            usage["prompt_tokens"] = sum(count.prompt_tokens for count in counts)
    return usage
