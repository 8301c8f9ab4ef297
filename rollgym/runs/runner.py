"""Plays tasks into a run folder."""

import asyncio
import gc
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rollgym.core.task import Task
from rollgym.rollout.engine import Engine
from rollgym.rollout.ray.engine import RayEngine
from rollgym.rollout.trajectory import flatten
from rollgym.runs.folder import RunFolder, read_settings
from rollgym.runs.settings import choices_of, describe, group_seed_of, survey
from rollgym.runs.summary import Summary

T = TypeVar("T")
Progress = Callable[[Summary, int], None]


async def run_to_folder(
    engine: Engine | RayEngine,
    tasks: Iterable[Task],
    n: int,
    out: Path,
    progress: Progress = lambda summary, total: None,
) -> Summary:
    """Open the engine and play what `out` still lacks. `tasks` is read twice."""
    surveyed = survey(tasks)
    total = surveyed.count * n
    with RunFolder(out) as folder:
        async with engine:
            folder.begin(*await _inspect(engine, lambda it: (describe(it, surveyed, n), choices_of(it))))
            stream = engine.stream(tasks, n, skip=folder.done, group_seed=group_seed_of(read_settings(out)))
            progress(folder.summary, total)
            try:
                with _rare_collections():
                    async with aclosing(stream) as episodes:
                        async for episode in episodes:
                            folder.append(flatten(episode))
                            progress(folder.summary, total - n * len(engine.filtered))
            finally:
                folder.summary.filtered = len(engine.filtered)
                folder.finish()
    return folder.summary


async def _inspect(engine: Engine | RayEngine, question: Callable[[Engine], T]) -> T:
    """Ask about the open engine. On Ray, only the workers have one."""
    return await engine.cluster.inspect(question) if isinstance(engine, RayEngine) else question(engine)


def run_on_fast_loop(coroutine: Coroutine[Any, Any, Summary]) -> Summary:
    if sys.platform == "win32":
        return asyncio.run(coroutine)
    import uvloop

    return uvloop.run(coroutine)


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
