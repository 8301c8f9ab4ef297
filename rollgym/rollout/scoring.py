"""Mixes a scorer's opinion into an episode's reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.concurrency.hangs import unless_hung
from rollgym.core.task import Task
from rollgym.core.transcript import Transcript
from rollgym.errors import InputError
from rollgym.rollout.segments import Segment
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import question_of, transcript_from, transcript_of
from rollgym.scorers.scorer import Score, Scorer

METRICS = ("env_reward", "scorer", "scorer_overlong")


def mixed_reward(env_reward: float, score: float, weight: float) -> float:
    return (1 - weight) * env_reward + weight * score


def scaled_turn_rewards(turn_rewards: Sequence[float], weight: float) -> tuple[float, ...]:
    """Each turn's part of the mixed reward, for a trainer that puts it on that turn."""
    return tuple(mixed_reward(paid, 0.0, weight) for paid in turn_rewards)


class Scored(NamedTuple):
    """An episode with the scorer's own score, which is 0 if no scorer has read it."""

    episode: Trajectory
    score: float = 0.0


@dataclass(frozen=True)
class Scoring:
    scorer: Scorer
    weight: float
    separator: str
    #: How long one score may take.
    seconds: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"the scorer's weight is from 0 to 1, not {self.weight}")
        if not self.separator:
            raise InputError("the step separator cannot be empty")

    async def score_so_far(self, task: Task, segments: Sequence[Segment]) -> float:
        transcript = transcript_from(task.id, question_of(task), segments, self.separator)
        score, _ = await self._score(transcript)
        return score.value

    async def mix(self, episode: Trajectory) -> Scored:
        """An episode without a reward is left as it is."""
        if episode.reward is None:
            return Scored(episode)
        score, notes = await self._score(transcript_of(episode, self.separator))
        metrics = dict(zip(METRICS, (episode.reward, score.value, float(score.overlong)), strict=True))
        reward = mixed_reward(episode.reward, score.value, self.weight)
        notes = episode.notes | {f"scorer/{name}": note for name, note in notes.items()}
        turns = scaled_turn_rewards(episode.turn_rewards, self.weight)
        mixed = replace(
            episode, reward=reward, turn_rewards=turns, metrics=episode.metrics | metrics, notes=notes
        )
        return Scored(mixed, score.value)

    async def _score(self, transcript: Transcript) -> tuple[Score, dict[str, str]]:
        try:
            return await unless_hung(
                self.scorer.score_with_notes(transcript), self.seconds, lambda: "the scorer"
            )
        except SystemExit as error:  # which would end the event loop
            raise RuntimeError(f"the scorer called sys.exit({error.code!r})") from error
