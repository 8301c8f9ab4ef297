"""Beam search over reasoning steps. A branch is an episode resumed from its checkpoint with a new seed."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.errors import InputError, Unavailable
from rollgym.rollout.assignment import Assignment
from rollgym.rollout.episode import STEP, derive_seed
from rollgym.rollout.judging import Judge
from rollgym.rollout.trajectory import Trajectory

Play = Callable[[Assignment, Trajectory | None], Awaitable[Trajectory]]
# After this many steps, the branches that are left play on to their end.
_MOST_STEPS = 64


class Node(NamedTuple):
    episode: Trajectory
    score: float


async def search(
    play: Play, judge: Judge, assignment: Assignment, width: int, expand: int
) -> list[Trajectory]:
    """Best first. A branch that fails or is aborted is the only result, and cannot be resumed."""
    sampled = 0

    async def branch(parent: Trajectory | None, depth: int, number: int) -> Node:
        nonlocal sampled
        seed = derive_seed(assignment.seed, assignment.sample, depth, number)
        if parent and parent.checkpoint:
            parent = replace(parent, checkpoint=replace(parent.checkpoint, seed=seed))
        pause = judge.separator if depth < _MOST_STEPS else None
        # Every root has the same seed for the environment, so that they are all one problem.
        episode = await play(assignment._replace(pause=pause, branch=None if parent else seed), parent)
        sampled += sum(episode.loss_mask) - sum(parent.loss_mask if parent else ())
        if episode.reason != STEP:
            return Node(episode, episode.metrics.get("scorer", 0.0))
        if episode.checkpoint is None:
            raise InputError(
                "a step search cannot branch without a snapshot: a tool holds state, "
                "or the environment has attributes that its snapshot() does not save"
            )
        try:
            return Node(episode, (await judge.score(episode)).value)
        except Unavailable as outage:
            return Node(replace(episode, status="failed", reason=str(outage)), 0.0)

    parents: list[Trajectory | None] = [None] * width
    finished: list[Node] = []
    for depth in range(_MOST_STEPS + 1):
        children = await gather_or_cancel(branch(p, depth, n) for n, p in enumerate(parents * expand))
        for child, _ in children:
            if child.reward is None and child.reason != STEP:
                return [replace(child, checkpoint=None)]
        # Copies would crowd out the alternatives.
        distinct = {tuple(node.episode.response_ids): node for node in finished + children}
        beam = sorted(distinct.values(), key=lambda node: -node.score)[:width]
        finished = [node for node in beam if node.episode.reward is not None]
        if not (parents := [node.episode for node in beam if node.episode.reward is None]):
            break
    return [replace(episode, metrics=episode.metrics | {"search_tokens": sampled}) for episode, _ in finished]
