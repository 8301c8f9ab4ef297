"""An episode as immutable segments. Ids, mask and log-probs are derived, so they cannot disagree."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.task import Message
from rollgym.errors import InputError
from rollgym.policies.policy import WeightSpan
from rollgym.rollout.record import Record, SegmentRecord, decode
from rollgym.rollout.segments import Checkpoint, EnvSegment, PolicySegment, Segment, Status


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
    #: The seed that `areset` got, which the episode's group shares.
    env_seed: int | None = None
    #: Text that came with the reward.
    notes: dict[str, str] = {}
    #: What the environment paid for each turn of a graded episode. Its reward includes them.
    turn_rewards: tuple[float, ...] = ()
    #: The tools as they were described to the chat template, for native calls.
    tools: tuple[dict[str, Any], ...] = ()
    #: In a mix, the name of the route that played it.
    environment: str | None = None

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
        return msgspec.json.encode(flatten(self, with_meta=True)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Trajectory":
        """The trajectory that `to_json` wrote, or that a line of `trajectories.jsonl` holds."""
        return restore(decode(text))


def as_failed(episode: Trajectory, reason: str, notes: dict[str, str] | None = None) -> Trajectory:
    """The same tokens, with no reward and no way to go on."""
    ungraded = replace(episode, status="failed", reward=None, metrics={}, answer=None, checkpoint=None)
    return replace(ungraded, reason=reason, notes=notes or {}, turn_rewards=())


def flatten(trajectory: Trajectory, *, with_meta: bool = False) -> Record:
    """The trajectory as it is stored. `with_meta` keeps what the server said beside the tokens."""
    segments: list[SegmentRecord] = []
    logprobs = trajectory.logprobs
    for segment in trajectory.segments:
        start = segments[-1].end if segments else 0
        end = start + len(segment.ids)
        flat = SegmentRecord(segment.origin, start, end, segment.text, round(segment.seconds, 6))
        segments.append(flat)
        if segment.origin == "env":
            flat.cut, flat.messages, flat.calls = segment.cut, segment.messages, segment.calls
            continue
        flat.finish, flat.stop, flat.crc = segment.finish, segment.stop, segment.crc
        flat.temperature, flat.logprob_kind = segment.temperature, segment.logprob_kind
        flat.trim, flat.choices, flat.ranked = segment.trim, segment.choices, segment.ranked
        flat.tool_calls, flat.usage = segment.tool_calls, segment.usage
        flat.quoted_answers, flat.plain, flat.message = segment.quoted_answers, segment.plain, segment.message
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


_COMMON = (
    *("task_id", "source", "sample", "status", "reason", "reward", "metrics"),
    *("checkpoint", "prompt_cut", "question", "messages", "answer", "env_seed", "notes"),
    *("turn_rewards", "tools", "environment"),
)


def _restore_segment(record: Record, flat: SegmentRecord) -> Segment:
    ids = tuple(record.response_ids[flat.start : flat.end])
    if flat.origin == "env":
        return EnvSegment(
            ids=ids,
            text=flat.text,
            seconds=flat.seconds or 0.0,
            cut=flat.cut,
            messages=flat.messages,
            calls=flat.calls,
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
        tool_calls=flat.tool_calls,
        usage=flat.usage,
        quoted_answers=flat.quoted_answers,
        plain=flat.plain,
        message=flat.message,
    )


def _shift(spans: tuple[WeightSpan, ...], by: int) -> tuple[WeightSpan, ...]:
    return tuple(WeightSpan(span.version, span.start + by, span.end + by) for span in spans)
