"""A run folder, as Python programs write and read it."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgym.data.files import Source, TaskFiles
from rollgym.errors import InputError, require_at_least_one
from rollgym.rollout.engine import Engine
from rollgym.rollout.ray.engine import RayEngine
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.description import read_description, read_json
from rollgym.runs.folder import SUMMARY, read_counts, read_episodes
from rollgym.runs.runner import run_to_folder
from rollgym.runs.summary import usage_of

if TYPE_CHECKING:
    import pyarrow

_OUTCOME = ("source", "task_id", "sample", "status", "reason", "reward", "answer")
_IN_TRAINING = ("step", "group", "split")


class Run:
    """A run folder. `Run(folder)` reads one, and `await Run.play(engine, tasks, folder)` writes one."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        #: What decided the results: the environment, its options, the model, the limits and so on.
        self.settings: dict[str, Any] = read_description(self.folder).shown_settings

    @classmethod
    async def play(
        cls,
        engine: Engine | RayEngine,
        tasks: Source,
        folder: str | PathLike[str],
        *,
        n: int = 1,
        code_changed: bool = False,
    ) -> "Run":
        """Open the engine, and play `n` episodes of each task into the folder. The same call resumes.

        `tasks` are files, rows or `Task`s. `code_changed` accepts an edit to your environment or scorer.
        """
        require_at_least_one(n=n)
        spec = (engine.engine if isinstance(engine, RayEngine) else engine).spec
        readable = tasks if isinstance(tasks, TaskFiles) else spec.read_tasks(tasks)
        await run_to_folder(engine, readable, n, Path(folder).expanduser(), code_changed=code_changed)
        return cls(folder)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, such as `finished`, `failed` and `reward_mean`."""
        if not (self.folder / SUMMARY).exists():
            raise InputError(f"{self.folder} has no {SUMMARY}: a trainer recorded it, or it was killed")
        read_counts(self.folder)  # which refuses a damaged one
        return read_json(self.folder / SUMMARY, dict)

    def trajectories(self) -> Iterator[Trajectory]:
        """Read the episodes one at a time, failed ones included."""
        return read_episodes(self.folder)

    def table(self) -> "pyarrow.Table":
        """A PyArrow table of each episode's outcome, usage and metrics. `.to_pandas()` makes a DataFrame.

        A metric is null where an episode lacks it. One named like another column gets the prefix `metric_`.
        """
        import pyarrow

        rows = list(map(_row, read_episodes(self.folder)))
        names = dict.fromkeys([*_OUTCOME, *(name for row in rows for name in row)])
        return pyarrow.table({name: [row.get(name) for row in rows] for name in names})


def _row(record: Trajectory) -> dict[str, Any]:
    names = (*_OUTCOME, *_IN_TRAINING) if record.split else _OUTCOME
    row = {name: getattr(record, name) for name in names} | usage_of(record)
    return row | {f"metric_{name}" if name in row else name: value for name, value in record.metrics.items()}
