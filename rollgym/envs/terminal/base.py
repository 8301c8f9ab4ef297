"""What every environment over task folders does: it reads them, starts their containers and grades."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from rollgym.core.records import Reward
from rollgym.core.secrets.hiding import hide_known, remember
from rollgym.core.task import FOLDER, Task
from rollgym.data.columns.cells import to_name
from rollgym.data.columns.names import ID, PROMPT, QUESTION, pick, source_of
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.terminal.folder import TaskFolder, Unsupported
from rollgym.envs.terminal.grading import TaskGrader
from rollgym.envs.terminal.options import TerminalOptions
from rollgym.envs.terminal.plan import TaskPlan, user_name
from rollgym.envs.terminal.trial import Trial
from rollgym.envs.terminal.verifier import RIGGED, VerifierRun
from rollgym.errors import InputError, Refused
from rollgym.sandboxes.container import ContainerBroken
from rollgym.tools.workspace import Workspace

log = logging.getLogger(__name__)
_STORED_CHARACTERS = 4000

TaskOptionsT = TypeVar("TaskOptionsT", bound=TerminalOptions)


class TaskFolderEnv(Env[TaskOptionsT, TaskGrader]):
    #: The episode's container, with its task.
    trial: Trial

    @classmethod
    def split_row(cls, row: Mapping[str, Any], options: TerminalOptions) -> Iterable[Mapping[str, Any]]:
        if options.skip_unsupported:
            try:
                TaskPlan.of(TaskFolder.read(_path_in(row)), options)
            except Unsupported as error:
                _note_skipped(str(error))
                return ()
        return (row,)

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        folder = TaskFolder.read(_path_in(row))
        return Task(
            id=to_name(pick(row, ID, folder.path.name)),
            source=source_of(row) or folder.path.parent.name,
            prompt=folder.prompt,
            extra={FOLDER: str(folder.path), "digest": folder.digest},
        )

    @classmethod
    def check_task(cls, task: Task, options: TerminalOptions) -> None:
        plan_of(task, options)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: TaskOptionsT) -> AsyncIterator[TaskGrader]:
        from rollgym.sandboxes.engines import open_engine  # which only Unix can import

        if unset := [name for name in options.variables if name not in os.environ]:
            raise InputError(f"`variables` names {', '.join(unset)}, which this machine has not set")
        remember({name: os.environ[name] for name in options.variables})
        async with open_engine(
            options.engine,
            options=options.engine_options,
            build_args=options.build_args,
            max_containers=options.max_containers,
        ) as engine:
            yield TaskGrader(engine)

    @property
    def _workspace(self) -> Workspace:
        workspace = self._bound.tools.containers.workspace
        assert workspace is not None
        return workspace

    async def _set_up(self, task: Task) -> None:
        plan, engine = await asyncio.to_thread(plan_of, task, self.options), self.resources.engine
        agent = plan.folder.config.agent
        await self._bound.tools.containers.make_room(engine, plan.agent, plan.verifier)
        try:
            container = await self.start_container(plan.agent, user=user_name(agent.user), engine=engine)
            self.trial = await Trial.set_up(engine, plan, container)
        except ContainerBroken as error:
            raise Refused(f"the container of task {task.label} does not work: {error}") from None
        if agent.timeout_sec:
            self._workspace.end_after(agent.timeout_sec)

    async def _run_tests(self, shell_pids: Sequence[int]) -> VerifierRun:
        with self._bound.tools.containers.apart_from_time_limits():
            return await self.resources.grade(self.trial, shell_pids)

    async def _require_working_engine(self) -> None:
        """Raise `Unavailable` if the engine loses a container that no agent has used, too."""
        async with (
            Trial.untouched(self.resources.engine, self.trial.plan) as trial,
            trial.verifier() as verifier,
        ):
            await verifier.run()

    def _reward_of(self, run: VerifierRun) -> Reward:
        notes = {"tests": hide_known(run.output)[-_STORED_CHARACTERS:]}
        metrics = {
            "tests_rigged": float(run.failure == RIGGED),
            "no_verdict": float(run.failure not in (None, RIGGED)),
        }
        if run.failure:
            return replace(forfeit(self, verifier=run.failure, **notes), metrics=metrics)
        if run.remarks and run.value < 1:
            notes["verifier"] = "; ".join(run.remarks)
        named = {
            name: value for name, value in run.rewards.items() if name != "reward" or self.options.reward
        }
        return Reward(run.value, named | metrics, notes=notes)


def plan_of(task: Task, options: TerminalOptions) -> TaskPlan:
    if FOLDER not in task.extra:
        raise InputError(
            f"task {task.label} names no folder; make it with make_env('terminal').read_tasks(FOLDER)"
        )
    folder = TaskFolder.read(Path(task.extra[FOLDER]))
    if task.extra.get("digest", folder.digest) != folder.digest:
        raise InputError(f"{folder.path} has changed since its task was read")
    return TaskPlan.of(folder, options)


def _path_in(row: Mapping[str, Any]) -> Path:
    """Every trainer wants a prompt, so the folder may stand there, as text or as the only message."""
    match pick(row, (FOLDER, *PROMPT, *QUESTION)):
        case [{"content": str(path)}] | str(path) if 0 < len(path) < 4096 and "\0" not in path:
            return Path(path.strip())
    raise InputError(f"a row names its task's folder in the column `{FOLDER}`, or as its whole prompt")


@cache
def _note_skipped(reason: str) -> None:
    """Once, though the tasks are read several times."""
    log.warning("skipped: %s", reason)
