"""Grades written responses, with no model."""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from rollgym.analysis.graders import RouteGrader, open_graders
from rollgym.concurrency.cancelling import in_order
from rollgym.core.secrets.hiding import hide
from rollgym.core.settings import Settings
from rollgym.core.task import Task
from rollgym.data.files import Response, read_responses
from rollgym.envs.episode.written import play_response
from rollgym.envs.generated import to_seed
from rollgym.envs.spec import EnvSpec
from rollgym.errors import EpisodeFailed, InputError
from rollgym.rollout.routes import settle_routes
from rollgym.rollout.trajectory import hidden_notes

log = logging.getLogger(__name__)
_AT_ONCE = 64


async def score_responses(
    spec: EnvSpec, settings: Settings, tasks: Iterable[Task], path: Path
) -> AsyncGenerator[dict[str, Any], None]:
    """A result for each response, in the file's order. One that fails has no reward, and an `error`."""
    routes = settle_routes(spec, settings)
    responses = list(read_responses(path))
    if not responses:
        raise InputError(f"{path}: the file has no responses")
    wanted = {response.task_id for response in responses}
    by_id: defaultdict[str | None, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.id in wanted:
            by_id[task.id].append(task)
    pairs = [(_match(response, by_id[response.task_id]), response) for response in responses]
    for task, response in pairs:
        if response.source not in (None, task.source):
            log.warning(
                "%s names the source %r, but is graded as %s", response.location, response.source, task.label
            )
            break
    async with open_graders(routes, settings) as graders:
        scoring = (_score(graders.pick(task.source), task, response) for task, response in pairs)
        async with aclosing(in_order(scoring, _AT_ONCE)) as results:
            async for result in results:
                yield result


def seeds_named_in(path: Path, spec: EnvSpec) -> list[dict[str, Any]]:
    """Rows for the generated tasks that some responses answer. Such a task's id is its seed."""
    sources = spec.generating_sources()
    seeds = set()
    for response in read_responses(path):
        if (seed := to_seed(response.task_id)) is None:
            raise InputError(
                f"{response.location}: with no --tasks, `task_id` is a seed, not {response.task_id!r}"
            )
        seeds.add(seed)
    if sources:
        return [{"seed": seed, "source": source} for seed in sorted(seeds) for source in sources]
    return [{"seed": seed} for seed in sorted(seeds)]


def _match(response: Response, candidates: list[Task]) -> Task:
    if response.task_id is None:
        raise InputError(f"{response.location}: the row has no `task_id`")
    # Where the id is unique, `source` is just another key, and may mean something else.
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{response.location}: no task has the id {response.task_id!r}")
    for task in candidates:
        if task.source == response.source:
            return task
    sources = ", ".join(task.source for task in candidates)
    raise InputError(f"{response.location}: id {response.task_id!r} is in {sources}; say which with `source`")


async def _score(grader: RouteGrader, task: Task, response: Response) -> dict[str, Any]:
    names = {"task_id": task.id}
    if grader.name is not None:
        names |= {"source": task.source, "environment": grader.name}
    try:
        env = grader.pool.new()
        graded = await play_response(env, task, response.written, grader.max_turns, grader.log_format)
    except EpisodeFailed as failure:
        return {**names, "reward": None, "metrics": {}, "error": hide(str(failure))}
    reward = graded.reward
    result = {**names, "reward": reward.value, "metrics": reward.metrics}
    if any(graded.turn_rewards):
        result["turn_rewards"] = graded.turn_rewards
    return result | {"notes": hidden_notes(reward.notes)} if reward.notes else result
