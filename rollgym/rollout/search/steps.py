"""Beam search over reasoning steps. A branch is a paused episode that goes on with a new sampling seed."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.seeds import derive_seed
from rollgym.errors import InputError
from rollgym.rollout.episode import Paused
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.scoring import Scored, Scoring
from rollgym.rollout.segments import EpisodeSequence, Segment, as_played
from rollgym.rollout.trajectory import Trajectory

#: Plays a plan up to the next separator, if one is given, from its start or from a pause.
Play = Callable[[EpisodePlan, str | None, Paused | None], Awaitable[Trajectory | Paused]]
# After this many steps, the branches that are left play on to their end.
_MOST_STEPS = 64


class Branch(NamedTuple):
    episode: Trajectory | Paused
    score: float


@dataclass(frozen=True)
class StepSearch:
    """Keeps the `width` best branches, and tries `expand` next steps for each."""

    scoring: Scoring
    width: int
    expand: int

    async def run(self, play: Play, plan: EpisodePlan) -> list[Scored]:
        """Best first. A branch that is aborted is the only result, and cannot be resumed."""
        parents: list[Paused | None] = [None] * self.width
        beam: list[Branch] = []
        sampled = 0
        for depth in range(_MOST_STEPS + 1):
            tries = parents * self.expand
            children = await gather_or_cancel(
                self._extend(play, plan, parent, depth, number) for number, parent in enumerate(tries)
            )
            for (child, _), parent in zip(children, tries, strict=True):
                if isinstance(child, Trajectory) and child.reward is None:
                    return [Scored(replace(child, checkpoint=None))]
                sampled += _sampled_tokens(child) - (_sampled_tokens(parent) if parent else 0)
            beam = self._best([*(kept for kept in beam if isinstance(kept.episode, Trajectory)), *children])
            parents = [episode for episode, _ in beam if isinstance(episode, Paused)]
            if not parents:
                break
        return [
            Scored(replace(episode, metrics=episode.metrics | {"search_tokens": sampled}), score)
            for episode, score in beam
            if isinstance(episode, Trajectory)
        ]

    async def _extend(
        self, play: Play, plan: EpisodePlan, parent: Paused | None, depth: int, number: int
    ) -> Branch:
        seed = derive_seed(derive_seed(plan.seed, *plan.task.key), plan.sample, depth, number)
        if parent and parent.checkpoint:
            parent = parent._replace(checkpoint=replace(parent.checkpoint, seed=seed))
        separator = self.scoring.separator if depth < _MOST_STEPS else None
        episode = await play(plan._replace(sampling_seed=seed, key=os.urandom(8).hex()), separator, parent)
        if isinstance(episode, Trajectory):
            return Branch(*await self.scoring.mix(episode))
        if episode.checkpoint is None:
            raise InputError(
                "a step search cannot branch without a snapshot: a tool holds state, "
                "or the environment has attributes that its snapshot() does not save"
            )
        return Branch(episode, await self.scoring.score_so_far(plan.task, as_played(_sequences(episode))))

    def _best(self, branches: list[Branch]) -> list[Branch]:
        # Copies would crowd out the alternatives.
        distinct = {_response_ids(branch.episode): branch for branch in branches}
        return sorted(distinct.values(), key=lambda branch: -branch.score)[: self.width]


def _sequences(episode: Trajectory | Paused) -> tuple[EpisodeSequence, ...]:
    return episode.sequence.sequences() if isinstance(episode, Paused) else episode.sequences


def _segments(episode: Trajectory | Paused) -> list[Segment]:
    return [segment for sequence in _sequences(episode) for segment in sequence.segments]


def _response_ids(episode: Trajectory | Paused) -> tuple[int, ...]:
    return tuple(token for segment in _segments(episode) for token in segment.ids)


def _sampled_tokens(episode: Trajectory | Paused) -> int:
    return sum(len(segment.ids) for segment in _segments(episode) if segment.origin == "policy")
