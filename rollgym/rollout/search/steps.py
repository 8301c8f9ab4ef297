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
from rollgym.rollout.scoring import Scoring, score_of
from rollgym.rollout.trajectory import Trajectory

#: Plays a plan up to the next separator, if one is given, from its start or from a pause.
Play = Callable[[EpisodePlan, str | None, Trajectory | None], Awaitable[Trajectory | Paused]]
# After this many steps, the branches that are left play on to their end.
_MOST_STEPS = 64


class SearchBranch(NamedTuple):
    episode: Trajectory
    score: float
    is_paused: bool


def with_search_tokens(episode: Trajectory, tokens: int) -> Trajectory:
    return replace(episode, search_tokens=tokens, metrics=episode.metrics | {"search_tokens": tokens})


@dataclass(frozen=True)
class StepSearch:
    """Keeps the `width` best branches, and tries `expand` next steps for each."""

    scoring: Scoring
    width: int
    expand: int

    async def run(self, play: Play, plan: EpisodePlan) -> list[Trajectory]:
        """The episodes found, best first. A branch that is aborted is the only one, and cannot be resumed."""
        parents: list[Trajectory | None] = [None] * self.width
        beam: list[SearchBranch] = []
        sampled = 0
        for depth in range(_MOST_STEPS + 1):
            tries = parents * self.expand
            children = await gather_or_cancel(
                self._extend(play, plan, parent, depth, number) for number, parent in enumerate(tries)
            )
            for child, parent in zip(children, tries, strict=True):
                if not child.is_paused and child.episode.reward is None:
                    return [replace(child.episode, checkpoint=None)]
                sampled += child.episode.sampled_tokens - (parent.sampled_tokens if parent else 0)
            beam = self._best([*(kept for kept in beam if not kept.is_paused), *children])
            parents = [branch.episode for branch in beam if branch.is_paused]
            if not parents:
                break
        return [with_search_tokens(branch.episode, sampled) for branch in beam if not branch.is_paused]

    async def _extend(
        self, play: Play, plan: EpisodePlan, parent: Trajectory | None, depth: int, number: int
    ) -> SearchBranch:
        seed = derive_seed(derive_seed(plan.seed, *plan.task.key), plan.sample, depth, number)
        if parent and parent.checkpoint:
            parent = replace(parent, checkpoint=replace(parent.checkpoint, seed=seed))
        separator = self.scoring.separator if depth < _MOST_STEPS else None
        outcome = await play(plan._replace(sampling_seed=seed, key=os.urandom(8).hex()), separator, parent)
        if isinstance(outcome, Trajectory):
            with plan.progress.stopwatch.during("scorer"):
                episode = await self.scoring.mix(outcome)
            return SearchBranch(episode, score_of(episode), is_paused=False)
        if outcome.episode.checkpoint is None:
            raise InputError(
                "a step search cannot branch without a snapshot: a tool holds state, "
                "or the environment has attributes that its snapshot() does not save"
            )
        with plan.progress.stopwatch.during("scorer"):
            score, _ = await self.scoring.score(outcome.episode)
        return SearchBranch(outcome.episode, score.value, is_paused=True)

    def _best(self, branches: list[SearchBranch]) -> list[SearchBranch]:
        # Copies would crowd out the alternatives.
        distinct = {_response_ids(branch.episode): branch for branch in branches}
        return sorted(distinct.values(), key=lambda branch: -branch.score)[: self.width]


def _response_ids(episode: Trajectory) -> tuple[int, ...]:
    return tuple(token for sequence in episode.sequences for token in sequence.response_ids)
