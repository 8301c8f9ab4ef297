"""One end of the channel between a solution and its tests. Each end can be asked while it waits."""

import gc
import os
from _thread import RLock
from collections import UserList, UserString
from collections.abc import Callable, Mapping, Set
from copy import copy, deepcopy
from itertools import repeat
from typing import Any

from .. import wire
from . import proxies
from .classes import ProxyMaker
from .codec import Codec


class Link:
    """Subclasses decide what the other process may ask for, and what its exceptions may be."""

    guarded = False

    def __init__(self) -> None:
        self.built_by_tests: set[int] = set()
        self.hashes: dict[int, int | None] = {}
        self.read_ahead: dict[int, proxies.ReadAhead] = {}
        self.codec = Codec(ProxyMaker(self))
        # The channel closes only with the process, or the server's kill would hide how that ended.
        self._incoming = open(wire.CHANNEL, "rb", closefd=False)  # noqa: SIM115
        self._outgoing = open(wire.CHANNEL, "wb", closefd=False)  # noqa: SIM115
        self._lock = RLock()
        self._coding = False

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        if self._coding:
            # Filling a set compares its items, and a message cannot be sent from inside another.
            if operation in ("equal", "data", "__eq__"):
                return False
            raise RuntimeError("a proxy was used while a message was being read or written")
        with self._lock:
            self._send([operation, tuple(keywords), *arguments, *keywords.values()])
            ending, value = self.serve()
        if ending == "returned":
            return value
        raise self.screen(value, operation)

    def serve(self) -> tuple[str, Any]:
        """Answer requests, until a reply comes."""
        while True:
            message = self._receive()
            if message[0] in ("returned", "raised"):
                return message[0], message[1]
            reply = self._answer(*message)
            del message  # so that arguments which were not kept can be released
            self._send(reply)
            del reply

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if operation in proxies.SPECIAL or operation in ("__eq__", "__str__", "__repr__"):
            return _special(operation, *arguments, **keywords)
        return _OPERATIONS[operation](*arguments)

    def screen(self, error: Any, operation: str) -> BaseException:
        """The exception to raise here, for one that was raised there."""
        return error if isinstance(error, BaseException) else RuntimeError(error)

    def lose(self, error: BaseException) -> Any:
        """End the process. An exception would not do, since a test that expects one would pass."""
        os._exit(wire.OUT_OF_MEMORY if isinstance(error, MemoryError) else wire.SOLUTION_LOST)

    def _answer(self, operation: str, names: tuple[str, ...], *given: Any) -> list[Any]:
        positional = len(given) - len(names)
        try:
            keywords = dict(zip(names, given[positional:], strict=True))
            return ["returned", self.perform(operation, list(given[:positional]), keywords)]
        except BaseException as error:
            return ["raised", error.with_traceback(None)]

    def _send(self, message: list[Any]) -> None:
        try:
            self._outgoing.write(self._code(self.codec.encode, message))
            self._outgoing.flush()
        except BaseException as error:
            self.lose(error)

    def _receive(self) -> list[Any]:
        try:
            if not (line := self._incoming.readline()):
                raise EOFError
            message: list[Any] = self._code(self.codec.decode, line)
            operation, second, *_ = message
            if type(operation) is not str or not (
                operation in ("returned", "raised") or type(second) is tuple
            ):
                raise ValueError("a malformed message")
        except BaseException as error:
            self.lose(error)
        return message

    def _code(self, step: Callable[[Any], Any], given: Any) -> Any:
        # A large value is many new objects, which the collector would go through again and again.
        was_collecting = gc.isenabled()
        gc.disable()
        self._coding = True
        result = step(given)
        self._coding = False
        if was_collecting:
            gc.enable()
        return result


def _special(name: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if name == "__call__":
        return target(*arguments, **keywords)
    # Through the MRO, since `getattr` on a class would also find the methods of its metaclass.
    method = next((vars(kind)[name] for kind in type(target).__mro__ if name in vars(kind)), None)
    if method is None:
        raise TypeError(f"{type(target).__name__!r} object has no {name}")
    return method.__get__(target, type(target))(*arguments, **keywords)


def _data(value: Any) -> Any:
    """The built-in collection that a view or a wrapper equals, if any."""
    for wrapper, kind in _WRAPPERS.items():
        if isinstance(value, wrapper):
            return kind(value)
    return None


def _equal(one: Any, other: Any) -> bool:
    """Python's verdict on two of this process's objects, unless either would equal anything."""
    return bool(one == other) and not (_equals_anything(one) or _equals_anything(other))


def _equals_anything(value: Any) -> bool:
    fields = getattr(value, "__dict__", {}).values()
    if any(_holds(lambda part=part: part == object()) for part in (value, *fields)):  # type: ignore[misc]
        return True
    # An instance that was never initialised has nothing to be equal by.
    return _holds(lambda: value == object.__new__(type(value)))


def _holds(comparison: Callable[[], Any]) -> bool:
    try:
        return bool(comparison())
    except Exception:
        return False


def _take(iterator: Any, count: int) -> tuple[Any, ...]:
    # `map` makes do with `__next__` alone, and ends where it does.
    return tuple(map(next, repeat(iterator, count)))


_WRAPPERS: dict[type, type] = {Mapping: dict, Set: set, UserList: list, UserString: str}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "delete": delattr,
    "copy": copy,
    "deepcopy": deepcopy,
    "take": _take,
    "data": _data,
    "equal": _equal,
}
