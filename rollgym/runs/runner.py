"""Plays tasks into a run folder."""

from collections.abc import Callable, Iterable
from contextlib import aclosing
from pathlib import Path

from rollgym.rollout.engine import Engine
from rollgym.rollout.record import flatten
from rollgym.runs.folder import RunFolder
from rollgym.runs.settings import describe, survey
from rollgym.runs.summary import Summary
from rollgym.tasks.task import Task

Progress = Callable[[Summary, int], None]


async def run_to_folder(
    engine: Engine, tasks: Iterable[Task], n: int, out: Path, progress: Progress = lambda summary, total: None
) -> Summary:
    """Open the engine and play what `out` still lacks. `tasks` is read twice."""
    surveyed = survey(tasks)
    total = surveyed.count * n
    with RunFolder(out) as folder:
        async with engine:
            folder.begin(describe(engine, surveyed, n))
            progress(folder.summary, total)
            try:
                async with aclosing(engine.stream(tasks, n, skip=folder.done)) as episodes:
                    async for episode in episodes:
                        folder.append(flatten(episode))
                        progress(folder.summary, total)
            finally:
                folder.finish()
    return folder.summary
