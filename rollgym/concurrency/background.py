"""The one event loop behind blocking calls, which therefore also work where a loop is running."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_CLOSING_SECONDS = 10.0
_NAME = "rollgym-loop"
_starting = threading.RLock()  # a finaliser may run, and ask for the loop, while this is held


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_NAME, daemon=True).start()
    return loop


def start_in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    if threading.current_thread().name == _NAME:
        coroutine.close()
        raise RuntimeError("a blocking call inside an environment's coroutine would wait for itself")
    future = start_in_background(coroutine)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise


def close_in_background(close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start closing something from a finaliser.

    It waits only at exit, where a task that is still pending would print a traceback.
    """
    closing = start_in_background(close())
    if not threading.main_thread().is_alive():
        # Its error is dropped: by now Python has ended the worker threads that closing asks for.
        wait([closing], timeout=_CLOSING_SECONDS)
