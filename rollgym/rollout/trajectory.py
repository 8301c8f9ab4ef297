"""An episode as immutable segments. Ids, mask and log-probs are derived, so they cannot disagree."""

import zlib
from array import array
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.records import Action, Turn
from rollgym.core.task import Message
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

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.logprobs):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.logprobs)} log-probs")


class EnvSegment(Struct, frozen=True, kw_only=True):
    """An observation. `cut` counts the tokens that a limit removed. An inline one has no `messages`."""

    origin: ClassVar[Literal["env"]] = "env"
    ids: tuple[int, ...]
    text: str
    seconds: float = 0.0
    cut: int = 0
    messages: tuple[Message, ...] = ()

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


class Trajectory(Struct, frozen=True, kw_only=True):
    """One episode. Only a completed or truncated one has a reward."""

    task_id: str
    source: str
    sample: int
    status: Status
    reason: str | None = None
    reward: float | None = None
    metrics: dict[str, float] = {}
    prompt: tuple[int, ...] = ()
    segments: tuple[Segment, ...] = ()
    checkpoint: Checkpoint | None = None
    #: How many tokens the `prompt_tokens` limit took from the prompt.
    prompt_cut: int = 0
    #: The task's own words, the prompt before any template, and the policy's final answer.
    question: str | None = None
    messages: tuple[Message, ...] = ()
    answer: str | None = None

    def __post_init__(self) -> None:
        if (self.reward is None) != (self.status in ("aborted", "failed")):
            raise ValueError(f"a {self.status} episode cannot have the reward {self.reward}")
        if self.segments and self.segments[-1].origin == "env":
            raise ValueError("a trajectory cannot end on an observation")

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.prompt)

    @property
    def response_ids(self) -> list[int]:
        ids: list[int] = []
        for segment in self.segments:
            ids += segment.ids
        return ids

    @property
    def loss_mask(self) -> list[int]:
        mask: list[int] = []
        for segment in self.segments:
            mask += [int(segment.origin == "policy" and not segment.masked)] * len(segment.ids)
        return mask

    @property
    def logprobs(self) -> list[float]:
        """0.0 for the environment's tokens."""
        logprobs: list[float] = []
        for segment in self.segments:
            logprobs += segment.logprobs if segment.origin == "policy" else [0.0] * len(segment.ids)
        return logprobs

    @property
    def text(self) -> str:
        """The response, for reading. Tokenising it need not give `response_ids`."""
        return "".join(segment.text for segment in self.segments)

    def masked(self) -> "Trajectory":
        """A copy whose tokens so far stay out of the loss, for resuming under new weights."""
        segments = (replace(s, masked=True) if s.origin == "policy" else s for s in self.segments)
        return replace(self, segments=tuple(segments))

    def to_json(self) -> str:
        """A line of `trajectories.jsonl`, with the server's metadata kept."""
        from rollgym.rollout import record

        return record.encode(self, with_meta=True).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Trajectory":
        from rollgym.rollout import record

        return record.restore(record.decode(text))
