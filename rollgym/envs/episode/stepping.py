"""Runs the episode loop in the background, a turn at a time, for Gymnasium's blocking `reset` and `step`."""

import asyncio
import atexit
import os
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from gymnasium import Space
from numpy.random import Generator

from rollgym.concurrency.background import block_on
from rollgym.concurrency.cancelling import cancel_all
from rollgym.concurrency.holding import Holder
from rollgym.core.records import Action, ContextUse, Observation
from rollgym.envs.episode.loop import Graded, Interrupted, play
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import NextTurn, Session
from rollgym.envs.episode.written import written_action

Playing = asyncio.Task[Graded | Interrupted]
_SAMPLE_CHARACTERS = "abcdefghijklmnopqrstuvwxyz <>/\né中🙂"


class Unicode(Space[str]):
    """A Gymnasium space for any text. `spaces.Text` rejects ordinary prose."""

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        picks = self.np_random.integers(len(_SAMPLE_CHARACTERS), size=self.np_random.integers(1, 33))
        return "".join(_SAMPLE_CHARACTERS[pick] for pick in picks)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unicode)

    def __repr__(self) -> str:
        return "Unicode()"


class CallerContext:
    """Hands each observation to the caller of `step`, and waits for the text that it passes next."""

    def __init__(self) -> None:
        self.turns: asyncio.Queue[str] = asyncio.Queue()
        #: Each observation, and at last the loop's own task.
        self.events: asyncio.Queue[Observation | Playing] = asyncio.Queue()
        self._shown: Observation | None = None

    def append(self, observation: Observation, calls: int = 0) -> None:
        self._shown = observation
        self.events.put_nowait(observation)

    def use(self) -> ContextUse:
        return ContextUse()

    async def generate(self, wanted: NextTurn) -> Action:
        return written_action(await self.turns.get(), wanted, self._shown)


class Stepper:
    """Keeps at most one episode going, and the pool that it needs open."""

    def __init__(self) -> None:
        self._holder: Holder[Pool[Any]] | None = None
        self._playing: Playing | None = None
        self._waiting = False
        #: The generator that draws tasks, kept here while a generated task has seeded `np_random` anew.
        self.task_random: Generator | None = None
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def connect(self, opening: AbstractAsyncContextManager[Pool[Any]]) -> Pool[Any]:
        holder = Holder(opening)
        pool = block_on(holder.open())
        self._holder = holder
        return pool

    @property
    def connected(self) -> bool:
        return self._holder is not None

    @property
    def waiting(self) -> bool:
        """Whether an episode is waiting for its next turn."""
        return self._waiting and not self.inherited

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked process, where its tasks do not run."""
        return self._pid != os.getpid()

    def begin(self, session: Session) -> Observation:
        prompt = block_on(self._begin(session))
        assert isinstance(prompt, Observation)
        return prompt

    def step(self, text: str) -> Observation | Graded:
        self._waiting = False
        return block_on(self._step(text))

    def end_episode(self) -> None:
        """Tear down an episode that was left unfinished."""
        playing, self._playing, self._waiting = self._playing, None, False
        if playing is not None and not playing.done():
            block_on(cancel_all([playing]))

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        if not self.inherited:
            self.end_episode()
            if self._holder is not None:
                block_on(self._holder.close())

    def _close_at_exit(self) -> None:
        with suppress(RuntimeError):  # threads can no longer be started
            self.close()

    async def _begin(self, session: Session) -> Observation | Graded:
        self._context = CallerContext()
        self._playing = asyncio.create_task(play(session, self._context))
        self._playing.add_done_callback(self._context.events.put_nowait)
        return await self._next_event()

    async def _step(self, text: str) -> Observation | Graded:
        self._context.turns.put_nowait(text)
        return await self._next_event()

    async def _next_event(self) -> Observation | Graded:
        event = await self._context.events.get()
        if isinstance(event, Observation):
            self._waiting = True
            return event
        outcome = event.result()
        assert isinstance(outcome, Graded)
        return outcome
