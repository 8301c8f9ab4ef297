"""A trajectory as it is stored: flat lists, with segments that point into them.

A record can be wrong in ways that a trajectory cannot, so this is what the audit reads.
"""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.errors import Fault, InputError
from rollgym.policies.chat.wire import Usage
from rollgym.policies.policy import LogprobKind, WeightSpan
from rollgym.rollout.segments import Checkpoint, SegmentEnd, Status

FORMAT = 1


class SegmentRecord(Struct, omit_defaults=True):
    origin: Literal["policy", "env"]
    start: int
    end: int
    text: str
    seconds: float | None = None
    finish: SegmentEnd | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    logprob_kind: LogprobKind | None = None
    crc: int | None = None
    weight_versions: tuple[WeightSpan, ...] | None = None
    #: Set for sampled tokens that were taken out of the loss, since `logprobs` is 0.0 under mask 0.
    masked_logprobs: tuple[float, ...] | None = None
    meta: dict[str, Any] = {}
    per_token: dict[str, list[Any]] = {}
    cut: int = 0
    messages: tuple[Message, ...] = ()
    calls: int = 0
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


class SequenceRecord(Struct, kw_only=True, omit_defaults=True):
    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    segments: list[SegmentRecord]
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    cause: str | None = None
    #: Its `start` and `end` point into the prompt.
    observation: SegmentRecord | None = None
    thinking: bool = False


class Record(Struct, kw_only=True):
    task_id: str
    source: str
    sample: int
    status: Status
    reason: str | None
    reward: float | None
    metrics: dict[str, float]
    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    segments: list[SegmentRecord]
    checkpoint: Checkpoint | None = None
    prompt_cut: int = 0
    question: str | None = None
    messages: tuple[Message, ...] = ()
    #: Text or None once read. Release 0.1 stored an answer such as 0 as it was.
    answer: Any = None
    env_seed: int | None = None
    notes: dict[str, str] = {}
    turn_rewards: tuple[float, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    environment: str | None = None
    later_sequences: tuple[SequenceRecord, ...] = ()
    left_out: bool = False
    gold: str | None = None
    fault: Fault | None = None
    format: int = FORMAT
    #: Only episodes recorded during training have these.
    step: int | UnsetType | None = UNSET
    group: str | UnsetType = UNSET
    split: str | UnsetType = UNSET
    #: Counts the times that the trainer was started on this folder, from 1.
    launch: int | UnsetType = UNSET

    def __post_init__(self) -> None:
        self.answer = None if self.answer is None else str(self.answer)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.source, self.task_id, self.sample

    @property
    def sequences(self) -> tuple[SequenceRecord, ...]:
        """Every sequence. The record's own fields are those of the first."""
        first = SequenceRecord(
            prompt_ids=self.prompt_ids,
            response_ids=self.response_ids,
            loss_mask=self.loss_mask,
            logprobs=self.logprobs,
            segments=self.segments,
            messages=self.messages,
            tools=self.tools,
        )
        return (first, *self.later_sequences)

    @property
    def all_segments(self) -> list[SegmentRecord]:
        """Those of every sequence, with the observations that began one. Each points into its own lists."""
        segments = list(self.segments)
        for sequence in self.later_sequences:
            segments += [*filter(None, [sequence.observation]), *sequence.segments]
        return segments

    @property
    def is_text(self) -> bool:
        """Whether a chat API played it, so that it holds messages and no ids."""
        return bool(self.messages) and not self.prompt_ids


_DECODER = msgspec.json.Decoder(Record)


def decode(line: str | bytes) -> Record:
    try:
        record = _DECODER.decode(line)
    except RecursionError:
        raise InputError("it is nested too deeply to be a trajectory") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"not a valid trajectory: {error}") from None
    if record.format != FORMAT:
        raise InputError(f"the trajectory has format {record.format}, and this rollgym reads {FORMAT}")
    return record
