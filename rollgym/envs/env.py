"""The base class of environments: three coroutines, with Gymnasium's `reset` and `step` on top."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, get_args, get_origin

import gymnasium

from rollgym.core.options import parse_options
from rollgym.core.records import Action, Call, ContextUse, Observation, Reward
from rollgym.core.settings import Limits
from rollgym.core.task import GeneratedTask, Task, field_names
from rollgym.data.files import Source, TaskFiles
from rollgym.envs import hooks
from rollgym.envs.episode.pool import open_pool
from rollgym.envs.episode.session import Binding, Session
from rollgym.envs.episode.stepping import Stepper, Unicode
from rollgym.envs.generated import TaskMaker, generates
from rollgym.envs.hooks import OptionsT, ResourcesT
from rollgym.errors import InputError
from rollgym.sandboxes.container import Container, ContainerEngine, ContainerSpec
from rollgym.tools.call_formats import NATIVE
from rollgym.tools.tool import Result


class Env(
    hooks.SetupHooks[OptionsT, ResourcesT],
    hooks.RowHooks[OptionsT],
    hooks.ResumeHooks,
    hooks.ScoreHooks[OptionsT],
    hooks.DecodingHooks[OptionsT],
    hooks.ProbeHooks,
    gymnasium.Env[str, str],
    ABC,
    Generic[OptionsT, ResourcesT],
):
    """An environment. Write `areset`, `astep` and `agrade`; everything else has a default.

    An instance plays one episode at a time. Subclass `Env[MyOptions, MyResources]` to declare the options
    and to give `self.options` and `self.resources` their types.
    """

    #: The episode's task, set before `areset` and `arestore`.
    task: Task
    #: Set by the pool. The prefix keeps it clear of a subclass's own attributes.
    rollgym_binding: Binding
    _stepper: Stepper | None = None
    _task_source: Source
    _max_turns: int | None
    _given_options: dict[str, Any]

    @abstractmethod
    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        """Begin an episode, and return its prompt. A group's episodes get the same `seed`."""

    @abstractmethod
    async def astep(self, action: Action) -> Observation | None:
        """Answer a turn. None ends the episode, and so does an observation with an `end`."""

    @abstractmethod
    async def agrade(self, actions: Sequence[Action]) -> Reward | float:
        """Score a completed or truncated episode, once. `actions` is all that the policy wrote."""

    async def aend(self) -> None:
        """Free what the episode took. It runs once for every episode that began, however that ends.

        It has 60 seconds, and `self.task` is still set. It runs even if `areset` raised.
        """

    def depends_on(self) -> Mapping[str, Any]:
        """What decides episodes beside the options and the class's code, so that a resume can compare it.

        Give names and JSON values. A `Path` stands for the content of its file or folder. A name that ends in
        `_code` may change under `--code-changed`. By default, these are the files that the options name.
        """
        named = {name: _files_in(getattr(self.options, name)) for name in field_names(self.options)}
        return {
            f"{name}_code" if all(file.suffix == ".py" for file in files) else name: files
            for name, files in named.items()
            if files
        }

    # What an episode can use.

    @property
    def options(self) -> OptionsT:
        """An instance of `Options`, with the user's values."""
        bound = hasattr(self, "rollgym_binding")
        options: OptionsT = self.rollgym_binding.options if bound else self._own_options
        return options

    @property
    def resources(self) -> ResourcesT:
        """What `connect` yielded."""
        resources: ResourcesT = self._bound.resources
        return resources

    @property
    def limits(self) -> Limits:
        """The limits in force for this episode."""
        return self._bound.limits

    @property
    def native_calls(self) -> bool:
        """Whether the engine describes `tools` to the model and fills `Action.calls`."""
        return self._bound.tools.format is NATIVE

    def context_use(self) -> ContextUse:
        """How full the context is after the turn that `astep` is answering: `tokens`, `limit` and `share`.

        Written turns, as in `step` and `rollgym score`, have no tokens, so there all are unset.
        """
        return self._bound.context_use

    async def run_calls(self, calls: Sequence[Call]) -> list[Result]:
        """Run calls to `tools` concurrently. Each result has `text` and `ok`."""
        return await self._bound.tools.run(calls, self.limits.tool_seconds, self)

    async def start_container(
        self, spec: ContainerSpec, *, user: str | None = None, engine: ContainerEngine | str | None = None
    ) -> Container:
        """Start a container that is removed when the episode ends, once the machine has room for it.

        The tools `shell` and `edit` work in the episode's first container, as `user` or else as the image's
        own. `engine` is podman, docker, a Harbor provider, `file.py:Class` or an open `ContainerEngine`.
        By default, the first two are tried.
        """
        return await self._bound.tools.containers.start(spec, user, engine)

    @property
    def _bound(self) -> Binding:
        if not hasattr(self, "rollgym_binding"):
            raise RuntimeError("this environment is not open: call reset(), or get it from pool.new()")
        return self.rollgym_binding

    def __init_subclass__(cls, **keywords: Any) -> None:
        """`Env[MyOptions]` declares the options, unless the class sets `Options` itself."""
        super().__init_subclass__(**keywords)
        for base in vars(cls).get("__orig_bases__", ()):
            parameters = getattr(get_origin(base), "__parameters__", ())
            names = (parameter.__name__ for parameter in parameters)
            options = dict(zip(names, get_args(base), strict=False)).get("OptionsT")
            if isinstance(options, type) and options not in (Any, type(None)) and "Options" not in vars(cls):
                cls.Options = options

    # Gymnasium's interface.

    def __init__(self, *, tasks: Source = (), max_turns: int | None = None, **options: Any) -> None:
        """The arguments serve `reset` and `step`. An engine passes none, and binds its own options."""
        self.observation_space, self.action_space = Unicode(), Unicode()
        self._task_source = tasks
        self._max_turns = max_turns
        self._given_options = options
        if options:
            self._own_options  # noqa: B018  (fail now, not at the first reset)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start on `options={"task": task}`, else on a seeded draw from `tasks=`, else on the seed's task."""
        stepper = self._idle_stepper()
        if stepper.task_random is not None:
            self.np_random, stepper.task_random = stepper.task_random, None
        super().reset(seed=seed)
        task = (options or {}).get("task") or self._draw_task(seed)
        if isinstance(task, GeneratedTask):
            # The episode draws what it would under an engine. The next task must not follow from that.
            stepper.task_random = self.np_random
            episode_seed = task.seed
            super().reset(seed=episode_seed)
        else:
            episode_seed = int(self.np_random.integers(2**31))
        if not hasattr(self, "rollgym_binding"):
            stepper.connect(open_pool(type(self), self.options, Limits(), False)).bind(self)
        limits = Limits(turns=self._max_turns or self.limits.turns)
        prompt = stepper.begin(Session(self, task, seed=episode_seed, limits=limits, reused=True))
        return prompt.text, {"observation": prompt, "task_id": task.id, "source": task.source}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one turn, cut at its first stop tag. The reward is the turn's; the last adds the grade."""
        if self._stepper is None or not self._stepper.waiting:
            raise gymnasium.error.ResetNeeded("call reset() before step(), and after an episode ends")
        answer = self._stepper.step(action)
        if isinstance(answer, Observation):
            return answer.text, answer.reward, False, False, {"observation": answer}
        truncated = answer.ending.status == "truncated"
        reward = answer.turn_rewards[-1] + answer.grade.value
        return "", reward, not truncated, truncated, {"metrics": answer.grade.metrics}

    def close(self) -> None:
        """End an unfinished episode, and close what `reset` opened. An override must call `super().close()`.

        An engine calls this after `aend`. Under `reset` and `step`, one instance plays many episodes and
        only you call this, so an episode's teardown belongs in `aend`.
        """
        stepper, self._stepper = self._stepper, None
        if stepper is None:
            return
        try:
            stepper.close()
        finally:
            if stepper.connected:
                del self.rollgym_binding

    def _idle_stepper(self) -> Stepper:
        if self._stepper is not None and self._stepper.inherited:
            Env.close(self)
        self._stepper = self._stepper or Stepper()
        self._stepper.end_episode()
        return self._stepper

    @cached_property
    def _own_options(self) -> Any:
        return parse_options(self.Options, self._given_options, type(self).__name__)

    @cached_property
    def _tasks(self) -> list[Task]:
        return list(TaskFiles(self._task_source, self._task_maker.from_row, self._task_maker.split_row))

    @cached_property
    def _task_maker(self) -> TaskMaker:
        return TaskMaker(type(self), self.options)

    def _draw_task(self, seed: int | None) -> Task:
        if not self._tasks and generates(type(self)):
            return self._task_maker.from_seed(int(self.np_random.integers(2**31)) if seed is None else seed)
        if not self._tasks:
            raise InputError(
                'no task to play: pass tasks= when making the environment, or options={"task": t}'
            )
        return self._tasks[self.np_random.integers(len(self._tasks))]


def _files_in(option: object) -> list[Path]:
    """The files that an option's value names. A folder is left out, since it is as often a place to write."""
    if isinstance(option, Mapping):
        option = list(option.values())
    if isinstance(option, list | tuple):
        return [file for item in option for file in _files_in(item)]
    # Not pathlib, which raises for a text that could be no path.
    if isinstance(option, str | Path) and os.path.isfile(path := os.path.expanduser(option)):  # noqa: PTH111, PTH113
        return [Path(path)]
    return []
