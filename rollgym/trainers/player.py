"""Plays a trainer's episodes: keeps the engine open, retries failures, and records a sample of groups."""

import asyncio
import logging
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from rollgym.errors import InputError, RollgymError, Unavailable
from rollgym.policies.policy import Policy
from rollgym.rollout.assignment import Assignment
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.engine import Engine
from rollgym.rollout.record import flatten
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.recording import append_record, begin_recording
from rollgym.trainers.config import Config

log = logging.getLogger(__name__)
T = TypeVar("T")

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


class Player:
    def __init__(self, config: Config, policy: Policy, tokenizer: Any, template_args: Any = None) -> None:
        self.config = config
        self.engine = Engine(
            policy,
            config.spec,
            tokenizer=tokenizer,
            limits=config.checked_limits,
            calls=config.calls,
            template_args={**(template_args or {}), **config.template_args},
            scorer=config.make_scorer(),
            scorer_weight=config.scorer_weight,
            step_separator=config.step_separator,
        )
        self.env_class = self.engine.spec.env_class
        # Not a count in a row: episodes that need no tool go on succeeding while it is out.
        self._recent_failures: deque[bool] = deque(maxlen=4 * config.max_failures)
        self._warned: set[str] = set()

    async def open(self) -> "Player":
        await self.engine.__aenter__()
        #: The masked token that stands in for an empty response.
        self.filler = self.engine.tokenizer.eos_id or 0
        try:
            if self.engine._open_stage.tries and not self.config.constrained_logprobs:
                raise InputError(
                    "this environment constrains decoding, so its log-probs are renormalised and will not "
                    "match the trainer's own. Turn off any correction that compares the two, and set "
                    "`constrained_logprobs: true`."
                )
            if self.config.record:
                await asyncio.to_thread(begin_recording, Path(self.config.record), self.engine)
        except BaseException:
            await self.engine.__aexit__()
            raise
        return self

    async def play(self, assignment: Assignment, resume: Trajectory | None = None) -> Trajectory:
        """Raises `Unavailable` if the episode fails all its tries, and so have many recent ones."""
        task, recent = assignment.task, self._recent_failures
        for _ in range(1 + self.config.retries):
            try:
                episode = await self.engine._see_through(assignment, resume)
            except PromptTooLong as error:
                self.warn_once("tasks whose prompts are over the limit are left out, and counted as failed")
                return Trajectory(
                    task_id=task.id,
                    source=task.source,
                    sample=assignment.sample,
                    status="failed",
                    reason=str(error),
                )
            recent.append(episode.status == "failed")
            if not recent[-1]:
                break
        else:
            if sum(recent) >= self.config.max_failures:
                raise Unavailable(f"{sum(recent)} of the last {len(recent)} tries failed: {episode.reason}")
            log.warning("task %s failed and is left out: %s", task.label, episode.reason)
        if any(segment.origin == "policy" and segment.ranked for segment in episode.segments):
            raise InputError("a beam's best output is no sample, so it cannot be trained on; unset `beam`")
        match episode.reason, episode.segments:
            case "tokens", [only] if only.origin == "policy" and only.finish != "length":
                self.warn_once(
                    f"a response budget of {assignment.tokens or self.engine.limits.tokens} tokens cannot "
                    "hold one tool result, which counts toward it; raise it, or cap observation_tokens"
                )
        return episode

    async def record(self, episode: Trajectory, *, step: int | None, group: str, split: str) -> None:
        """The choice depends on the group alone, so every worker makes the same one."""
        chosen = zlib.crc32(group.encode()) < self.config.record_share * 2**32
        if not (self.config.record and chosen) or episode.status == "aborted":
            return
        record = flatten(episode)
        record.step, record.group, record.split = step, group, split
        try:
            await asyncio.to_thread(append_record, Path(self.config.record), record)
        except (OSError, RollgymError) as error:
            self.warn_once(f"training goes on, but episodes are not being recorded: {error}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
