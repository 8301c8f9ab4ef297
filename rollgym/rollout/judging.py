"""Mixes a scorer's opinion into an episode's reward."""

from dataclasses import dataclass

from msgspec.structs import replace

from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.scorers.scorer import Score, Scorer

METRICS = ("env_reward", "scorer", "scorer_overlong")


@dataclass(frozen=True)
class Judge:
    scorer: Scorer
    weight: float
    separator: str

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"the scorer's weight is from 0 to 1, not {self.weight}")
        if not self.separator:
            raise InputError("the step separator cannot be empty")

    async def score(self, episode: Trajectory) -> Score:
        return await self.scorer.score(transcript_of(episode, self.separator))

    async def mix(self, episode: Trajectory) -> Trajectory:
        own, score = episode.reward or 0.0, await self.score(episode)
        metrics = dict(zip(METRICS, (own, score.value, float(score.overlong)), strict=True))
        reward = (1 - self.weight) * own + self.weight * score.value
        return replace(episode, reward=reward, metrics=episode.metrics | metrics)
