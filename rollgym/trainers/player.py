"""Plays a trainer's episodes: keeps the engine open, retries failures, and records a sample of groups."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from rollgym.concurrency.holding import Holder
from rollgym.core.reading_settings import read_settings, unescaped
from rollgym.core.seeds import in_share
from rollgym.core.settings import Limits, Settings
from rollgym.core.task import Task
from rollgym.devices import explicit_devices
from rollgym.envs.spec import EnvSpec, as_spec
from rollgym.errors import InputError, RollgymError, Unavailable, fault_of
from rollgym.formats.template_args import refuse_misspelt
from rollgym.policies.policy import Policy
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.engine import Engine
from rollgym.rollout.faults.handling import OutageWatch
from rollgym.rollout.plan import ShouldAbort
from rollgym.rollout.routes import OpenRoute
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.describing import choices_of
from rollgym.runs.recording import Recording

log = logging.getLogger(__name__)
T = TypeVar("T")

#: A trainer never replays what it lost, so an outage need not fail every try. Some episodes need no service.
_OUTAGE_SHARE = 1 / 4

# Trainers call a function for each episode and never say when they are done, so what they open stays open.
_opened: dict[tuple[asyncio.AbstractEventLoop, Hashable], asyncio.Future[Any]] = {}


async def once(key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
    """What `make` gives, made once for each key and event loop. A failure is not kept."""
    slot = asyncio.get_running_loop(), key
    if slot not in _opened:
        _opened[slot] = asyncio.ensure_future(make())
    try:
        made: T = await asyncio.shield(_opened[slot])
    except Exception:
        _opened.pop(slot, None)
        raise
    return made


def read_trainer_settings(given: Any, trainer: str) -> tuple[EnvSpec, Settings]:
    """The environment and the settings in a trainer's mapping."""
    if not isinstance(given, Mapping):
        raise InputError(f"rollgym's settings must be a mapping with at least `env`, not {given!r:.60}")
    others = {name: value for name, value in given.items() if name not in ("env", "options")}
    settings = read_settings(others, [trainer])
    settings = replace(settings, step_separator=unescaped(settings.step_separator))
    return as_spec(given.get("env"), given.get("options")), settings


class Player:
    """An engine as a trainer uses it. `tokenizer` and `template_args` are the trainer's own."""

    def __init__(
        self, spec: EnvSpec, settings: Settings, policy: Policy, tokenizer: Any, template_args: Any = None
    ) -> None:
        self.settings = settings
        template_args = {**(template_args or {}), **settings.template_args}
        self.engine = Engine.of(
            policy, spec, replace(settings, tokenizer=tokenizer, template_args=template_args)
        )
        self.engine.inherited_template_args = template_args.keys() - settings.template_args.keys()
        self.task_maker = spec.task_maker()
        #: One for each route of a mix, and under None one for all episodes.
        self._watches: dict[str | None, OutageWatch] = defaultdict(
            partial(OutageWatch, settings.max_failures, _OUTAGE_SHARE)
        )
        self._group_watch = OutageWatch(settings.max_failures, _OUTAGE_SHARE)
        self._recording = (
            Recording(Path(settings.record).expanduser().absolute()) if settings.record else None
        )
        self._holder = Holder(self.engine)
        self._warned: set[str] = set()

    async def open(self) -> "Player":
        with explicit_devices():
            await self._holder.open()
        try:
            refuse_misspelt(self.engine.tokenizer, self.engine.settings.template_args)
            #: The masked token that stands in for an empty response.
            self.filler = self.engine.tokenizer.eos_id or 0
            if choices_of(self.engine) and not self.settings.constrained_logprobs:
                raise InputError(
                    "this environment constrains decoding, so its episodes are not drawn with the "
                    "probabilities that the trainer computes. Turn off any correction that compares the "
                    "sampler's log-probs with the trainer's, and set `constrained_logprobs: true`."
                )
            if isinstance(self.engine.policy, Policy) and not self.settings.constrained_logprobs:
                # An agent's schema is then asked for in words, so that the log-probs stay the model's own.
                self.engine.policy.has_grammar = False
            if self._recording:
                await asyncio.to_thread(self._recording.open, self.engine)
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        if self._recording:
            self._recording.close()
        await self._holder.close()

    async def begin_launch(self) -> None:
        """Begin a new launch in the training record.

        For a trainer that can be started again within one process, and may then replay steps.
        """
        if self._recording:
            await asyncio.to_thread(self._recording.take_over, self.engine)

    def route(self, task: Task) -> OpenRoute:
        """Where a task is played: its `pool`, with the limits in force, and its `settings`."""
        return self.engine.runner.route(task)

    async def play(
        self,
        task: Task,
        *,
        sample: int = 0,
        resume: Trajectory | None = None,
        should_abort: ShouldAbort | None = None,
        limits: Limits | None = None,
        before_stop: Callable[[Trajectory], Awaitable[None]] | None = None,
        **own: Any,
    ) -> Trajectory:
        """As `Engine.run`, but through a server's aborts, and with more tries after a failure.

        The limits on tokens and context can only lower those of the task's route.
        Raises `Unavailable` if the episode fails all its tries, and so have many recent ones.
        `before_stop` then gets the episode first.
        """
        route = self.route(task)
        limits = _capped(route.pool.limits, limits or Limits())
        own |= {"limits": limits, "waits_out_aborts": True}
        watches = {name: self._watches[name] for name in (route.settings.name, None)}
        for _ in range(1 + self.settings.retries):
            try:
                episode = await self.engine.runner.run(task, sample, resume, should_abort, **own)
            except PromptTooLong as error:
                self.warn_once("tasks whose prompts are over the limit are left out, and counted as failed")
                return Trajectory(
                    task_id=task.id,
                    source=task.source,
                    sample=sample,
                    status="failed",
                    fault=fault_of(error),
                    reason=str(error),
                    environment=route.settings.name,
                )
            for watch in watches.values():
                watch.record(episode, retried=True)
            if episode.fault != "service":  # a bug or a refusal would come again
                break
        if episode.status == "failed":
            if verdict := _verdict(watches):
                if before_stop:
                    await before_stop(episode)
                raise Unavailable(f"{verdict}: {episode.reason}")
            # Only a share of episodes is recorded, so the log keeps the traceback.
            details = "".join(f"\n{note}" for note in episode.notes.values())
            log.warning("task %s failed and is left out: %s%s", task.label, episode.reason, details)
        if not route.groups and any(s.origin == "policy" and s.ranked for s in episode.segments):
            raise InputError("a beam's best output is no sample to train on; unset `beam`, and set `group`")
        match episode.reason, episode.segments:
            case "tokens", [only] if only.origin == "policy" and only.finish != "length":
                self.warn_once(
                    f"a response budget of {limits.tokens} tokens cannot "
                    "hold one tool result, which counts toward it; raise it, or cap observation_tokens"
                )
        return episode

    @property
    def shapes_groups(self) -> bool:
        """Whether any route has a group shape."""
        return any(route.group_shape for route in self.engine.routes.values)

    async def shape_group(self, task: Task, group: Sequence[Trajectory]) -> list[Trajectory]:
        """A whole group's episodes, in their order, after the group shapes of the task's route.

        An outage of a shape is tried again, and raises `Unavailable` if it lasts.
        """
        shaping = self.route(task).group_shaping
        graded = [at for at, episode in enumerate(group) if episode.reward is not None]
        if not (shaping and graded):
            return list(group)
        for _ in range(1 + self.settings.retries):
            shaped = await shaping.shape(group)
            outcome = shaped[graded[0]]
            self._group_watch.record(outcome, retried=True)
            if outcome.fault != "service":
                break
        if outcome.status == "failed":
            if verdict := self._group_watch.verdict():
                raise Unavailable(f"{verdict}: {outcome.reason}")
            details = "".join(f"\n{note}" for note in outcome.notes.values())
            log.warning("task %s failed and is left out: %s%s", task.label, outcome.reason, details)
        return shaped

    async def record(self, episode: Trajectory, *, step: int | None, group: str, split: str) -> None:
        """Add an episode to the training record, if its group is kept.

        Call it for every episode. The group alone decides if it is kept, so all workers agree.
        """
        recording = self._recording
        if recording is None or episode.status == "aborted":
            return
        try:
            # A trainer may not know the step of an episode that never reached its model.
            if step is not None and episode.status != "failed" and recording.replays((split, step)):
                await asyncio.to_thread(recording.supersede, (split, step))
            if in_share(group, self.settings.record_share):
                record = replace(episode, step=step, group=group, split=split)
                await asyncio.to_thread(recording.append, record)
        except (OSError, RollgymError) as error:
            self.warn_once(f"training goes on, but episodes are not being recorded: {error}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _verdict(watches: dict[str | None, OutageWatch]) -> str | None:
    for name, watch in watches.items():
        if verdict := watch.verdict():
            return verdict if name is None else f"route {name!r}: {verdict}"
    return None


def _capped(own: Limits, caps: Limits) -> Limits:
    return replace(caps, tokens=_lowest(caps.tokens, own.tokens), context=_lowest(caps.context, own.context))


def _lowest(*caps: int | None) -> int | None:
    return min(filter(None, caps), default=None)
