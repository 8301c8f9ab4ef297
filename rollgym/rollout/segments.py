"""The immutable pieces of an episode: what the policy sampled, and what the environment answered."""

import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.records import MAIN_ROLE, Call
from rollgym.core.task import Message
from rollgym.policies.chat.wire import Usage
from rollgym.policies.policy import LogprobKind, WeightSpan

SegmentEnd = Literal["tag", "eos", "length", "abort", "step"]
#: After these, the next segment goes on with the same turn.
MID_TURN = ("abort", "step")


def checksum(ids: Sequence[int], before: int = 0) -> int:
    """CRC-32 of ids as 64-bit integers, continuing that of the ids before them."""
    return zlib.crc32(array("q", ids), before)


class _Segment(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="origin"):
    #: Its place in `response_ids`, once it has joined a sequence.
    start: int = -1
    end: int = -1
    ids: tuple[int, ...] = ()
    text: str
    #: The time that the model or the environment took.
    seconds: float = 0.0

    def placed_at(self, start: int) -> Self:
        return replace(self, start=start, end=start + len(self.ids))


class PolicySegment(_Segment, frozen=True, kw_only=True, tag="policy"):
    """The ids kept from one generation. A turn has several if it was aborted or paused on the way."""

    origin: ClassVar[Literal["policy"]] = "policy"
    logprobs: tuple[float, ...] = ()
    finish: SegmentEnd
    stop: tuple[str, ...] = ()
    temperature: float
    logprob_kind: LogprobKind
    #: The checksum of every id up to this segment's end, prompt included, taken when it was sampled.
    crc: int
    #: Which weights sampled which stretch of `response_ids`.
    weight_versions: tuple[WeightSpan, ...] = ()
    #: How many of the tokens before it the server found in its cache, if it said so.
    cached_tokens: int | None = None
    #: The log-probs again, if the tokens were taken out of the loss. A stored line has 0.0 under mask 0.
    masked_logprobs: tuple[float, ...] | None = None
    #: What the server said beside the tokens. A run folder does not keep these two.
    meta: dict[str, Any] = {}
    per_token: dict[str, list[Any]] = {}
    #: How many last characters of `text` the environment did not get, such as the end marker.
    trim: int = 0
    #: The name of a constrained turn's choices, and a beam's texts and log-probs, best first.
    choices: str | None = None
    ranked: tuple[tuple[str, float], ...] = ()
    #: A chat API's turn has no ids. It has the calls that the API read, and the tokens that it counted.
    tool_calls: tuple[Call, ...] = ()
    usage: Usage | None = None
    #: The model that the server named in its reply, if it named one.
    model: str | None = None
    #: How many of the turn's answer tags were no stops, since they stood in a thought.
    quoted_answers: int = 0
    #: In a turn's last segment, the whole turn with `<think>` tags, if the model has other markers.
    plain: str | None = None
    #: In a turn's last segment, the whole turn as a message with `tool_calls`, if it made native calls.
    message: Message | None = None
    #: Whether it was asked for because the context was full. It is trained, but is no turn of the episode.
    summary: bool = False
    #: Whether it began inside a thought, which the template or an earlier turn opened.
    thinking: bool = False

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.logprobs):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.logprobs)} log-probs")

    @property
    def masked(self) -> bool:
        return self.masked_logprobs is not None


class EnvSegment(_Segment, frozen=True, kw_only=True, tag="env"):
    """An observation."""

    origin: ClassVar[Literal["env"]] = "env"
    #: How many tokens a limit removed. Text of over 131,072 characters is tokenised only until it is well
    #: past the limit, so this is then an estimate, and `messages` hold only that part.
    cut: int = 0
    #: Empty if it continues the assistant's turn.
    messages: tuple[Message, ...] = ()
    #: How many tool calls it answers. A reminder answers none.
    calls: int = 0
    #: Whether it ends with the request for a summary, and how many characters of `text` that is.
    asks_for_summary: bool = False
    trim: int = 0

    @property
    def role(self) -> str | None:
        return self.messages[0].role if self.messages else None


Segment = PolicySegment | EnvSegment


def out_of_loss(segment: Segment) -> Segment:
    return replace(segment, masked_logprobs=segment.logprobs) if segment.origin == "policy" else segment


class ExactTokens(Struct, frozen=True, kw_only=True):
    """A prompt and the segments after it. Ids, mask and log-probs are derived, so they cannot disagree."""

    #: The prompt's ids. A stored line has them as `prompt_ids`.
    prompt: tuple[int, ...] = ()
    #: The response, divided into the policy's turns and the environment's observations.
    segments: tuple[Segment, ...] = ()
    #: The prompt before any template.
    messages: tuple[Message, ...] = ()
    #: The tools as they were described to the template, for native calls.
    tools: tuple[dict[str, Any], ...] = ()
    #: Whose tokens they are, for an agent with several roles. A stored line leaves out the default.
    role: str = MAIN_ROLE

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that the model read before its first turn."""
        return list(self.prompt)

    @property
    def response_ids(self) -> list[int]:
        """The ids after the prompt: the sampled ones, and the observations between them."""
        ids: list[int] = []
        for segment in self.segments:
            ids += segment.ids
        return ids

    @property
    def loss_mask(self) -> list[int]:
        """1 for each id of the response that is to be trained on."""
        mask: list[int] = []
        for segment in self.segments:
            mask += [int(segment.origin == "policy" and not segment.masked)] * len(segment.ids)
        return mask

    @property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob of each id of the response, and 0.0 for the environment's."""
        logprobs: list[float] = []
        for segment in self.segments:
            logprobs += segment.logprobs if segment.origin == "policy" else [0.0] * len(segment.ids)
        return logprobs

    @property
    def text(self) -> str:
        """The response, for reading. Tokenising it need not give `response_ids`."""
        return "".join(segment.text for segment in self.segments)


class EpisodeSequence(ExactTokens, frozen=True, kw_only=True):
    """One exact token sequence. An episode has one for each context."""

    #: Why it began, such as "restart". None for an episode's first, and for each role's.
    cause: str | None = None
    #: What answered the last turn of the sequence before. Its ids end the prompt, which it points into.
    observation: EnvSegment | None = None
    #: Whether the first turn of a later sequence begins inside a thought.
    thinking: bool = False
    #: False for an untrained role's, whose mask is all 0.
    trained: bool = True

    @property
    def new_segments(self) -> tuple[Segment, ...]:
        """All that no earlier sequence holds: the `observation`, and then the response."""
        return (self.observation, *self.segments) if self.observation else self.segments

    @property
    def response_tokens(self) -> int:
        """The length of the response, and of an observation that was new when it came in the prompt."""
        return sum(len(segment.ids) for segment in self.new_segments)


def as_played(sequences: Iterable[EpisodeSequence]) -> list[Segment]:
    """The turns and observations as the environment saw them: one conversation, with no summaries."""
    played: list[Segment] = []
    for sequence in (one for one in sequences if one.trained):
        for segment in sequence.new_segments:
            if segment.origin == "env" and segment.asks_for_summary:
                own_text = segment.text[: -segment.trim]
                played.append(replace(segment, text=own_text, asks_for_summary=False, trim=0))
            elif segment.origin == "env" or not segment.summary:
                played.append(segment)
    while played and played[-1].origin == "env":
        played.pop()
    return played
