"""The `terminal` environment."""

from collections.abc import Sequence

from msgspec.structs import replace

from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Task
from rollgym.envs.terminal.base import TaskFolderEnv, plan_of
from rollgym.envs.terminal.cheats import cheats_for
from rollgym.envs.terminal.grading import TaskGrader
from rollgym.envs.terminal.options import TerminalOptions
from rollgym.envs.terminal.trial import Trial
from rollgym.envs.terminal.verifier import VerifierRun
from rollgym.envs.tool_env import ToolEnv
from rollgym.errors import Unavailable
from rollgym.sandboxes.container import ContainerLost
from rollgym.tools.workspace import edit, shell

#: Those that every episode has, beside the rewards that its tests name.
OWN_METRICS = ("format_valid", "tool_calls", "tool_errors", "tests_rigged", "no_verdict")


class Terminal(TaskFolderEnv[TerminalOptions], ToolEnv[TerminalOptions, TaskGrader]):
    """The `terminal` environment: the model works in a task's container, which the task's tests then grade.

    A subclass may list further `tools`, and override `instructions` or `grade`. If the tests can give less
    than 0, it must set `forfeit_reward`.
    """

    grades_state = True
    tools = (shell, edit)
    _is_lost: bool

    @classmethod
    def defaults(cls, options: TerminalOptions) -> Defaults:
        return Defaults(Limits(turns=64))

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self._is_lost = False
        await self._set_up(task)
        return await super().areset(task, seed=seed)

    async def astep(self, action: Action) -> Observation | None:
        workspace = self._workspace
        try:
            observation = await super().astep(action)
        except ContainerLost:
            await self._require_lost_again()
            observation = Observation("")
        if observation and (workspace.broken or workspace.seconds_left <= 0):
            return Observation("", end="truncated")
        return observation

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        # The last reply is no answer, so it must not be voted on.
        return replace(await super().agrade(actions), answer=None)

    async def grade(self, answer: str) -> Reward:
        """Run the task's tests on the container. The `answer` has no part in that."""
        if not self._is_lost:
            try:
                return self._reward_of(await self._run_tests(self._workspace.shell.pids))
            except ContainerLost:
                await self._require_lost_again(and_tests=True)
        return self._reward_of(VerifierRun.failed(str(self._workspace.broken)))

    def expected_turn(self) -> Turn:
        return Turn(self.tool_stops())

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        cheats = cheats_for(plan_of(task, self.options).folder)
        return {"nothing": [""], **{cheat.name: [as_turn(cheat.command)] for cheat in cheats}}

    async def _require_lost_again(self, *, and_tests: bool = False) -> None:
        """If the agent's calls end another container too, it is their doing, and else an outage."""
        workspace, plan = self._workspace, self.trial.plan
        async with Trial.untouched(self.resources.engine, plan) as trial:
            try:
                await workspace.repeat_in(trial.container)
                if and_tests:
                    async with trial.verifier() as verifier:
                        await verifier.run()
            except ContainerLost:
                workspace.broken, self._is_lost = "the agent's commands end the container", True
        if not self._is_lost:
            raise Unavailable(f"the container of task {self.task.label} was stopped from outside")
        await self._require_working_engine()


def as_turn(command: str) -> str:
    return f"<shell>{command}</shell>"
