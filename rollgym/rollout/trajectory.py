"""The record of an episode, and the line of JSON that stores it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from rollgym.core.records import Action
from rollgym.core.secrets.hiding import hide, hide_known
from rollgym.envs.episode.session import SessionState
from rollgym.errors import Fault, InputError
from rollgym.rollout.columns import Columns, Problem, with_columns
from rollgym.rollout.segments import (
    EnvSegment,
    EpisodeSequence,
    ExactTokens,
    PolicySegment,
    Segment,
    out_of_loss,
)
from rollgym.rollout.upgrade import upgrade_episode

#: The number of the format in which episodes and run folders are stored.
FORMAT = 1
Status = Literal["completed", "truncated", "aborted", "failed"]
_ONLY_IN_TRAINING = ("step", "group", "split", "launch")


class RewardParts(Struct, frozen=True, kw_only=True):
    """What an episode's reward is made of."""

    #: What `agrade` gave.
    grade: float
    #: The environment's whole reward: the grade, and what it paid for the turns.
    environment: float
    #: A scorer's score, its share of the reward, and whether it could not read the episode whole.
    score: float | None = None
    scorer_weight: float = 0.0
    scorer_overlong: bool = False
    #: Whether shapes were applied. The episode's `reward` is then what they gave.
    shaped: bool = False
    #: The reward that the group shapes were given, and whether one of them masked the episode.
    before_group: float | None = None
    masked_by_group: bool = False

    @property
    def unshaped(self) -> float:
        """The reward before any shape."""
        if self.score is None:
            return self.environment
        return (1 - self.scorer_weight) * self.environment + self.scorer_weight * self.score

    @property
    def is_environments(self) -> bool:
        """Whether neither a scorer nor a shape had a part in the reward."""
        return self.score is None and not self.shaped


class Checkpoint(SessionState, frozen=True, kw_only=True):
    """What an aborted episode needs, beside its segments, to go on in another process."""

    #: The tokenizer's fingerprint.
    tokenizer: str
    #: The sampling seed.
    seed: int
    #: The observation that has had no answer yet.
    pending: EnvSegment | None


class Trajectory(ExactTokens, frozen=True, kw_only=True):
    """The record of one episode: its tokens, log-probs, loss mask and reward.

    Only a completed or truncated episode has a reward.

    An episode whose context was restarted has several `sequences`. The prompt, ids, mask, log-probs and
    text here are then those of the first. Those of an agent's untrained roles come last.
    """

    format: ClassVar[int] = FORMAT
    #: The task's id.
    task_id: str
    #: The data set that the task came from.
    source: str
    #: Which of the task's episodes this is, from 0.
    sample: int
    #: How it ended: `completed`, `truncated`, `aborted` or `failed`.
    status: Status
    #: What went wrong in a failed episode. For a truncated one, the limit: `turns`, `tokens`, `context`,
    #: `deadline`, or `environment` for one of the environment's own.
    reason: str | None = None
    #: Whose fault it is that the episode failed. Only a service's is worth another try at once.
    fault: Fault | None = None
    #: The reward after any scorer and shape, or None if the episode was not graded.
    reward: float | None = None
    #: What the reward is made of: the `grade`; the `environment`'s reward, which adds the turns'; a scorer's
    #: `score`, `scorer_weight` and `scorer_overlong`; whether it was `shaped`; the reward `before_group`
    #: shapes; and whether it was `masked_by_group`.
    reward_parts: RewardParts | None = None
    #: Each trained role's own reward, if `solve` gave those. `reward` is then their mean.
    role_rewards: dict[str, float] = msgspec.field(default_factory=dict)
    #: The parts of each of the `role_rewards`. A stored line has these two fields only if they are filled.
    role_parts: dict[str, RewardParts] = msgspec.field(default_factory=dict)
    #: Named numbers that are reported beside the reward, and are not trained on.
    metrics: dict[str, float] = msgspec.field(default_factory=dict)
    #: What the environment paid for each turn of a graded episode, less a scorer's share.
    turn_rewards: tuple[float, ...] = ()
    #: Text that came with the reward.
    notes: dict[str, str] = msgspec.field(default_factory=dict)
    #: Whether a shape masked the episode. It keeps its reward, but has no part in training.
    left_out: bool = False
    #: Each turn as the environment got it: its `text`, and any `calls`, `finish` and `thinking`.
    actions: tuple[Action, ...] = ()
    #: The task's own words.
    question: str | None = None
    #: The policy's final answer, which an environment may have normalised for votes.
    answer: str | None = None
    #: The task's answer as text, cut to about 1,000 characters.
    gold: str | None = None
    #: In a mix, the name of the route that played it.
    environment: str | None = None
    #: The seed that `areset` got, which the episode's group shares.
    env_seed: int | None = None
    #: How many tokens the `prompt_tokens` limit took from the prompt.
    prompt_cut: int = 0
    #: How many tokens a step search sampled, in all of its branches.
    search_tokens: int | None = None
    #: Wall time: the `total`, and the parts of it that went to `reset`, `model`, `tools`, `grade` and more.
    #: `tools/NAME` is the time of all calls to that tool.
    seconds: dict[str, float] = msgspec.field(default_factory=dict)
    #: The sequences after the first. Each also has its `cause`, the `observation` that answered the turn
    #: before it, and `thinking` if it begins inside a thought. A role's has its `role` and `trained`.
    later_sequences: tuple[EpisodeSequence, ...] = ()
    #: The state from which an aborted episode goes on.
    checkpoint: Checkpoint | None = None
    #: In a training record, the trainer's step.
    step: int | None = None
    #: In a training record, the name of the episode's group.
    group: str | None = None
    #: In a training record, `train` or `validation`.
    split: str | None = None
    #: In a training record, which start of the trainer played it, counted from 1.
    launch: int | None = None

    def __post_init__(self) -> None:
        if (self.reward is None) != (self.status in ("aborted", "failed")):
            raise ValueError(f"the episode is {self.status}, yet its reward is {self.reward}")
        for sequence in (self, *self.later_sequences):
            if sequence.segments and sequence.segments[-1].origin == "env":
                raise ValueError("the response ends on an observation")
        if self.reward is not None and self.reward_parts is None:
            force_setattr(self, "reward_parts", RewardParts(grade=self.reward, environment=self.reward))

    @property
    def key(self) -> tuple[str, str, int]:
        """The source, the task's id and the sample, which together identify the episode in a run."""
        return self.source, self.task_id, self.sample

    @property
    def label(self) -> str:
        """The episode's name in messages."""
        name = f"source {self.source}, task {self.task_id}, sample {self.sample}"
        return f"{name}, step {self.step}" if self.split else name

    @property
    def sequences(self) -> tuple[EpisodeSequence, ...]:
        """Every sequence, the first included. Each sampled token is in the response of exactly one."""
        first = EpisodeSequence(
            prompt=self.prompt,
            segments=self.segments,
            messages=self.messages,
            tools=self.tools,
            role=self.role,
        )
        return (first, *self.later_sequences)

    @property
    def trained_sequences(self) -> list[EpisodeSequence]:
        """The sequences in which something was sampled, but for those of untrained roles."""
        return [sequence for sequence in self.sequences if sequence.trained and sequence.segments]

    @property
    def all_segments(self) -> tuple[Segment, ...]:
        """The segments of every sequence but an untrained role's, with the observations that began one."""
        later = (one for one in self.later_sequences if one.trained)
        return (*self.segments, *(segment for one in later for segment in one.new_segments))

    def reward_of(self, role: str) -> float | None:
        """What the sequences of a role are trained on."""
        return self.role_rewards.get(role, self.reward)

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the policy sampled, in all sequences."""
        return sum(len(segment.ids) for segment in self.all_segments if segment.origin == "policy")

    @property
    def response_tokens(self) -> int:
        """The length of all responses, observations included. This is what the limit `tokens` counts."""
        return sum(len(segment.ids) for segment in self.all_segments)

    @property
    def is_text(self) -> bool:
        """Whether a chat API played it, so that it holds messages and no ids."""
        return bool(self.messages) and not self.prompt

    def masked(self) -> "Trajectory":
        """A copy whose tokens so far stay out of the loss, as for resuming under new weights.

        Their log-probs are kept.
        """
        return with_turns(self, out_of_loss)

    def to_json(self) -> str:
        """A line of `trajectories.jsonl`, with the server's metadata kept."""
        return encode(self, with_meta=True).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Trajectory":
        """The trajectory that `to_json` wrote, or that a line of `trajectories.jsonl` holds."""
        return decode(text)


def with_turns(episode: Trajectory, change: Callable[[PolicySegment], Segment]) -> Trajectory:
    """A copy in which each of the policy's segments, but an untrained role's, has been through `change`."""

    def changed(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        return tuple(change(segment) if segment.origin == "policy" else segment for segment in segments)

    later = tuple(
        replace(one, segments=changed(one.segments)) if one.trained else one
        for one in episode.later_sequences
    )
    return replace(episode, segments=changed(episode.segments), later_sequences=later)


def with_sequences(episode: Trajectory, sequences: Sequence[EpisodeSequence]) -> Trajectory:
    """A copy that holds these sequences in place of its own."""
    first, *later = sequences or [EpisodeSequence()]
    return replace(
        episode,
        prompt=first.prompt,
        segments=first.segments,
        messages=first.messages,
        tools=first.tools,
        role=first.role,
        later_sequences=tuple(later),
    )


def with_reward_parts(episode: Trajectory, **changes: Any) -> Trajectory:
    """The episode with some parts of its reward changed, and with the metrics that show them."""
    assert episode.reward_parts is not None
    parts = replace(episode.reward_parts, **changes)
    metrics = episode.metrics | {"env_reward": parts.environment}
    if parts.score is not None:
        metrics |= {"scorer": parts.score, "scorer_overlong": float(parts.scorer_overlong)}
    if parts.shaped:
        metrics["masked"] = float(episode.left_out)
    return replace(episode, reward_parts=parts, metrics=metrics)


def as_failed(
    episode: Trajectory, fault: Fault, reason: str, notes: dict[str, str] | None = None
) -> Trajectory:
    """The same tokens, with no reward and no way to go on. The reason and the notes lose their secrets."""
    return replace(
        episode,
        status="failed",
        fault=fault,
        reason=hide(reason),
        notes=hidden_notes(notes or {}),
        reward=None,
        reward_parts=None,
        role_rewards={},
        role_parts={},
        metrics={},
        turn_rewards=(),
        left_out=False,
        answer=None,
        later_sequences=tuple(sequence for sequence in episode.later_sequences if sequence.segments),
        checkpoint=None,
    )


def hidden_notes(notes: dict[str, str]) -> dict[str, str]:
    return {name: hide(note) for name, note in notes.items()}


def encode(episode: Trajectory, *, with_meta: bool = False) -> bytes:
    """The episode as one line of JSON. `with_meta` keeps what the server said beside the tokens."""
    line = {"format": FORMAT} | with_columns(episode, with_meta=with_meta)
    line["later_sequences"] = [with_columns(one, with_meta=with_meta) for one in episode.later_sequences]
    line["notes"] = hidden_notes(episode.notes)
    line["answer"] = episode.answer and hide_known(episode.answer)
    if episode.status == "failed":
        line["reason"] = episode.reason and hide(episode.reason)
    if not episode.role_rewards:
        del line["role_rewards"], line["role_parts"]
    if all(line[name] is None for name in _ONLY_IN_TRAINING):
        line = {name: value for name, value in line.items() if name not in _ONLY_IN_TRAINING}
    return msgspec.json.encode(line)


class _Line(Columns):
    """What a line holds beside the fields of a `Trajectory`."""

    later_sequences: tuple[Columns, ...] = ()
    format: int = FORMAT
    #: Only to see whether it is there. A line without it is upgraded.
    actions: msgspec.Raw = msgspec.Raw()


def decode(line: str | bytes, upgrade: Callable[[Any], Any] = upgrade_episode) -> Trajectory:
    """Read a stored line. Raises `InputError` for one that contradicts itself."""
    try:
        columns = msgspec.json.decode(line, type=_Line)
        if columns.format != FORMAT:
            raise InputError(f"the trajectory has format {columns.format}, and this rollgym reads {FORMAT}")
        if columns.actions:
            episode = msgspec.json.decode(line, type=Trajectory)
        else:
            episode = msgspec.convert(upgrade(msgspec.json.decode(line)), Trajectory)
    except RecursionError:
        raise InputError("it is nested too deeply to be a trajectory") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"not a valid trajectory: {error}") from None
    if problem := _first_problem(episode, columns):
        raise InputError(problem.describe(episode.label))
    later = tuple(map(Columns.fill, columns.later_sequences, episode.later_sequences))
    return columns.fill(replace(episode, later_sequences=later) if later else episode)


def _first_problem(episode: Trajectory, line: _Line) -> Problem | None:
    sequences = list(zip((episode, *episode.later_sequences), (line, *line.later_sequences), strict=True))
    for number, (sequence, columns) in enumerate(sequences, 1):
        if episode.left_out and 1 in columns.loss_mask:
            return Problem(None, "the episode is left out of training, yet its mask is not all 0")
        if problem := next(
            chain(columns.problems(sequence), _role_problems(episode, sequence, columns)), None
        ):
            return problem.in_sequence(sequence, number, len(sequences))
    if episode.role_rewards.keys() != episode.role_parts.keys():
        return Problem(None, "the roles that have a reward are not those that have its parts")
    return None


def _role_problems(episode: Trajectory, sequence: ExactTokens, columns: Columns) -> Iterator[Problem]:
    if isinstance(sequence, EpisodeSequence) and not sequence.trained:
        if 1 in columns.loss_mask:
            yield Problem(None, f"the role {sequence.role!r} is not trained, yet its mask is not all 0")
    elif sequence.segments and episode.role_rewards and sequence.role not in episode.role_rewards:
        yield Problem(None, f"the role {sequence.role!r} is trained, yet has no reward")
