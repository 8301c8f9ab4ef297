"""Writes and reads the messages between a solution and its tests, and keeps their shared objects in step.

A message is a line of JSON. In it, an immutable value is copied. A container is copied under a number,
and each later message carries what has changed in it, until either process lets go of it. Any other object
stays where it is, and the other process gets a proxy.
"""

import json
import sys
from collections.abc import Sequence
from itertools import count
from operator import is_
from typing import Any

from . import classes, values
from .proxies import ProxyClass
from .values import CONTAINERS, SCALARS, VALUES, Container

_LIST = CONTAINERS["builtins.list"]


class Codec:
    """One process's end. The tests' end has `guarded` proxies, and believes nothing that it reads."""

    def __init__(self, proxies: classes.ProxyMaker) -> None:
        self._proxies = proxies
        self._fresh_numbers = count(int(proxies.guarded), 2)
        self._objects: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        #: Each shared container's type, and its contents as the other process last knew them.
        self._known: dict[int, tuple[Container, Sequence[Any] | None]] = {}
        self._lent: set[int] = set()
        self._unfilled: list[int] = []
        #: By a class's id. Keeping the class keeps its id from being used again.
        self._copied_as: dict[int, tuple[type, str | None]] = {}
        #: Classes that the tests asked for by name. Their instances are never copied as LeetCode's nodes.
        self.exported: list[type] = []

    def is_lent(self, value: Any) -> bool:
        """Whether this is one of our objects, of which the other process has a proxy."""
        return id(value) in self._lent

    def encode(self, items: Sequence[Any]) -> bytes:
        self._unfilled = [number for number in self._known if self._has_changed(number)]
        terms = self._terms(items)
        # The list grows as containers are found inside containers.
        fills = [(number, self._terms(self._remember(number))) for number in self._unfilled]
        released = [number for number in list(self._known) if self._release_if_unused(number)]
        return json.dumps([terms, fills, released], check_circular=False).encode() + b"\n"

    def decode(self, line: bytes) -> list[Any]:
        items, fills, released = json.loads(line.decode(), object_hook=self._build)
        for number, contents in fills:
            self._known[number][0].fill(self._objects[number], list(contents))
            self._remember(number)
        for number in released:
            self._forget(number)
        return list(items)

    def _remember(self, number: int) -> Sequence[Any]:
        container, _ = self._known[number]
        contents = container.contents(self._objects[number])
        self._known[number] = container, contents
        return contents

    def _has_changed(self, number: int) -> bool:
        container, before = self._known[number]
        now = container.contents(self._objects[number])
        if before is None or isinstance(now, tuple):
            return now != before
        return len(now) != len(before) or not all(map(is_, now, before))

    def _release_if_unused(self, number: int) -> bool:
        """Without this, each call would compare the arguments of all the calls before it."""
        # One reference is the table's, and one is the argument.
        unused = sys.getrefcount(self._objects[number]) <= 2 and not self.is_lent(self._objects[number])
        if unused:
            self._forget(number)
        return unused

    def _forget(self, number: int) -> None:
        del self._known[number]
        if not self.is_lent(self._objects[number]):
            del self._numbers[id(self._objects.pop(number))]

    def _add(self, number: int, value: Any, container: Container | None = None) -> Any:
        if number in self._objects:
            raise ValueError(f"object {number} was sent twice")
        self._objects[number], self._numbers[id(value)] = value, number
        if container:
            self._known[number] = container, None
        return value

    def _share(self, value: Any, container: Container | None = None) -> int:
        number = next(self._fresh_numbers)
        self._add(number, value, container)
        if container:
            self._unfilled.append(number)
        return number

    def _terms(self, items: Sequence[Any]) -> list[Any]:
        return [item if type(item) in SCALARS else self._term(item) for item in items]

    def _term(self, value: Any) -> dict[str, Any]:
        kind = type(value)
        if kind is list and id(value) not in self._numbers:
            return {"list": self._share(value, _LIST)}  # much the commonest
        if issubclass(kind, classes.IMPORTABLE) and not isinstance(value, ProxyClass):
            place = classes.place_of(value, any_import=self._proxies.guarded)
            if place:
                return {"import": place}
        if (number := self._numbers.get(id(value))) is not None:
            return {"shared": number}
        if isinstance(value, type):
            return self._class_term(value)
        if isinstance(value, BaseException) and kind.__module__ == "builtins":
            return {"error": self._terms([kind, *classes.error_arguments(value)])}
        if id(kind) not in self._copied_as:
            self._copied_as[id(kind)] = kind, values.copied_as(kind)
        _, name = self._copied_as[id(kind)]
        if name is None and kind not in self.exported and values.is_node(value):
            name = kind.__name__
        elif name is None or classes.needs_proxy(kind, name):
            return self._object_term(value, name if name in values.SUBCLASSED else None)
        if name in VALUES:
            return {"value": [name, self._terms(VALUES[name].parts(value))]}
        parts = self._terms(CONTAINERS[name].parts(value))
        return {"container": [self._share(value, CONTAINERS[name]), name, parts]}

    def _class_term(self, kind: type) -> dict[str, Any]:
        if (number := self._numbers.get(id(kind))) is not None:
            return {"shared": number}
        bases = [self._base_term(base) for base in kind.__bases__ if base is not object]
        self._lent.add(id(kind))
        return {"class": [self._share(kind), bases, *classes.describe(kind)]}

    def _base_term(self, base: type) -> dict[str, Any]:
        if classes.can_derive_from(base) and (place := classes.place_of(base, any_import=False)):
            return {"import": place}
        return self._class_term(base)

    def _object_term(self, value: Any, data_type: str | None) -> dict[str, Any]:
        kind = self._class_term(type(value))
        if data_type:
            parts = self._terms((VALUES.get(data_type) or CONTAINERS[data_type]).parts(value))
        else:
            parts = self._terms(value.args if isinstance(value, BaseException) else ())
        self._lent.add(id(value))
        number = self._share(value, CONTAINERS.get(data_type or ""))
        return {"object": [number, kind, data_type, parts, classes.hash_of(value)]}

    def _build(self, term: dict[str, Any]) -> Any:
        [(tag, fields)] = term.items()
        match tag, fields:
            case "list", number:
                return self._add(number, [], _LIST)
            case "shared", number:
                self._proxies.came_back(self._objects[number])
                return self._objects[number]
            case "value", [name, parts] if name in VALUES:
                return values.build(name, parts)
            case "container", [number, name, parts]:
                return self._add(number, values.build(name, parts), CONTAINERS[name])
            case "import", [str(module), str(name)]:
                return classes.imported(module, name, any_import=not self._proxies.guarded)
            case "error", [kind, *arguments]:
                return classes.error(kind, arguments)
            case "class", [number, *description]:
                return self._add(number, self._proxies.new_class(*description))
            case "object", [number, kind, data_type, parts, hashed]:
                proxy = self._proxies.new_object(kind, data_type, parts, hashed)
                return self._add(number, proxy, CONTAINERS.get(data_type))
        raise ValueError(f"a message holds a malformed {tag!r}")
