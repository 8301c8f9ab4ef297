"""An episode whose turns are given as text, for Gymnasium's `step` and for grading written responses."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.tags import opens_thought, stop_end
from rollgym.core.task import Task
from rollgym.envs.grading import grade

if TYPE_CHECKING:
    from rollgym.envs.env import Env


class TextEpisode:
    def __init__(self, env: "Env", task: Task, max_turns: int | None) -> None:
        self._env = env
        self._max_turns = max_turns
        self._actions: list[Action] = []
        self._observation = Observation("", Turn())
        self.truncated = False
        env.task = task

    async def start(self, seed: int | None) -> Observation:
        self._env._end_sessions()
        self._observation = await self._env.areset(self._env.task, seed=seed)
        return self._observation

    async def step(self, text: str) -> Observation | None:
        """None once the episode is over."""
        end = stop_end(text, self._observation.turn.stop)
        action = Action(
            text[:end],
            finish="eos" if end is None else "tag",
            thinking=opens_thought(self._observation.text),
            last=len(self._actions) + 1 == self._max_turns,
        )
        self._actions.append(action)
        observation = await self._env.astep(action)
        self.truncated = action.last and observation is not None
        if observation is None or self.truncated:
            return None
        self._observation = observation
        return observation

    async def grade(self) -> Reward:
        try:
            return await grade(self._env, self._actions)
        finally:
            self._env._end_sessions()

    async def score(self, response: str | list[str]) -> Reward:
        """Play a list of turns, or one text that is split at the stop tags, and grade it."""
        await self.start(seed=0)
        try:
            for turn in self._split(response) if isinstance(response, str) else response:
                if not await self.step(turn):
                    break
            return await self.grade()
        finally:
            self._env._end_sessions()

    def _split(self, logged: str) -> Iterator[str]:
        """Lazily, since each turn's stop tags are known only after the step before it."""
        for part in self._env.policy_parts(logged):
            while True:
                end = stop_end(part, self._observation.turn.stop) or len(part)
                yield part[:end]
                if not (part := part[end:]).strip():
                    break
