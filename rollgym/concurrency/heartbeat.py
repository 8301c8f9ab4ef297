"""Lets a model show that it is at work in the middle of a generation, to whoever watches its event loop."""

import asyncio
from weakref import WeakKeyDictionary

_beats: WeakKeyDictionary[asyncio.AbstractEventLoop, int] = WeakKeyDictionary()


def beat() -> None:
    _beats[asyncio.get_running_loop()] = beats() + 1


def beats() -> int:
    """How many there have been on the running loop."""
    return _beats.get(asyncio.get_running_loop(), 0)
