"""Gathers concurrent calls into batches for a model or an index, which runs them on one thread."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
T = TypeVar("T")


class Batcher(Generic[Job, Result]):
    """Runs one batch at a time. It never waits to fill one: a batch is chosen from what is waiting.

    `choose` gets the unfinished jobs, oldest first, and returns those to run next.
    `run` is called on the thread, and returns an outcome for each job: its result, an exception for
    its caller, or None if it needs another batch. If `run` raises, every job of that batch fails.
    """

    def __init__(
        self,
        name: str,
        choose: Callable[[Iterator[Job]], list[Job]],
        run: Callable[[list[Job]], Sequence[Result | Exception | None]],
    ) -> None:
        self._name = name
        self._choose = choose
        self._run = run
        self._futures: dict[Job, asyncio.Future[Result]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._thread: ThreadPoolExecutor | None = None

    def submit(self, job: Job) -> asyncio.Future[Result]:
        """The future of a job's result. Equal jobs share one, and cancelling it withdraws the job."""
        future = self._futures.get(job)
        if future is None or future.done():
            future = self._futures[job] = asyncio.get_running_loop().create_future()
            future.add_done_callback(partial(self._forget, job))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return future

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, job: Job) -> bool:
        return job in self._futures

    def __iter__(self) -> Iterator[Job]:
        """The unfinished jobs, oldest first."""
        return iter(self._futures)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function on the batches' thread, between two batches."""
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"rollgym-{self._name}")
        return self._thread.submit(function)

    async def aclose(self) -> None:
        """Cancel the unfinished jobs, and wait for the thread to end. A later job starts a new one."""
        if self._driver:
            self._driver.cancel()
            self._driver = None
        for future in self._futures.values():
            future.cancel()
        self._futures.clear()
        if thread := self._thread:
            self._thread = None
            await asyncio.to_thread(thread.shutdown)

    async def _drive(self) -> None:
        while batch := self._choose(self._wanted()):
            try:
                outcomes = await asyncio.wrap_future(self.call(partial(self._run, batch)))
                settled = list(zip(batch, outcomes, strict=True))
            except Exception as error:
                settled = [(job, error) for job in batch]
            for job, outcome in settled:
                if outcome is not None:
                    self._settle(job, outcome)

    def _wanted(self) -> Iterator[Job]:
        return (job for job, future in self._futures.items() if not future.done())

    def _settle(self, job: Job, outcome: Result | Exception) -> None:
        future = self._futures.pop(job, None)
        if future is None or future.done():
            return  # withdrawn while its batch ran
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    def _forget(self, job: Job, future: asyncio.Future[Result]) -> None:
        if self._futures.get(job) is future:
            del self._futures[job]
