"""Mixes a scorer's opinion into an episode's reward."""

from dataclasses import dataclass

from msgspec.structs import replace

from rollgym.concurrency.deadlines import unless_hung
from rollgym.core.settings import Settings
from rollgym.rollout.faults.handling import hook_seconds
from rollgym.rollout.roles import by_role, from_roles
from rollgym.rollout.trajectory import Trajectory, with_reward_parts
from rollgym.rollout.transcripts import transcript_of
from rollgym.scorers.scorer import Score, Scorer, make_scorer


def with_score(episode: Trajectory, score: float, weight: float, *, overlong: bool) -> Trajectory:
    """A graded episode whose reward is `weight` parts the score, and the rest the environment's."""
    episode = with_reward_parts(episode, score=score, scorer_weight=weight, scorer_overlong=overlong)
    assert episode.reward_parts is not None
    # Each turn keeps its part of the mixed reward, for a trainer that puts it on that turn.
    turn_rewards = tuple((1 - weight) * paid for paid in episode.turn_rewards)
    return replace(episode, reward=episode.reward_parts.unshaped, turn_rewards=turn_rewards)


def score_of(episode: Trajectory) -> float:
    """The scorer's own score, which is 0 if no scorer has read the episode."""
    return (episode.reward_parts and episode.reward_parts.score) or 0.0


@dataclass(frozen=True)
class Scoring:
    scorer: Scorer
    weight: float
    separator: str
    #: How long one score may take.
    seconds: float | None

    @classmethod
    def of(cls, settings: Settings) -> "Scoring | None":
        if (scorer := make_scorer(settings.scorer)) is None:
            return None
        return cls(scorer, settings.scorer_weight, settings.step_separator, hook_seconds(settings.faults))

    async def mix(self, episode: Trajectory) -> Trajectory:
        """The episode with the scorer's part in its reward. One without a reward is left as it is."""
        if episode.reward is None:
            return episode
        return from_roles(episode, [await self._mix(own) for own in by_role(episode)])

    async def _mix(self, episode: Trajectory) -> Trajectory:
        score, notes = await self.score(episode)
        notes = episode.notes | {f"scorer/{name}": note for name, note in notes.items()}
        return with_score(replace(episode, notes=notes), score.value, self.weight, overlong=score.overlong)

    async def score(self, episode: Trajectory) -> tuple[Score, dict[str, str]]:
        """The score of what has been played so far, and any notes that came with it."""
        scoring = self.scorer.score_with_notes(transcript_of(episode, self.separator))
        try:
            return await unless_hung(scoring, self.seconds, lambda: "the scorer")
        except SystemExit as error:  # which would end the event loop
            raise RuntimeError(f"the scorer called sys.exit({error.code!r})") from error
