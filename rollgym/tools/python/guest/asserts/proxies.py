"""Stand-ins for objects that live in the other process.

Among the tests they are guarded. An assert's expected value must never reach the solution, which could
agree with it. So a proxy is not asked whether it equals, contains, or is near to one of the tests' values.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = frozenset(
    f"__{side}{name}__" for name in (*_ARITHMETIC, "lshift", "rshift") for side in ("", *"ri")
)
_SIGNS = frozenset({"__neg__", "__pos__", "__invert__"})
_ORDERINGS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_FORWARDED = frozenset(
    f"__{name}__"
    for names in (
        "call len iter reversed getitem setitem delitem missing enter fspath",
        "bool int float complex index round floor ceil trunc abs bytes format",
    )
    for name in names.split()
)
#: The special methods that a proxy has if its object has them.
SPECIAL = _FORWARDED | _OPERATORS | _SIGNS | _ORDERINGS | {"__contains__", "__next__", "__exit__"}

# Tests call these on text, sets and tables, with the expected value as the argument.
_PREDICATES = frozenset({"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals"})
_NAMES = ("__name__", "__qualname__")
_READ_AHEAD_AFTER = 256


class Owner(Protocol):
    """The process that has the real objects. Proxies are never freed, so their ids serve as keys."""

    guarded: bool
    #: The classes that the tests asked for by a class's name, and what they built by calling those.
    #: An object that the solution has since returned may be an answer, and is taken out.
    built_by_tests: set[int]
    hashes: dict[int, int | None]
    read_ahead: dict[int, "ReadAhead"]

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any: ...


def _owner(proxy: Any) -> Owner:
    kind: Any = proxy if isinstance(proxy, ProxyClass) else type(proxy)
    owner: Owner = kind.__owner__
    return owner


def _is_built(proxy: Any) -> bool:
    return not _owner(proxy).guarded or id(proxy) in _owner(proxy).built_by_tests


def _has_data(proxy: Any) -> bool:
    """Whether it is also a real list, number or the like, which holds a copy of the object's data."""
    return any(
        base is not object and not issubclass(base, Proxy | BaseException) for base in type(proxy).__mro__
    )


def _get(proxy: Any, name: str) -> Any:
    if name.startswith("__") and name not in _NAMES:
        raise AttributeError(name)
    if name in _PREDICATES and not _is_built(proxy):
        raise AttributeError(f"`{name}` is not called on an object that the solution returned")
    return _owner(proxy).ask("get", proxy, name)


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return _owner(self).ask(name, self, *arguments, **keywords)

    return method


class ProxyClass(type):
    """The class of each class of proxies, which is itself a proxy of the real class."""

    def __init__(cls, *_: Any) -> None:
        # Only a class statement comes here.
        raise TypeError("a class cannot derive from one in another process")

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        owner = _owner(cls)
        made = owner.ask("__call__", cls, *arguments, **keywords)
        if type(made) is cls and id(cls) in owner.built_by_tests:
            owner.built_by_tests.add(id(made))
        return made

    def __bool__(cls) -> bool:
        return True

    def __setattr__(cls, name: str, value: Any) -> None:
        _owner(cls).ask("set", cls, name, value)

    __getattr__ = _get
    # For enumerations.
    __iter__ = _forwarding("__iter__")
    __len__ = _forwarding("__len__")
    __getitem__ = _forwarding("__getitem__")


class Proxy:
    """Comes before `list`, `int` or an exception among a proxy's bases, so `super()` is their behaviour."""

    __getattr__ = _get
    __str__ = _forwarding("__str__")
    __repr__ = _forwarding("__repr__")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this, so a generator's proxy passes for a generator."""
        return vars(type(self))["__stands_for__"] or type(self)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return _owner(self).ask("get", self, "__dict__")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") and name not in (*_NAMES, "__doc__"):
            super().__setattr__(name, value)
        else:
            _owner(self).ask("set", self, name, value)

    def __delattr__(self, name: str) -> None:
        _owner(self).ask("delete", self, name)

    def __copy__(self) -> Any:
        return _owner(self).ask("copy", self)

    def __deepcopy__(self, _: Any) -> Any:
        return _owner(self).ask("deepcopy", self)

    def __hash__(self) -> int:
        hashed = _owner(self).hashes[id(self)]
        if hashed is None:
            raise TypeError(f"unhashable type: {type(self).__name__!r}")
        return super().__hash__() if _has_data(self) else hashed

    def __eq__(self, other: object) -> Any:
        owner = _owner(self)
        if _has_data(self):
            return super().__eq__(other)
        if not owner.guarded:
            return owner.ask("__eq__", self, other)
        if isinstance(other, Proxy):
            return self is other or owner.ask("equal", self, other) is True
        data = owner.ask("data", self) if isinstance(other, dict | set | frozenset | list | str) else None
        return data == other if type(data) in (dict, set, list, str) else NotImplemented

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal


DOC = property(lambda proxy: _owner(proxy).ask("get", proxy, "__doc__"))


def forwarder(name: str) -> Any:
    """What a class of proxies holds in place of a method."""
    if name in _OPERATORS:
        return lambda self, other: _operate(name, self, other)
    if name in _SIGNS:
        return lambda self: _apply(name, self)
    if name in _ORDERINGS:
        return lambda self, other: _order(name, self, other)
    if name in _FORWARDED:
        return _forwarding(name)
    if not name.startswith("_"):
        return property(lambda self: _get(self, name))
    return {"__contains__": _contains, "__next__": _next, "__exit__": _exit}[name]


def _inherited(name: str, proxy: Any, other: Any) -> Any:
    method = getattr(super(Proxy, proxy), name, None)
    return method(other) if method else NotImplemented


def _operate(name: str, proxy: Any, other: Any) -> Any:
    """In `abs(f(x) - 2.5) < 1e-9` or `r * r == x`, an operator of the solution's would decide the test."""
    owner = _owner(proxy)
    if isinstance(other, Proxy):
        allowed = _is_built(proxy) and _is_built(other)
    else:
        allowed = _is_built(proxy) and not (owner.guarded and name.endswith("sub__"))
    return _apply(name, proxy, other) if allowed else _inherited(name, proxy, other)


def _apply(name: str, proxy: Any, *others: Any) -> Any:
    """What an operator makes of objects that the tests built counts as built by them."""
    owner, is_built = _owner(proxy), _is_built(proxy)
    result = owner.ask(name, proxy, *others)
    if is_built and isinstance(result, Proxy):
        owner.built_by_tests.add(id(result))
    return result


def _order(name: str, proxy: Any, other: Any) -> Any:
    owner = _owner(proxy)
    if not owner.guarded:
        return owner.ask(name, proxy, other)
    if not isinstance(other, Proxy) or (_has_data(proxy) and not (_is_built(proxy) and _is_built(other))):
        return _inherited(name, proxy, other)
    result = owner.ask(name, proxy, other)
    if result is NotImplemented:
        return result
    if result is True and owner.ask(name, other, proxy) is True:
        # Each claims to be below the other, which is true only of equal objects.
        return name in ("__le__", "__ge__") and proxy == other
    return result is True


def _contains(proxy: Any, item: Any) -> Any:
    if _is_built(proxy):
        return _owner(proxy).ask("__contains__", proxy, item)
    inherited = getattr(super(Proxy, proxy), "__contains__", None)
    return inherited(item) if inherited else item in iter(proxy)


def _exit(proxy: Any, kind: Any, error: Any, _: Any) -> Any:
    """A solution's context manager cannot swallow an exception, which may be a failed assert."""
    swallow = _owner(proxy).ask("__exit__", proxy, kind, error, None)
    return not _owner(proxy).guarded and swallow


class ReadAhead:
    """An iterator's progress. A message for each item of a long one would use up the time limit."""

    def __init__(self) -> None:
        self.taken = 0
        self.items: deque[Any] = deque()


def _next(proxy: Any) -> Any:
    owner = _owner(proxy)
    ahead = owner.read_ahead.setdefault(id(proxy), ReadAhead())
    ahead.taken += 1
    if not ahead.items and ahead.taken > _READ_AHEAD_AFTER:
        ahead.items.extend(owner.ask("take", proxy, ahead.taken // 4))
    return ahead.items.popleft() if ahead.items else owner.ask("__next__", proxy)
