"""An episode as immutable segments. Ids, mask and log-probs are derived, so they cannot disagree."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollgym.core.secrets.hiding import hide, hide_known
from rollgym.core.task import Message
from rollgym.errors import Fault, InputError
from rollgym.policies.policy import WeightSpan
from rollgym.rollout.record import Record, SegmentRecord, SequenceRecord, decode
from rollgym.rollout.segments import Checkpoint, EnvSegment, EpisodeSequence, PolicySegment, Segment, Status


class Trajectory(Struct, frozen=True, kw_only=True):
    """The record of one episode: its tokens, log-probs, loss mask and reward.

    Only a completed or truncated episode has a reward.

    An episode whose context was restarted has several `sequences`. The prompt, ids, mask, log-probs and
    text here are then those of the first.
    """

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
    later_sequences: tuple[EpisodeSequence, ...] = ()
    #: Whether a shape masked the episode. It keeps its reward, but has no part in training.
    left_out: bool = False
    #: The task's answer as short text, for whoever reads the episode. No model is shown it.
    gold: str | None = None
    #: Whose fault it is that the episode failed. Only a service's is worth another try at once.
    fault: Fault | None = None

    def __post_init__(self) -> None:
        if (self.reward is None) != (self.status in ("aborted", "failed")):
            raise ValueError(f"a {self.status} episode cannot have the reward {self.reward}")
        if self.segments and self.segments[-1].origin == "env":
            raise ValueError("a trajectory cannot end on an observation")

    @property
    def sequences(self) -> tuple[EpisodeSequence, ...]:
        """Every sequence, the first included. Each sampled token is in the response of exactly one."""
        return (self._first, *self.later_sequences)

    @property
    def all_segments(self) -> tuple[Segment, ...]:
        """The segments of every sequence."""
        return tuple(segment for sequence in self.sequences for segment in sequence.segments)

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the policy sampled, in all sequences."""
        return sum(len(segment.ids) for segment in self.all_segments if segment.origin == "policy")

    @property
    def response_tokens(self) -> int:
        """The length of all responses, observations included. This is what the limit `tokens` counts."""
        return sum(sequence.response_tokens for sequence in self.sequences)

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that the model read before its first turn."""
        return list(self.prompt)

    @property
    def response_ids(self) -> list[int]:
        """The ids after the prompt: the sampled ones, and the observations between them."""
        return self._first.response_ids

    @property
    def loss_mask(self) -> list[int]:
        """1 for each id of the response that is to be trained on."""
        return self._first.loss_mask

    @property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob of each id of the response, and 0.0 for the environment's."""
        return self._first.logprobs

    @property
    def text(self) -> str:
        """The response, for reading. Tokenising it need not give `response_ids`."""
        return self._first.text

    @property
    def _first(self) -> EpisodeSequence:
        return EpisodeSequence(
            prompt=self.prompt, segments=self.segments, messages=self.messages, tools=self.tools
        )

    def masked(self) -> "Trajectory":
        """A copy whose tokens so far stay out of the loss, as for resuming under new weights."""
        later = (replace(sequence, segments=_masked(sequence.segments)) for sequence in self.later_sequences)
        return replace(self, segments=_masked(self.segments), later_sequences=tuple(later))

    def to_json(self) -> str:
        """A line of `trajectories.jsonl`, with the server's metadata kept."""
        return msgspec.json.encode(flatten(self, with_meta=True)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Trajectory":
        """The trajectory that `to_json` wrote, or that a line of `trajectories.jsonl` holds."""
        return restore(decode(text))


def as_failed(
    episode: Trajectory, fault: Fault, reason: str, notes: dict[str, str] | None = None
) -> Trajectory:
    """The same tokens, with no reward and no way to go on. The reason and the notes lose their secrets."""
    reason, notes = hide(reason), hidden_notes(notes or {})
    ungraded = replace(
        episode, status="failed", fault=fault, reward=None, metrics={}, answer=None, checkpoint=None
    )
    later = tuple(sequence for sequence in episode.later_sequences if sequence.segments)
    return replace(
        ungraded, reason=reason, notes=notes, turn_rewards=(), later_sequences=later, left_out=False
    )


def hidden_notes(notes: dict[str, str]) -> dict[str, str]:
    return {name: hide(note) for name, note in notes.items()}


def flatten(trajectory: Trajectory, *, with_meta: bool = False) -> Record:
    """The trajectory as it is stored. `with_meta` keeps what the server said beside the tokens."""
    first, *later = (_flatten_sequence(sequence, with_meta) for sequence in trajectory.sequences)
    common = {name: getattr(trajectory, name) for name in _COMMON}
    common["notes"] = hidden_notes(trajectory.notes)
    common["answer"] = trajectory.answer and hide_known(trajectory.answer)
    return Record(
        **common,
        prompt_ids=first.prompt_ids,
        response_ids=first.response_ids,
        loss_mask=first.loss_mask,
        logprobs=first.logprobs,
        segments=first.segments,
        later_sequences=tuple(later),
    )


def restore(record: Record) -> Trajectory:
    try:
        first, *later = map(_restore_sequence, record.sequences)
        return Trajectory(
            **{name: getattr(record, name) for name in _COMMON},
            prompt=first.prompt,
            segments=first.segments,
            later_sequences=tuple(later),
        )
    except ValueError as error:
        raise InputError(f"not a valid trajectory: {error}") from None


_COMMON = (
    *("task_id", "source", "sample", "status", "reason", "reward", "metrics"),
    *("checkpoint", "prompt_cut", "question", "messages", "answer", "env_seed", "notes"),
    *("turn_rewards", "tools", "environment", "left_out", "gold", "fault"),
)
_COMMON_TO_SEQUENCES = ("messages", "tools", "cause", "thinking")


def _masked(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    return tuple(replace(s, masked=True) if s.origin == "policy" else s for s in segments)


def _flatten_sequence(sequence: EpisodeSequence, with_meta: bool) -> SequenceRecord:
    segments: list[SegmentRecord] = []
    logprobs = sequence.logprobs
    for segment in sequence.segments:
        flat = _flatten_segment(segment, segments[-1].end if segments else 0, with_meta)
        segments.append(flat)
        if flat.masked_logprobs is not None:
            logprobs[flat.start : flat.end] = [0.0] * len(segment.ids)
    observation = None
    if (answer := sequence.observation) is not None:
        observation = _flatten_segment(answer, len(sequence.prompt) - len(answer.ids), with_meta)
    return SequenceRecord(
        **{name: getattr(sequence, name) for name in _COMMON_TO_SEQUENCES},
        prompt_ids=sequence.prompt_ids,
        response_ids=sequence.response_ids,
        loss_mask=sequence.loss_mask,
        logprobs=logprobs,
        segments=segments,
        observation=observation,
    )


def _flatten_segment(segment: Segment, start: int, with_meta: bool) -> SegmentRecord:
    end = start + len(segment.ids)
    flat = SegmentRecord(segment.origin, start, end, segment.text, round(segment.seconds, 6))
    flat.trim = segment.trim
    if segment.origin == "env":
        flat.cut, flat.messages, flat.calls = segment.cut, segment.messages, segment.calls
        return flat
    flat.finish, flat.stop, flat.crc = segment.finish, segment.stop, segment.crc
    flat.temperature, flat.logprob_kind = segment.temperature, segment.logprob_kind
    flat.choices, flat.ranked, flat.summary = segment.choices, segment.ranked, segment.summary
    flat.tool_calls, flat.usage = segment.tool_calls, segment.usage
    flat.quoted_answers, flat.plain, flat.message = segment.quoted_answers, segment.plain, segment.message
    flat.thinking = segment.thinking
    flat.weight_versions = _shift(segment.weight_versions, start)
    if segment.masked:
        flat.masked_logprobs = segment.logprobs
    if with_meta:
        flat.meta, flat.per_token = segment.meta, segment.per_token
    return flat


def _restore_sequence(record: SequenceRecord) -> EpisodeSequence:
    return EpisodeSequence(
        **{name: getattr(record, name) for name in _COMMON_TO_SEQUENCES},
        prompt=tuple(record.prompt_ids),
        segments=tuple(_restore_segment(record, segment) for segment in record.segments),
        observation=_restore_observation(record.prompt_ids, record.observation)
        if record.observation
        else None,
    )


def _restore_observation(ids: list[int], flat: SegmentRecord) -> EnvSegment:
    return EnvSegment(
        ids=tuple(ids[flat.start : flat.end]),
        text=flat.text,
        seconds=flat.seconds or 0.0,
        cut=flat.cut,
        messages=flat.messages,
        calls=flat.calls,
        trim=flat.trim,
    )


def _restore_segment(record: SequenceRecord, flat: SegmentRecord) -> Segment:
    if flat.origin == "env":
        return _restore_observation(record.response_ids, flat)
    if flat.finish is None or flat.temperature is None or flat.logprob_kind is None or flat.crc is None:
        raise ValueError("a policy segment needs finish, temperature, logprob_kind and crc")
    return PolicySegment(
        ids=tuple(record.response_ids[flat.start : flat.end]),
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
        thinking=flat.thinking,
        plain=flat.plain,
        message=flat.message,
        summary=flat.summary,
    )


def _shift(spans: tuple[WeightSpan, ...], by: int) -> tuple[WeightSpan, ...]:
    return tuple(WeightSpan(span.version, span.start + by, span.end + by) for span in spans)
