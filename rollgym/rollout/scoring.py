"""Mixes a scorer's opinion into an episode's reward."""

from dataclasses import dataclass

from msgspec.structs import replace

from rollgym.concurrency.hangs import unless_hung
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory, with_reward_parts
from rollgym.rollout.transcripts import transcript_of
from rollgym.scorers.scorer import Score, Scorer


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
    seconds: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"the scorer's weight is from 0 to 1, not {self.weight}")
        if not self.separator:
            raise InputError("the step separator cannot be empty")

    async def mix(self, episode: Trajectory) -> Trajectory:
        """The episode with the scorer's part in its reward. One without a reward is left as it is."""
        if episode.reward is None:
            return episode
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
