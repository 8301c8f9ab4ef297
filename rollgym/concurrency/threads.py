"""Threads for users' blocking code, which may never return."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Call it on a thread of its own, which does not hold up the program's exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=_settle, args=(outcome, function), daemon=True).start()
    return outcome


def _settle(outcome: Future[T], function: Callable[[], T]) -> None:
    try:
        outcome.set_result(function())
    except (StopIteration, SystemExit) as error:
        # An asyncio future refuses to carry the first, and the second would end the event loop.
        failure = RuntimeError(f"a function in a thread raised {error!r}")
        failure.__cause__ = error
        outcome.set_exception(failure)
    except BaseException as error:
        outcome.set_exception(error)


class SerialThread:
    """Makes calls in order on one thread, for an object that is not safe to share between threads."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """The call is made even if its caller stops waiting."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put((outcome, function))
        return outcome

    def stop(self) -> None:
        """End the thread once the calls so far have been made."""
        self._calls.put(None)

    def _work(self) -> None:
        for outcome, function in iter(self._calls.get, None):
            _settle(outcome, function)


class _Job(Future[Any]):
    """Says when its caller has stopped waiting, although a running call cannot be cancelled."""

    on_abandon: Callable[[], None]

    def cancel(self) -> bool:
        cancelled = super().cancel()
        self.on_abandon()
        return cancelled


class DaemonExecutor(ThreadPoolExecutor):
    """An executor for `asyncio.to_thread`, in which a hung call holds up neither the others nor the exit.

    asyncio takes only a `ThreadPoolExecutor`, but nothing of that class is used.
    """

    def __init__(self, workers: int) -> None:
        self._workers, self._lock = workers, threading.Lock()
        self._running: set[_Job] = set()
        self._waiting: deque[tuple[_Job, Callable[[], Any]]] = deque()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        job = _Job()
        job.on_abandon = partial(self._advance, job)
        self._waiting.append((job, partial(function, *arguments, **keywords)))
        self._advance(None)
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Nobody is waiting for the calls that are left."""

    def _advance(self, over: _Job | None) -> None:
        with self._lock:
            self._running.discard(over)
            while self._waiting and len(self._running) < self._workers:
                job, function = self._waiting.popleft()
                if job.set_running_or_notify_cancel():
                    self._running.add(job)
                    threading.Thread(target=self._run, args=(job, function), daemon=True).start()

    def _run(self, job: _Job, function: Callable[[], Any]) -> None:
        _settle(job, function)
        self._advance(job)
