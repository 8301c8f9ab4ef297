"""Ends a run tidily on SIGTERM or Ctrl-C, and still ends it when user code is blocking the event loop."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rollgym.cli.terminal import complain

INTERRUPTED = "interrupted; the same command resumes"
_GRACE_SECONDS = 3.0


@contextmanager
def stopped_by_signals(run: asyncio.Task[Any], save: Callable[[], None]) -> Iterator[None]:
    """A signal cancels `run`. If the loop then does not answer, `save` is called and the process exits.

    Python runs a signal's handler only between two lines of the main thread, so a thread listens instead.
    """
    loop, over = run.get_loop(), threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        while (number := reader.recv(1)) and number[0] not in (signal.SIGTERM, signal.SIGINT):
            pass
        if not number:
            return
        if number[0] == signal.SIGTERM:  # on Ctrl-C, asyncio cancels the run itself
            loop.call_soon_threadsafe(run.cancel)
        while not over.wait(0.1):
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            if not (answered.wait(_GRACE_SECONDS) or over.is_set()):
                with suppress(Exception):
                    save()
                complain(f"the event loop is blocked, so running episodes were not torn down\n{INTERRUPTED}")
                os._exit(1)

    with ExitStack() as stack:
        stack.enter_context(reader)
        listener = threading.Thread(target=listen, name="rollgym-signals", daemon=True)
        listener.start()
        stack.callback(listener.join, 0.2)
        stack.callback(over.set)
        stack.enter_context(writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        # Only a signal that has a handler is written to the socket.
        former = signal.signal(signal.SIGTERM, lambda number, frame: None)
        stack.callback(signal.signal, signal.SIGTERM, former or signal.SIG_DFL)
        yield
