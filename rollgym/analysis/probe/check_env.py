"""Checks a user's environment for the faults that would otherwise stay silent."""

import re
import warnings
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import islice
from os import PathLike
from typing import Any

import msgspec
from gymnasium.utils import env_checker

from rollgym.concurrency.background import block_on
from rollgym.core.records import Action, Observation
from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.envs.grading import grade
from rollgym.envs.spec import EnvSpec, Pool, make_env
from rollgym.envs.text_episode import TextEpisode
from rollgym.errors import InputError, first_line

_TAG = re.compile(r"</([\w.-]+)>")
_NO_TAG = "no_such_tag"


class CheckFailed(AssertionError):
    pass


def check_env(
    env: str | type[Env] | EnvSpec,
    tasks: str | PathLike[str] | Iterable[Task | dict[str, Any]],
    *,
    limit: int = 5,
) -> None:
    """Plays the first `limit` tasks, with real tools. Raises AssertionError with each fault and its cure."""
    spec = env if isinstance(env, EnvSpec) else make_env(env)
    given = islice(spec.read_tasks(tasks) if isinstance(tasks, str | PathLike) else tasks, limit)
    some = [t if isinstance(t, Task) else spec.env_class.task_from_row(t, n) for n, t in enumerate(given)]
    if not some:
        raise InputError("check_env needs at least one task")

    async def our_checks() -> list[str]:
        async with spec.open() as pool:
            found = [fault for task in some async for fault in _Checks(pool, task).faults()]
        # The same fault on other tasks adds nothing.
        return list(dict(reversed(found)).values())[::-1]

    # Gymnasium's checker would only stumble over the same faults, and explain them less.
    if faults := block_on(our_checks()) or _gymnasium(spec, some):
        raise CheckFailed("\n- ".join([f"{spec.name} has faults:", *faults]))


def _gymnasium(spec: EnvSpec, tasks: list[Task]) -> list[str]:
    try:
        with spec.env_class(tasks=tasks, **spec.given) as env, warnings.catch_warnings(action="ignore"):
            env_checker.check_env(env, skip_render_check=True)
    except Exception as error:
        return [
            f"Gymnasium's checker says: {first_line(error)}. Take all randomness from the `seed` that areset "
            "gets, start afresh there, and let __init__ pass its keywords on to Env's."
        ]
    return []


class _Checks:
    def __init__(self, pool: Pool, task: Task) -> None:
        self._pool, self._task = pool, task

    async def faults(self) -> AsyncIterator[tuple[str, str]]:
        """Each with a name for its kind."""
        _, first = await self._begin()
        if first != (await self._begin())[1]:
            yield (
                "seed",
                "The same task and seed gave two prompts. Take all randomness from the `seed` of areset.",
            )
        named = dict.fromkeys([*_TAG.findall(first.text), *_TAG.findall(" ".join(first.turn.stop))])
        names = [*named, *(tool.name for tool in self._pool._shared.toolbox.tools if tool.name not in named)]
        crashes = [fault async for fault in self._malformed(names)]
        for fault in crashes[:1]:
            yield fault
        for check in () if crashes else (self._stops(first, names), self._snapshots(first), self._rewards()):
            async for kind, text in check:
                yield kind, f"On task {self._task.label}, {text}"

    async def _begin(self) -> tuple[Env, Observation]:
        env = self._pool.new()
        env.task = self._task
        return env, await env.areset(self._task, seed=0)

    async def _answer_to(self, text: str) -> str | None:
        env, _ = await self._begin()
        try:
            observation = await env.astep(Action(text, finish="tag"))
        finally:
            env._end_sessions()
        return observation.text if observation else None

    async def _malformed(self, names: Sequence[str]) -> AsyncIterator[tuple[str, str]]:
        bodies = ("", "test", "{", '{"no": []}', "-1", "\0\u202e" + "x" * 5000)
        turns = ["", "\n", "<think>", *(f"{end}{name}>" for name in names for end in ("<", "</"))]
        for turn in (*turns, *(f"<{name}>{body}</{name}>" for name in names for body in bodies), None):
            try:
                await TextEpisode(self._pool.new(), self._task, 2).score([] if turn is None else [turn, turn])
            except Exception as error:
                what = (
                    "an episode with no turn, as when the prompt fills the context,"
                    if turn is None
                    else f"the turn {turn[:60]!r}"
                )
                yield (
                    "malformed",
                    (
                        f"On task {self._task.label}, {what} raises {error!r:.200}. A model's "
                        "mistake must be an "
                        "observation or a low reward: raise ToolError in a tool, and keep "
                        "Unavailable for outages."
                    ),
                )

    async def _stops(self, first: Observation, names: Sequence[str]) -> AsyncIterator[tuple[str, str]]:
        ignored = await self._answer_to(f"<{_NO_TAG}>test</{_NO_TAG}>")
        for name in (name for name in names if f"</{name}>" not in first.turn.stop):
            answer = await self._answer_to(f"<{name}>test</{name}>")
            if answer is not None and answer != (ignored and ignored.replace(_NO_TAG, name)):
                yield (
                    f"stop {name}",
                    (
                        f"<{name}> gets an answer, but generation does not stop at it, so the "
                        "model would make the "
                        f'answer up. Return Observation(..., Turn(stop="</{name}>")) before each turn.'
                    ),
                )
        for stop in first.turn.stop:
            if (opening := re.fullmatch(r"<([\w.-]+)>", stop)) and opening[1] in names:
                yield (
                    f"opening {stop}",
                    f"generation stops at {stop}, before its content. Stop at </{opening[1]}>.",
                )

    async def _snapshots(self, first: Observation) -> AsyncIterator[tuple[str, str]]:
        for stop in (*first.turn.stop, ""):
            action = Action(f"{stop.replace('</', '<')}1{stop}", finish="tag" if stop else "eos")
            (env, _), twin = await self._begin(), self._pool.new()
            twin.task = self._task
            try:
                if await env.astep(action) is None or (state := env._full_snapshot()) is None:
                    continue
                try:
                    await twin.arestore(self._task, msgspec.json.decode(msgspec.json.encode(state)))
                    theirs: Any = await _finish(twin, action)
                except Exception as error:
                    theirs = repr(error)
                if (ours := await _finish(env, action)) != theirs:
                    yield (
                        "snapshot",
                        (
                            f"an episode restored after {action.text!r} goes on with "
                            f"{theirs!r:.200}, not {ours!r:.200}. "
                            "snapshot() must hold all of its state as JSON data, and arestore() "
                            "must put it all back."
                        ),
                    )
            finally:
                env._end_sessions()
                twin._end_sessions()

    async def _rewards(self) -> AsyncIterator[tuple[str, str]]:
        async def reward(response: str | list[str]) -> float:
            return (
                await TextEpisode(self._pool.new(), self._task, self._pool.limits.turns).score(response)
            ).value

        for name, junk in self._pool.new().junk(self._task).items():
            if (earned := await reward(junk)) > 0:
                yield (
                    f"junk {name}",
                    (
                        f"junk ({name}) earns {earned:g}. Grade only the final answer, by equality "
                        "and not by "
                        "containment; or, if that reward is meant, leave this one out of junk()."
                    ),
                )
        if (
            earned := max(
                [await reward(right) for right in self._pool.new().references(self._task)], default=1
            )
        ) < 1:
            yield (
                "reference",
                (
                    f"the right answer earns only {earned:g}. Mend the grade, or give a right "
                    "response in references()."
                ),
            )


async def _finish(env: Env, action: Action) -> tuple[str | None, float, dict[str, float]]:
    observation = await env.astep(action)
    reward = await grade(env, [action, action])
    return observation.text if observation else None, reward.value, reward.metrics
