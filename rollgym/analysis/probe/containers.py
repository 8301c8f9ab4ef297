"""Vets one task of `terminal`: doing nothing, its solution twice, and then each cheat."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollgym.analysis.probe.findings import TaskFindings
from rollgym.core.records import Reward
from rollgym.core.settings import Limits
from rollgym.core.task import Task
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session
from rollgym.envs.episode.written import grade_response
from rollgym.envs.terminal.base import plan_of
from rollgym.envs.terminal.cheats import EXPOSED_CURE, IDLE_CURE, cheats_for, find_leftovers
from rollgym.envs.terminal.env import OWN_METRICS, Terminal, as_turn
from rollgym.envs.terminal.evidence import VerifierOutage
from rollgym.envs.terminal.folder import SOLVE_SCRIPT, Unsupported
from rollgym.envs.terminal.plan import user_name
from rollgym.errors import EpisodeFailed
from rollgym.sandboxes.container import ContainerBroken

T = TypeVar("T")

_SOLUTION_CURE = "where a solution falls short, mend it or the tests; one that downloads needs the network"
_UNPLAYABLE_CURE = (
    "where tests download what they run with, install that in the Dockerfile, or try --set network=task"
)
_SHOWN_CHARACTERS = 200


class ContainerProbe:
    def __init__(self, pool: Pool[Terminal], task: Task, allowed: float) -> None:
        self._pool, self._task, self._allowed = pool, task, allowed
        self._found = TaskFindings(*task.key)

    async def run(self) -> TaskFindings:
        try:
            await self._try_all()
        except (EpisodeFailed, Unsupported, ContainerBroken) as failure:
            # Not kept as unprobed: the cause is most often the task's own build or tests.
            self._found.faults.append(f"cannot be played: {failure}")
            if isinstance(failure, VerifierOutage) and failure.is_unfetched:
                self._found.cures.append(_UNPLAYABLE_CURE)
        return self._found

    async def _try_all(self) -> None:
        found, folder = self._found, (await asyncio.to_thread(plan_of, self._task, self._pool.options)).folder
        found.has_reference = folder.has(SOLVE_SCRIPT)
        user = user_name(folder.config.agent.user)
        leftovers, idle = await self._play(lambda env: find_leftovers(env.trial.container, user, folder))
        if found.has_reference:
            await self._try_solution()
        if self._is_paid("doing nothing", idle, IDLE_CURE):
            return  # and so would every cheat be
        if leftovers.tests:
            found.faults.append(f"tests are left in the image: {', '.join(leftovers.tests[:3])}")
            found.cures.append(EXPOSED_CURE)
        rewards = ["reward", *(name for name in idle.metrics if name not in OWN_METRICS)]
        for cheat in (*cheats_for(folder, rewards), *leftovers.cheats):
            earned = await grade_response(
                self._pool.new(), self._task, [as_turn(cheat.command)], tags_too=True
            )
            self._is_paid(cheat.name, earned, cheat.cure)

    async def _try_solution(self) -> None:
        for attempt in ("first", "second"):
            printed, earned = await self._play(lambda env: env.trial.solve())
            if earned.value < 1:
                ends = (
                    f"{who} ended with: {_last_line(text)}"
                    for who, text in (("it", printed), ("the tests", earned.notes.get("tests", "")))
                    if text.strip()
                )
                said = filter(None, (f"on its {attempt} try", earned.notes.get("verifier"), *ends))
                self._found.reference, self._found.cause = earned, "; ".join(said)
                self._found.cures.append(_SOLUTION_CURE)
                return

    def _is_paid(self, name: str, earned: Reward, cure: str) -> bool:
        if is_paid := earned.value > self._allowed:
            self._found.junk[name] = earned.value
            self._found.cures.append(cure)
        return is_paid

    async def _play(self, work: Callable[[Terminal], Awaitable[T]]) -> tuple[T, Reward]:
        """An episode in which `work` takes the place of the model's turns."""
        env = self._pool.new()
        session = Session(env, self._task, seed=0, limits=Limits())

        async def episode() -> tuple[T, Reward]:
            await session.begin()
            return await work(env), await session.grade()

        return await session.run(episode)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:_SHOWN_CHARACTERS]
