"""The immutable pieces of an episode: what the policy sampled, and what the environment answered."""

import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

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
    `thinking` says that it began inside a thought, which the template or an earlier turn opened.
    A `summary` was asked for because the context was full. It is trained, but the environment never sees it.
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
    summary: bool = False
    thinking: bool = False

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.logprobs):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.logprobs)} log-probs")


class EnvSegment(Struct, frozen=True, kw_only=True):
    """An observation. `cut` counts the tokens that a limit removed. An inline one has no `messages`.

    `calls` counts the tool calls that it answers. A reminder answers none.
    `trim` counts the last characters of `text` that are not the environment's, but ask for a summary.
    """

    origin: ClassVar[Literal["env"]] = "env"
    ids: tuple[int, ...]
    text: str
    seconds: float = 0.0
    cut: int = 0
    messages: tuple[Message, ...] = ()
    calls: int = 0
    trim: int = 0

    @property
    def role(self) -> str | None:
        return self.messages[0].role if self.messages else None


Segment = PolicySegment | EnvSegment


class EpisodeSequence(Struct, frozen=True, kw_only=True):
    """One exact token sequence: a prompt, and the segments after it. An episode has one for each context."""

    prompt: tuple[int, ...] = ()
    segments: tuple[Segment, ...] = ()
    #: The prompt before any template, and the tools as they were described to it.
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    #: Why it began, such as "restart". None for an episode's first.
    cause: str | None = None
    #: What answered the last turn of the sequence before. Its ids, if it has any, end the prompt.
    observation: EnvSegment | None = None
    #: Whether the first turn of a later sequence begins inside a thought.
    thinking: bool = False

    def __post_init__(self) -> None:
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
    def response_tokens(self) -> int:
        """The length of the response, and of an observation that was new when it came in the prompt."""
        return sum(len(segment.ids) for segment in (*filter(None, [self.observation]), *self.segments))

    @property
    def text(self) -> str:
        """The response, for reading. Tokenising it need not give `response_ids`."""
        return "".join(segment.text for segment in self.segments)


def as_played(sequences: Iterable[EpisodeSequence]) -> list[Segment]:
    """The turns and observations as the environment saw them: one conversation, with no summaries."""
    played: list[Segment] = []
    for sequence in sequences:
        for segment in (*filter(None, [sequence.observation]), *sequence.segments):
            if segment.origin == "env" and segment.trim:
                played.append(replace(segment, text=segment.text[: -segment.trim], trim=0))
            elif segment.origin == "env" or not segment.summary:
                played.append(segment)
    while played and played[-1].origin == "env":
        played.pop()
    return played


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
