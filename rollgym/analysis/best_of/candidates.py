"""Reads a run as groups of samples to choose among, and scores them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rollgym.core.task import TaskKey
from rollgym.envs.spec import make_env
from rollgym.errors import InputError
from rollgym.rollout.search.voting import Classes, Rule, classify, pick, vote_weights
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.description import read_description
from rollgym.runs.folder import read_episodes
from rollgym.runs.score_cache import ScoreCache
from rollgym.runs.summary import usage_of
from rollgym.scorers.scorer import Scorer

_AT_ONCE = 256


class Candidate(NamedTuple):
    """What choosing needs to know of one graded episode."""

    #: Its sample number within the task.
    number: int
    #: The environment's own, without any scorer's share.
    reward: float
    tokens: float
    answer: str | None
    score: float | None
    overlong: bool = False
    #: A hash, to tell tasks apart that share an id.
    question: int | None = None
    environment: str | None = None


class CandidateGroup(NamedTuple):
    """A task's graded samples, in order."""

    samples: list[Candidate]
    scores: Sequence[float]
    weights: Sequence[float]
    classes: Classes

    def pick(self, rule: Rule, among: Sequence[int]) -> Candidate:
        return self.samples[pick(rule, among, self.scores, self.weights, self.classes)]


def graded_records(folder: Path) -> Iterator[Trajectory]:
    for record in read_episodes(folder):
        if record.split:
            raise InputError(f"{folder} was recorded in training, so its samples come from many policies")
        if record.reward is not None:
            yield record


def to_candidate(episode: Trajectory) -> Candidate:
    parts = episode.reward_parts
    assert parts is not None
    return Candidate(
        number=episode.sample,
        reward=parts.environment,
        tokens=episode.search_tokens or usage_of(episode).get("sampled_tokens", 0),
        answer=episode.answer,
        score=parts.score,
        overlong=parts.scorer_overlong,
        question=None if episode.question is None else hash(episode.question),
        environment=episode.environment,
    )


async def read_candidates(
    folder: Path,
    cache: ScoreCache | None = None,
    separator: str = "",
    progress: Callable[[int], None] | None = None,
) -> dict[TaskKey, list[Candidate]]:
    """Read each task's graded samples, and score them through `cache`.

    Without a `cache`, a sample has the score that it was given in the run, if any.
    """

    async def scored(record: Trajectory) -> Candidate:
        if cache is None:
            return to_candidate(record)
        score = await cache.score(record, separator)
        return to_candidate(record)._replace(score=score.value, overlong=score.overlong)

    groups: defaultdict[TaskKey, list[Candidate]] = defaultdict(list)
    records, done = graded_records(folder), 0
    while batch := list(islice(records, _AT_ONCE)):
        for record, sample in zip(batch, await asyncio.gather(*map(scored, batch)), strict=True):
            groups[record.source, record.task_id].append(sample)
        done += len(batch)
        if cache and progress:
            progress(done)
    if not groups:
        raise InputError(f"{folder} holds no graded episodes")
    return {key: sorted(groups[key], key=lambda sample: sample.number) for key in sorted(groups)}


async def to_group(samples: list[Candidate], same: Callable[[str, str], Awaitable[bool]]) -> CandidateGroup:
    scores = [sample.score or 0.0 for sample in samples]
    classes = await classify([sample.answer for sample in samples], same)
    return CandidateGroup(samples, scores, vote_weights(scores), classes)


async def read_groups(
    folder: Path,
    scorer: Scorer | None,
    separator: str,
    env: str | None,
    progress: Callable[[int], None],
    *,
    reuse_scores: bool = False,
) -> tuple[dict[TaskKey, CandidateGroup], int]:
    """Read a run as groups, and count the transcripts that were not in the cache.

    `env` names the environment that says which answers are the same. `reuse_scores` is as for a `ScoreCache`.
    """

    async def same_text(first: str, second: str) -> bool:
        return first == second

    # A run folder may come from anyone, so it never chooses code to load.
    routes = [] if env else [route.settings for route in read_description(folder).routes.values()]
    in_math = {route.name for route in routes if route.env == "math"}
    if in_math:
        env = "math"
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(make_env(env).open(scoring=True)) if env else None
        cache = None
        if scorer:
            cache = ScoreCache(folder, await stack.enter_async_context(scorer), reuse=reuse_scores)
        samples = await read_candidates(folder, cache, separator, progress)
        same = stack.enter_context(pool.borrow()).same_answer if pool else same_text
        groups = {}
        for key, group in samples.items():
            is_other_route = in_math and group[0].environment not in in_math
            groups[key] = await to_group(group, same_text if is_other_route else same)
        return groups, cache.scored if cache else 0
