"""Reads a run as groups of samples to choose among, and scores them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rollgym.envs.spec import make_env
from rollgym.errors import InputError
from rollgym.rollout.record import Record, restore
from rollgym.rollout.search.voting import Classes, Rule, classify, pick, vote_weights
from rollgym.rollout.transcripts import transcript_of
from rollgym.runs.folder import read_lines, read_settings
from rollgym.runs.score_cache import ScoreCache
from rollgym.scorers.scorer import Scorer

Key = tuple[str, str]
_AT_ONCE = 256


class Sample(NamedTuple):
    number: int
    #: The environment's own, without any scorer's share.
    reward: float
    tokens: float
    answer: str | None
    score: float | None
    overlong: bool = False
    #: A hash, to tell tasks apart that share an id.
    question: int | None = None


class Group(NamedTuple):
    """A task's graded samples, in order."""

    samples: list[Sample]
    scores: Sequence[float]
    weights: Sequence[float]
    classes: Classes

    def pick(self, rule: Rule, among: Sequence[int]) -> Sample:
        return self.samples[pick(rule, among, self.scores, self.weights, self.classes)]


def graded_records(folder: Path) -> Iterator[Record]:
    read_settings(folder)
    for _, _, record in read_lines(folder):
        if record and record.split:
            raise InputError(f"{folder} was recorded in training, so its samples come from many policies")
        if record and record.reward is not None:
            yield record


def to_sample(record: Record) -> Sample:
    metrics = record.metrics
    return Sample(
        record.sample,
        metrics.get("env_reward", record.reward or 0.0),
        metrics.get("search_tokens", sum(record.loss_mask)),
        record.answer,
        metrics.get("scorer"),
        bool(metrics.get("scorer_overlong")),
        None if record.question is None else hash(record.question),
    )


async def read_samples(
    folder: Path,
    cache: ScoreCache | None = None,
    separator: str = "",
    progress: Callable[[int], None] | None = None,
) -> dict[Key, list[Sample]]:
    """Without a `cache`, a sample has the score that it was given in the run, if any."""

    async def scored(record: Record) -> Sample:
        if cache is None:
            return to_sample(record)
        score = await cache.score(transcript_of(restore(record), separator))
        return to_sample(record)._replace(score=score.value, overlong=score.overlong)

    groups: defaultdict[Key, list[Sample]] = defaultdict(list)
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


async def to_group(samples: list[Sample], same: Callable[[str, str], Awaitable[bool]]) -> Group:
    scores = [sample.score or 0.0 for sample in samples]
    return Group(samples, scores, vote_weights(scores), await classify([s.answer for s in samples], same))


async def read_groups(
    folder: Path, scorer: Scorer | None, separator: str, env: str | None, progress: Callable[[int], None]
) -> tuple[dict[Key, Group], int]:
    """With the number of transcripts that were not in the cache. `env` says which answers are the same."""

    async def same_text(first: str, second: str) -> bool:
        return first == second

    # A run folder may come from anyone, so it never chooses code to load.
    env = env or ("math" if read_settings(folder).get("settings", {}).get("env") == "math" else None)
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(make_env(env).open(scoring=True)) if env else None
        cache = ScoreCache(folder, await stack.enter_async_context(scorer)) if scorer else None
        samples = await read_samples(folder, cache, separator, progress)
        same = pool.new().same_answer if pool else same_text
        groups = {key: await to_group(group, same) for key, group in samples.items()}
        return groups, cache.scored if cache else 0
