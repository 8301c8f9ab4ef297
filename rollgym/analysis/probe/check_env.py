"""Checks a user's environment for the faults that would otherwise stay silent."""

import logging
import math
import re
import traceback
import warnings
from collections.abc import AsyncIterator, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.utils import env_checker

from rollgym.concurrency.background import block_on
from rollgym.core.records import Action, Observation
from rollgym.core.routing import BySource
from rollgym.core.settings import Limits
from rollgym.core.task import GeneratedTask, Task
from rollgym.data.files import Source
from rollgym.envs.agent.env import AgentEnv, refuse_agent
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session, SessionState
from rollgym.envs.episode.written import grade_response
from rollgym.envs.spec import EnvSpec, MixSpec, Route, make_env
from rollgym.errors import InputError, first_line

log = logging.getLogger(__name__)
_TAG = re.compile(r"</([\w.-]+)>")
_NO_TAG = "no_such_tag"
_MISTAKES = (
    "A model's mistake must be an observation or a low reward: "
    "raise ToolError in a tool, and keep Unavailable for outages."
)
_SNAPSHOTS = "snapshot() must hold all of its state as JSON data, and arestore() must put it all back."
_JUNK = (
    "Grade only the final answer, by equality and not by containment; "
    "or, if that reward is meant, leave this one out of junk(), or pass `allow`."
)
_REFERENCE = "Mend the grade, or give a right response in references()."
_RESPELLING = "Mend the grade; or, if it is meant to be so strict, leave this one out of respellings()."
#: How an episode goes on: its next observation, its reward and its metrics.
Sequel = tuple[str | None, float, dict[str, float]]


class EnvProblem(NamedTuple):
    #: Faults of one kind are reported once, whatever the task.
    kind: str
    text: str


class CheckFailed(AssertionError):
    pass


def check_env(
    env: str | type[Env] | EnvSpec,
    tasks: str | PathLike[str] | Iterable[Task | dict[str, Any]] | None = None,
    *,
    limit: int = 5,
    allow: float = 0.0,
) -> None:
    """Test an environment on its first `limit` tasks, with real tools and no model.

    `tasks` is a file, `Task`s or rows. This raises AssertionError, with each fault and its cure, if:

    - an empty turn, a lone tag, broken JSON or an episode with no turn raises an exception;
    - a tag gets an answer, but generation does not stop at it;
    - an episode that is restored from a snapshot goes on differently;
    - junk or a near miss earns more than `allow`, or a right answer earns less than 1;
    - the same seed gives another prompt, or the class breaks Gymnasium's API.

    `allow` is what junk may earn, for a reward that pays any tidy answer a little.
    An environment that generates its tasks needs no `tasks`. A mix has `limit` tasks of each route checked.
    """
    if not (math.isfinite(allow) and allow < 1):
        raise InputError(f"`allow` must be a number below the full reward of 1, not {allow}")
    spec = env if isinstance(env, EnvSpec) else make_env(env)
    if isinstance(spec, MixSpec):
        _check_mix(spec, tasks, limit, allow)
        return
    refuse_agent(spec.env_class)
    some = list(spec.read_tasks(tasks, limit=limit))
    if not some:
        raise InputError("check_env needs at least one task")
    if faults := _faults(Route(spec), some, allow):
        raise CheckFailed("\n- ".join([f"{spec.name} has faults:", *faults]))


def _check_mix(spec: EnvSpec, tasks: Source | None, limit: int, allow: float) -> None:
    routes = spec.routes
    chosen: BySource[list[Task]] = routes.map(lambda route: [])
    for task in spec.read_tasks(tasks, limit=limit * len(routes.patterns) if tasks is None else None):
        if len(some := chosen.pick(task.source)) < limit:
            some.append(task)
        if all(len(some) == limit for some in chosen.values):
            break
    if not any(chosen.values):
        raise InputError("check_env needs at least one task")
    faults = []
    for route, some in zip(routes.values, chosen.values, strict=True):
        if issubclass(route.spec.env_class, AgentEnv):
            log.warning("route %r has an agent, which needs a policy, so it was not checked", route.name)
        elif some:
            faults += [f"route {route.name!r}: {fault}" for fault in _faults(route, some, allow)]
        else:
            log.warning("route %r has no task, so it was not checked", route.name)
    if faults:
        raise CheckFailed("\n- ".join(["mix has faults:", *faults]))


def _faults(route: Route, tasks: list[Task], allow: float) -> list[str]:
    async def our_checks() -> list[str]:
        async with route.spec.open(limits=route.limits) as pool:
            found = [fault for task in tasks async for fault in _Checks(pool, task, allow).faults()]
        first_of_kind: dict[str, str] = {}
        for kind, text in found:
            first_of_kind.setdefault(kind, text)
        return list(first_of_kind.values())

    # Gymnasium's checker would only stumble over the same faults, and explain them less.
    return block_on(our_checks()) or _gymnasium(route.spec, tasks)


def _gymnasium(spec: EnvSpec, tasks: list[Task]) -> list[str]:
    # The checker wants another game for another seed, which a few generated tasks cannot give.
    tasks = [task for task in tasks if not isinstance(task, GeneratedTask)]
    try:
        with spec.env_class(tasks=tasks, **spec.given) as env, warnings.catch_warnings(action="ignore"):
            env_checker.check_env(env, skip_render_check=True)
    except Exception as error:
        return [_gymnasium_fault(error)]
    return []


def _gymnasium_fault(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    if Path(where.filename).is_relative_to(Path(env_checker.__file__).parents[1]):
        about_seeds = re.search("seed|determinis|random", str(error), re.IGNORECASE)
        cure = " Take all randomness from the `seed` that areset gets, and start afresh there."
        return f"Gymnasium's checker says: {first_line(error)}.{cure if about_seeds else ''}"
    if isinstance(error, TypeError) and "__init__()" in str(error):
        return f"Gymnasium's checker says: {first_line(error)}. Let __init__ pass its keywords on to Env's."
    return (
        f"Under Gymnasium's reset() and step(), {where.name} ({Path(where.filename).name}, line "
        f"{where.lineno}) raises {error!r:.200}. There, one instance plays many episodes."
    )


class _Checks:
    def __init__(self, pool: Pool[Env], task: Task, allowed: float) -> None:
        self._pool, self._task, self._allowed = pool, task, allowed

    async def faults(self) -> AsyncIterator[EnvProblem]:
        first = await self._prompt()
        if first != await self._prompt():
            yield EnvProblem(
                "seed",
                "The same task and seed gave two prompts. Take all randomness from the `seed` of areset.",
            )
        named = dict.fromkeys([*_TAG.findall(first.text), *_TAG.findall(" ".join(first.turn.stop))])
        tags = [*named, *(tool.name for tool in self._pool.toolbox.tools if tool.name not in named)]
        if crash := await self._malformed(tags):
            yield self._on_task(crash)
            return
        for check in (self._stops(first, tags), self._snapshots(first), self._rewards()):
            async for fault in check:
                yield self._on_task(fault)

    def _on_task(self, fault: EnvProblem) -> EnvProblem:
        return EnvProblem(fault.kind, f"On task {self._task.label}, {fault.text}")

    def _session(self, saved: SessionState | None = None) -> Session:
        return Session(self._pool.new(), self._task, seed=0, limits=Limits(), saved=saved)

    async def _prompt(self) -> Observation:
        session = self._session()
        prompt = await session.run(session.begin)
        assert prompt is not None
        return prompt

    async def _answer_to(self, text: str) -> str | None:
        session = self._session()

        async def first_step() -> Observation | None:
            await session.begin()
            return await session.step(Action(text, finish="tag"))

        observation = await session.run(first_step)
        return observation.text if observation else None

    async def _malformed(self, tags: Sequence[str]) -> EnvProblem | None:
        bodies = ("", "test", "{", '{"no": []}', "-1", "\0\u202e" + "x" * 5000)
        lone_tags = (f"{end}{tag}>" for tag in tags for end in ("<", "</"))
        calls = (f"<{tag}>{body}</{tag}>" for tag in tags for body in bodies)
        episodes = {
            f"the turn {turn[:60]!r}": [turn, turn] for turn in ("", "\n", "<think>", *lone_tags, *calls)
        }
        episodes["an episode with no turn, as when the prompt fills the context,"] = []
        for what, turns in episodes.items():
            try:
                await grade_response(self._pool.new(), self._task, turns, 2)
            except InputError as error:  # which names its own cure
                return EnvProblem("malformed", f"{what} fails: {error}")
            except Exception as error:
                return EnvProblem("malformed", f"{what} raises {error!r:.200}. {_MISTAKES}")
        return None

    async def _stops(self, first: Observation, tags: Sequence[str]) -> AsyncIterator[EnvProblem]:
        ignored = await self._answer_to(f"<{_NO_TAG}>test</{_NO_TAG}>")
        for tag in (tag for tag in tags if f"</{tag}>" not in first.turn.stop):
            answer = await self._answer_to(f"<{tag}>test</{tag}>")
            if answer is not None and answer != (ignored and ignored.replace(_NO_TAG, tag)):
                yield EnvProblem(
                    f"stop {tag}",
                    f"<{tag}> gets an answer, but generation does not stop at it, so the model would make "
                    f'the answer up. Return Observation(..., Turn(stop="</{tag}>")) before each turn.',
                )
        for stop in first.turn.stop:
            if (opening := re.fullmatch(r"<([\w.-]+)>", stop)) and opening[1] in tags:
                text = f"generation stops at {stop}, before its content. Stop at </{opening[1]}>."
                yield EnvProblem(f"opening {stop}", text)

    async def _snapshots(self, first: Observation) -> AsyncIterator[EnvProblem]:
        for stop in (*first.turn.stop, ""):
            action = Action(f"{stop.replace('</', '<')}1{stop}", finish="tag" if stop else "eos")
            saved, original = await self._play_twice(action)
            if saved is None:
                continue
            try:
                restored: object = await self._play_restored(saved, action)
            except Exception as error:
                restored = repr(error)
            if restored != original:
                yield EnvProblem(
                    "snapshot",
                    f"an episode restored after {action.text!r} goes on with {restored!r:.200}, "
                    f"not {original!r:.200}. {_SNAPSHOTS}",
                )

    async def _play_twice(self, action: Action) -> tuple[SessionState | None, Sequel | None]:
        """The state after one step with this action, and what a second step then leads to."""
        session = self._session()

        async def episode() -> tuple[SessionState | None, Sequel | None]:
            await session.begin()
            if await session.step(action) is None or (saved := session.save()) is None:
                return None, None
            return saved, await _finish(session, action)

        return await session.run(episode)

    async def _play_restored(self, saved: SessionState, action: Action) -> Sequel:
        session = self._session(saved)

        async def episode() -> Sequel:
            await session.begin()
            return await _finish(session, action)

        return await session.run(episode)

    async def _rewards(self) -> AsyncIterator[EnvProblem]:
        with self._pool.borrow(self._task) as env:
            junk, references = env.junk(self._task), env.references(self._task)
            respellings = env.respellings(self._task)
        for name, response in junk.items():
            if (earned := await self._reward(response)) > self._allowed:
                yield EnvProblem(f"junk {name}", f"junk ({name}) earns {earned:g}. {_JUNK}")
        best = max([await self._reward(right) for right in references], default=1)
        if best < 1:
            yield EnvProblem("reference", f"the right answer earns only {best:g}. {_REFERENCE}")
            return
        for name, response in respellings.items():
            if (earned := await self._reward(response)) < 1:
                text = f"the right answer with {name} earns only {earned:g}. {_RESPELLING}"
                yield EnvProblem(f"respelling {name}", text)

    async def _reward(self, response: str | list[str]) -> float:
        return (await grade_response(self._pool.new(), self._task, response, self._pool.limits.turns)).value


async def _finish(session: Session, action: Action) -> Sequel:
    observation = await session.step(action)
    reward = await session.grade()
    paid = sum(session.turn_rewards)
    return observation.text if observation else None, paid + reward.value, reward.metrics
