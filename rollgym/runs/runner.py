"""Plays tasks into a run folder."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable, Container, Coroutine, Iterable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rollgym.concurrency.cancelling import CANCEL_GRACE_SECONDS
from rollgym.concurrency.threads import DaemonExecutor
from rollgym.core.task import Task
from rollgym.data.files import TaskFiles
from rollgym.envs.episode.forfeits import EscapedPenalty
from rollgym.rollout.distinct import group_sizes, require_group_size
from rollgym.rollout.engine import Engine
from rollgym.rollout.ray.engine import RayEngine
from rollgym.runs.describing import choices_of, describe, origin_of
from rollgym.runs.description import read_description, survey
from rollgym.runs.episodes import EpisodeKey
from rollgym.runs.folder import RunFolder
from rollgym.runs.summary import Summary

T = TypeVar("T")
OnProgress = Callable[[Summary, int], None]
# As many as asyncio's own executor has.
_THREADS = min(32, (os.cpu_count() or 1) + 4)


async def run_to_folder(
    engine: Engine | RayEngine,
    tasks: Iterable[Task],
    n: int,
    out: Path | RunFolder,
    progress: OnProgress = lambda summary, total: None,
    *,
    code_changed: bool = False,
) -> Summary:
    """Open the engine and play what `out` still lacks. `tasks` is read more than once."""
    local = engine.engine if isinstance(engine, RayEngine) else engine
    require_group_size(local.spec, n, "-n")
    folder = out if isinstance(out, RunFolder) else RunFolder(out)
    if isinstance(tasks, TaskFiles):
        tasks = tasks.at_commits(folder.task_commits())
    task_set = survey(tasks)
    count = task_set.count
    with folder:
        if not folder.holds_no_episode():  # a resume must keep these, whether or not they are read
            local.inherited_template_args = set(read_description(folder.path).known.template_args)
        async with engine:
            description, choices = await _inspect(engine, lambda it: (describe(it, count, n), choices_of(it)))
            description.fingerprints["tasks"] = task_set.fingerprint
            description.origin = origin_of(local.spec, local.routes, tasks, local.settings)
            sizes = group_sizes(local.spec)
            folder.begin(description, choices, task_set, code_changed=code_changed, group_sizes=sizes)
            summary, group_seed = folder.summary, folder.description.group_seed

            def count_planned() -> int:
                summary.filtered = len(engine.filtered)
                summary.planned = n * (count - summary.filtered)
                return summary.planned

            async def play(skip: Container[EpisodeKey]) -> None:
                earlier = partial(folder.episodes.graded_of, n=n)
                stream = engine.stream(tasks, n, skip=skip, group_seed=group_seed, earlier=earlier)
                async with aclosing(stream) as episodes:
                    async for episode in episodes:
                        folder.append(episode)
                        progress(summary, count_planned())

            progress(summary, count_planned())
            failed = set(folder.episodes.failed)
            try:
                with _rare_collections():
                    await play(skip=folder.episodes.graded.keys() | failed)
                    # Last, so that tasks which always fail never keep the others from being played.
                    if failed:
                        await play(skip=_AllBut(failed))
            except EscapedPenalty as error:
                folder.bar_resume(str(error))
                raise
            finally:
                count_planned()
                folder.finish()
    return folder.summary


class _AllBut:
    def __init__(self, keys: Container[EpisodeKey]) -> None:
        self._keys = keys

    def __contains__(self, key: object) -> bool:
        return key not in self._keys


async def _inspect(engine: Engine | RayEngine, question: Callable[[Engine], T]) -> T:
    """Ask about the open engine. On Ray, only the workers have one."""
    return await engine.cluster.inspect(question) if isinstance(engine, RayEngine) else question(engine)


def run_on_fast_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop.

    As `asyncio.run`, but it returns even if user code has hung in a thread or ignores its cancellation.
    """
    factory = None
    if sys.platform != "win32":
        import uvloop

        factory = uvloop.new_event_loop
    runner = asyncio.Runner(loop_factory=factory)
    loop = runner.get_loop()
    loop.set_default_executor(DaemonExecutor(_THREADS))
    try:
        return runner.run(coroutine)
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            _, left = loop.run_until_complete(asyncio.wait(left, timeout=CANCEL_GRACE_SECONDS))
        if not left:  # closing would wait for them
            runner.close()


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Else the collector takes a fifth of the CPU, walking id lists and all that was imported."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
