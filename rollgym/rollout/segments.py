"""The immutable pieces of an episode: what the policy sampled, and what the environment answered."""

import zlib
from array import array
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct

from rollgym.core.records import Action, Call, Turn
from rollgym.core.task import Message
from rollgym.policies.chat.wire import Usage
from rollgym.policies.policy import LogprobKind, WeightSpan

Status = Literal["completed", "truncated", "aborted", "failed"]
SegmentEnd = Literal["tag", "eos", "length", "abort", "step"]
#: After these, the next segment goes on with the same turn.
MID_TURN = ("abort", "step")


def checksum(ids: Sequence[int], before: int = 0) -> int:
    """CRC-32 of ids as 64-bit integers, continuing that of the ids before them."""
    return zlib.crc32(array("q", ids), before)


class PolicySegment(Struct, frozen=True, kw_only=True):
    """The ids kept from one generation.

    `crc` covers every id up to this segment's end, prompt included, as they stood when it was sampled.
    `ranked` is a beam's texts and log-probs, best first; the ids are then those of the best.
    `trim` counts the last characters of `text` that the environment did not get, such as the end marker.
    A chat API's turn has no ids. It has the `tool_calls` that the API read, and the `usage` that it counted.
    `quoted_answers` counts the turn's answer tags that were no stops, since they stood in a thought.
    A turn's last segment has the whole turn as `plain` text, with `<think>` tags, if the model has other
    markers, and as a `message` with `tool_calls`, if it made native calls.
    """

    origin: ClassVar[Literal["policy"]] = "policy"
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    text: str
    finish: SegmentEnd
    stop: tuple[str, ...]
    temperature: float
    logprob_kind: LogprobKind
    crc: int
    seconds: float = 0.0
    weight_versions: tuple[WeightSpan, ...] = ()
    masked: bool = False
    meta: dict[str, Any] = {}
    per_token: dict[str, list[Any]] = {}
    trim: int = 0
    choices: str | None = None
    ranked: tuple[tuple[str, float], ...] = ()
    tool_calls: tuple[Call, ...] = ()
    usage: Usage | None = None
    quoted_answers: int = 0
    plain: str | None = None
    message: Message | None = None

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.logprobs):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.logprobs)} log-probs")


class EnvSegment(Struct, frozen=True, kw_only=True):
    """An observation. `cut` counts the tokens that a limit removed. An inline one has no `messages`.

    `calls` counts the tool calls that it answers. A reminder answers none.
    """

    origin: ClassVar[Literal["env"]] = "env"
    ids: tuple[int, ...]
    text: str
    seconds: float = 0.0
    cut: int = 0
    messages: tuple[Message, ...] = ()
    calls: int = 0

    @property
    def role(self) -> str | None:
        return self.messages[0].role if self.messages else None


Segment = PolicySegment | EnvSegment


class Checkpoint(Struct, frozen=True):
    """What an aborted episode needs, beside its segments, to go on in another process."""

    tokenizer: str
    seed: int
    state: Any
    actions: tuple[Action, ...]
    turn: Turn
    thinking: bool
    pending: EnvSegment | None
    #: The state of the environment's `np_random`.
    random: str | None = None
    turn_rewards: tuple[float, ...] = ()
    #: The names of the tools that the episode chose, and for each whether its class lists it.
    tools: dict[str, bool] | None = None
