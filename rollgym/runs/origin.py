"""Where a run's environment and tasks came from, so that `regrade` and `export` can find them again."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollgym.core.task import Task
from rollgym.data.files import TaskFiles
from rollgym.envs.generated import generates
from rollgym.envs.spec import BUILT_IN, EnvSpec, make_env
from rollgym.errors import InputError
from rollgym.plugins import anchored, target_of
from rollgym.runs.folder import SETTINGS, read_settings
from rollgym.runs.settings.description import HIDDEN


class Origin(msgspec.Struct, kw_only=True):
    """A run from release 0.1 has none of this."""

    env: str | None = None
    #: The setting `calls`, unless it was a function.
    calls: str | None = None
    #: Empty for tasks that were generated or given in memory.
    task_files: list[str] = []
    columns: dict[str, str] = {}
    skip_blank_answers: bool = False

    @classmethod
    def of(cls, spec: EnvSpec, calls: object, tasks: Iterable[Task]) -> "Origin":
        own_file = None if isinstance(spec.target, str) else target_of(spec.target)
        origin = cls(env=own_file or spec.name, calls=anchored(calls) if isinstance(calls, str) else None)
        if isinstance(tasks, TaskFiles):
            origin.task_files = [str(path.absolute()) for path in tasks.paths]
            origin.columns, origin.skip_blank_answers = dict(tasks.columns), tasks.skip_blank_answers
        return origin


class Sources:
    """Opens a stored run's environment and tasks. What the user gives replaces what the run names."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.description = folder, read_settings(folder)
        self.settings: dict[str, Any] = self.description.get("settings", {})
        try:
            self.origin = msgspec.convert(self.description.get("origin", {}), Origin)
        except msgspec.ValidationError as error:
            raise InputError(f"{folder / SETTINGS}: origin: {error}") from None

    def spec(self, env: str | None, options: Mapping[str, Any]) -> EnvSpec:
        stored_name = self.settings.get("env")
        name = env or self.origin.env or (stored_name if stored_name in BUILT_IN else None)
        if name is None or name.startswith("__main__:"):
            raise InputError(f"{self._folder} does not say where {stored_name} is; name it with --env")
        defaults = self.description.get("default_options", ())
        stored = {
            key: value for key, value in self.settings.get("options", {}).items() if key not in defaults
        }
        for key, value in stored.items():
            if key not in options and HIDDEN in str(value):
                raise InputError(
                    f"the option {key} was not stored, as it may be a secret; give it with --set"
                )
        return make_env(name, **(stored | dict(options)))

    def tasks(self, spec: EnvSpec, files: Sequence[Path] | None, columns: Mapping[str, str]) -> TaskFiles:
        """Every task of the files, of which the run may have played only some."""
        paths = files or [Path(name) for name in self.origin.task_files]
        if not paths:
            if generates(spec.env_class):
                return spec.read_tasks(limit=self.settings.get("task_count"))
            raise InputError(f"{self._folder} does not say where its tasks are; name them with --tasks")
        if not files and (missing := [path for path in paths if not path.exists()]):
            raise InputError(f"{missing[0]} held the run's tasks, and is gone; name them with --tasks")
        skip = self.origin.skip_blank_answers
        return spec.read_tasks(paths, columns=columns or self.origin.columns, skip_blank_answers=skip)
