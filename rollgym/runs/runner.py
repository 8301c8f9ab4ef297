"""Plays tasks into a run folder."""

import asyncio
import gc
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

from rollgym.core.task import Task
from rollgym.rollout.engine import Engine
from rollgym.rollout.ray.engine import RayEngine
from rollgym.rollout.record import flatten
from rollgym.runs.folder import RunFolder
from rollgym.runs.settings import describe, survey
from rollgym.runs.summary import Summary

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
            folder.begin(
                *await engine._inspect(
                    lambda opened: (describe(opened, surveyed, n), opened._open_stage.tries)
                )
            )
            progress(folder.summary, total)
            try:
                with _rare_collections():
                    async with aclosing(engine.stream(tasks, n, skip=folder.done)) as episodes:
                        async for episode in episodes:
                            folder.append(flatten(episode))
                            progress(folder.summary, total - n * len(engine.filtered))
            finally:
                folder.summary.filtered = len(engine.filtered)
                folder.finish()
    return folder.summary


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
