"""A trajectory as it is stored: flat lists, with segments that point into them.

A record can be wrong in ways that a trajectory cannot, so this is what the audit reads.
"""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from rollgym.core.task import Message
from rollgym.errors import InputError
from rollgym.policies.policy import LogprobKind, WeightSpan
from rollgym.rollout.trajectory import (
    Checkpoint,
    EnvSegment,
    PolicySegment,
    Segment,
    SegmentEnd,
    Status,
    Trajectory,
)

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
    trim: int = 0
    choices: str | None = None
    ranked: tuple[tuple[str, float], ...] = ()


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
    answer: str | None = None
    format: int = FORMAT
    #: Only episodes recorded during training have these.
    step: int | UnsetType | None = UNSET
    group: str | UnsetType = UNSET
    split: str | UnsetType = UNSET

    @property
    def key(self) -> tuple[str, str, int]:
        return self.source, self.task_id, self.sample


_DECODER = msgspec.json.Decoder(Record)


def flatten(trajectory: Trajectory, *, with_meta: bool = False) -> Record:
    segments: list[SegmentRecord] = []
    logprobs = trajectory.logprobs
    for segment in trajectory.segments:
        start = segments[-1].end if segments else 0
        end = start + len(segment.ids)
        flat = SegmentRecord(segment.origin, start, end, segment.text, round(segment.seconds, 6))
        segments.append(flat)
        if segment.origin == "env":
            flat.cut, flat.messages = segment.cut, segment.messages
            continue
        flat.finish, flat.stop, flat.crc = segment.finish, segment.stop, segment.crc
        flat.temperature, flat.logprob_kind = segment.temperature, segment.logprob_kind
        flat.trim, flat.choices, flat.ranked = segment.trim, segment.choices, segment.ranked
        flat.weight_versions = _shift(segment.weight_versions, start)
        if segment.masked:
            flat.masked_logprobs, logprobs[start:end] = segment.logprobs, [0.0] * (end - start)
        if with_meta:
            flat.meta, flat.per_token = segment.meta, segment.per_token
    return Record(
        **{name: getattr(trajectory, name) for name in _COMMON},
        prompt_ids=trajectory.prompt_ids,
        response_ids=trajectory.response_ids,
        loss_mask=trajectory.loss_mask,
        logprobs=logprobs,
        segments=segments,
    )


def restore(record: Record) -> Trajectory:
    try:
        return Trajectory(
            **{name: getattr(record, name) for name in _COMMON},
            prompt=tuple(record.prompt_ids),
            segments=tuple(_restore_segment(record, segment) for segment in record.segments),
        )
    except ValueError as error:
        raise InputError(f"not a valid trajectory: {error}") from None


def encode(trajectory: Trajectory, *, with_meta: bool = False) -> bytes:
    return msgspec.json.encode(flatten(trajectory, with_meta=with_meta))


def decode(line: str | bytes) -> Record:
    try:
        record = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"not a valid trajectory: {error}") from None
    if record.format != FORMAT:
        raise InputError(f"the trajectory has format {record.format}, and this rollgym reads {FORMAT}")
    return record


_COMMON = (
    *("task_id", "source", "sample", "status", "reason", "reward", "metrics"),
    *("checkpoint", "prompt_cut", "question", "messages", "answer"),
)


def _restore_segment(record: Record, flat: SegmentRecord) -> Segment:
    ids = tuple(record.response_ids[flat.start : flat.end])
    if flat.origin == "env":
        return EnvSegment(
            ids=ids, text=flat.text, seconds=flat.seconds or 0.0, cut=flat.cut, messages=flat.messages
        )
    if flat.finish is None or flat.temperature is None or flat.logprob_kind is None or flat.crc is None:
        raise ValueError("a policy segment needs finish, temperature, logprob_kind and crc")
    return PolicySegment(
        ids=ids,
        logprobs=flat.masked_logprobs or tuple(record.logprobs[flat.start : flat.end]),
        text=flat.text,
        finish=flat.finish,
        stop=flat.stop,
        temperature=flat.temperature,
        logprob_kind=flat.logprob_kind,
        crc=flat.crc,
        seconds=flat.seconds or 0.0,
        weight_versions=_shift(flat.weight_versions or (), -flat.start),
        masked=flat.masked_logprobs is not None,
        meta=flat.meta,
        per_token=flat.per_token,
        trim=flat.trim,
        choices=flat.choices,
        ranked=flat.ranked,
    )


def _shift(spans: tuple[WeightSpan, ...], by: int) -> tuple[WeightSpan, ...]:
    return tuple(WeightSpan(span.version, span.start + by, span.end + by) for span in spans)
