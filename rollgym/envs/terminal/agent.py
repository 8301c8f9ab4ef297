"""The `terminal-agent` environment."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from os import PathLike

from rollgym.core.records import Reward
from rollgym.core.task import Task
from rollgym.envs.agent.endpoint import Endpoint
from rollgym.envs.agent.env import AgentEnv
from rollgym.envs.agent.programs import Command
from rollgym.envs.terminal.base import TaskFolderEnv
from rollgym.envs.terminal.grading import TaskGrader
from rollgym.envs.terminal.options import TerminalAgentOptions
from rollgym.envs.terminal.verifier import VerifierRun
from rollgym.errors import InputError
from rollgym.sandboxes.container import CommandResult, Container, ContainerBroken, ContainerLost


class TerminalAgent(TaskFolderEnv[TerminalAgentOptions], AgentEnv[TerminalAgentOptions, TaskGrader]):
    """The `terminal-agent` environment: a program works in a task's container, which its tests then grade.

    Give the option `command`, or override `work`. The program starts in the task's working folder.
    """

    async def work(self, task: Task, endpoint: Endpoint) -> None:
        """Have the agent do the task. By default, run `command` with the task's instruction in $PROMPT."""
        await self.run_program(self.options.command or "", endpoint, env={"PROMPT": str(task.prompt)})

    async def run_program(
        self,
        command: Command,
        endpoint: Endpoint,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        seconds: float | None = None,
        container: Container | None = None,
    ) -> CommandResult:
        """As in any `AgentEnv`, but by default in the task's container, as its user and within its time."""
        container = container or self.trial.container
        return await super().run_program(
            command, endpoint, env=env, cwd=cwd, seconds=seconds, container=container
        )

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: TerminalAgentOptions) -> AsyncIterator[TaskGrader]:
        if cls.work is TerminalAgent.work and not options.command:
            raise InputError("terminal-agent needs the program to run: --set command='PROGRAM \"$PROMPT\"'")
        async with super().connect(options) as grader:
            yield grader

    async def solve(self, task: Task, endpoint: Endpoint) -> Reward:
        await self._set_up(task)
        programs = self.rollgym_programs
        try:
            await self.work(task, endpoint)
            await programs.disconnect()
            if not (programs.requests.has_asked or programs.requests.limit):
                return Reward(0)  # The episode fails, since the model had no part in it.
            run = await self._run_tests(programs.shell_pids)
        except ContainerBroken as error:
            run = VerifierRun.failed(str(error))
        except ContainerLost:
            if not programs.requests.has_asked:
                raise
            # A program's commands cannot be replayed, and the model must not gain by ending its container.
            await self._require_working_engine()
            run = VerifierRun.failed("the container was killed, as happens when it runs out of memory")
        return self._reward_of(run)
