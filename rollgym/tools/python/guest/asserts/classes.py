"""Describes a class to the other process, which builds a class of proxies with the same name and bases.

So `isinstance`, `issubclass` and `except` work on a solution's objects as they would in one process.
"""

import sys
import types
from importlib import import_module
from typing import Any

from . import proxies, values
from .proxies import Proxy, ProxyClass

_PLAIN_CLASSES = frozenset({"builtins.object", "builtins.bool", "builtins.NoneType"})
IMPORTABLE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# Their exceptions skip or end tests, and their objects equal anything.
_TESTING = ("unittest", "doctest", "bdb")


def place_of(value: Any, *, any_import: bool) -> tuple[str, str] | None:
    """The module and name from which the other process can import a class or function for itself.

    A solution may name only the types that are copied, and built-in exceptions.
    """
    if isinstance(value, type) and _is_plain(value):
        module, _, name = values.name_of(value).partition(".")
        return module, name
    module = getattr(getattr(value, "__objclass__", value), "__module__", None) or "__main__"
    if any_import and _is_library(module) and _find(module, value.__qualname__) is value:
        return module, value.__qualname__
    return None


def imported(module: str, name: str, *, any_import: bool) -> Any:
    if any_import or module == "numpy" or values.is_copied(f"{module}.{name}"):
        import_module(module)
    found = _find(module, name)
    if not (any_import or (isinstance(found, type) and _is_plain(found))):
        raise ValueError(f"a solution cannot send {module}.{name}")
    return found


def needs_proxy(kind: type, copied_as: str) -> bool:
    """Whether instances of a subclass keep their class. A date or an array is copied as its base."""
    if values.name_of(kind) == copied_as or copied_as.startswith("numpy."):
        return False
    return copied_as in values.SUBCLASSED or copied_as in values.CONTAINERS


def describe(kind: type) -> tuple[str, str, list[str]]:
    """A class's module, its name, and the methods that its proxies must define, to forward them."""
    own = [name for name, method in vars(kind).items() if method is not None]
    methods = [name for name in own if name in proxies.SPECIAL]
    if values.copied_as(kind) in values.CONTAINERS:
        methods += [name for name in own if not name.startswith("_") and callable(vars(kind)[name])]
    return str(kind.__module__), kind.__name__, methods


def hash_of(value: Any) -> int | None:
    try:
        return hash(value)
    except Exception:
        return None


def error_arguments(error: BaseException) -> tuple[Any, ...]:
    if isinstance(error, BaseExceptionGroup):
        return error.message, tuple(error.exceptions)
    # Unlike `args`, this has an OSError's file name.
    return tuple(error.__reduce__()[1])


def error(kind: Any, arguments: list[Any]) -> BaseException:
    if not (type(kind) is type and issubclass(kind, BaseException)):
        raise TypeError("an error must be of a built-in class")
    made: BaseException = kind(*arguments)
    return made


class ProxyMaker:
    def __init__(self, owner: proxies.Owner) -> None:
        self._owner = owner
        self.guarded = owner.guarded

    def came_back(self, value: Any) -> None:
        if not isinstance(value, ProxyClass):
            self._owner.built_by_tests.discard(id(value))

    def new_class(self, bases: list[Any], module: str, name: str, methods: list[str]) -> type:
        real = _find(module, name) if _is_library(module) else None
        if not (isinstance(real, type) and _is_library(real.__module__)):
            real = None
        elif issubclass(real, Exception):
            bases = [real]
        theirs: list[type] = [base for base in bases if isinstance(base, ProxyClass)]
        ours = [base for base in bases if not isinstance(base, ProxyClass) and can_derive_from(base)]
        namespace = {method: proxies.forwarder(method) for method in methods}
        namespace |= {"__module__": "solution", "__owner__": self._owner, "__doc__": proxies.DOC}
        namespace["__stands_for__"] = real if real and _can_stand_for(real) else None
        chosen = _without_rival_errors([*(theirs or [Proxy]), *ours])
        kind = type.__new__(ProxyClass, name, tuple(chosen), namespace)
        if real and module in ("collections.abc", "numbers"):
            real.register(kind)  # type: ignore[attr-defined]
        return kind

    def new_object(self, kind: Any, data_type: str | None, parts: list[Any], hashed: int | None) -> Any:
        if not isinstance(kind, ProxyClass):
            raise TypeError("a proxy must be of a class that was described")
        base: Any = next(base for base in kind.__mro__ if not issubclass(base, Proxy))
        if data_type != values.copied_as(base):
            raise TypeError(f"a {base.__name__} cannot hold the data of {data_type}")
        if data_type in values.VALUES:
            proxy = base.__new__(kind, values.build(data_type, parts))
        else:
            proxy = base.__new__(kind)
            if isinstance(proxy, BaseException):
                BaseException.__init__(proxy, *parts)
            elif parts:
                base.__init__(proxy, *parts)
        self._owner.hashes[id(proxy)] = hashed
        return proxy


def _is_plain(kind: type) -> bool:
    name = values.name_of(kind)
    if name in _PLAIN_CLASSES or values.is_copied(name):
        return _find(*name.split(".", 1)) is kind
    if name.startswith("numpy."):
        return values.copied_as(kind) == "numpy.generic" and _find("numpy", kind.__name__) is kind
    return kind.__module__ == "builtins" and issubclass(kind, BaseException)


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "numpy" or (package in sys.stdlib_module_names and package not in _TESTING)


def _find(module: str, name: str) -> Any:
    """Only in a module that is loaded already, since importing runs code."""
    if module == "builtins" and name in ("NoneType", "generator"):
        return types.NoneType if name == "NoneType" else types.GeneratorType
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def can_derive_from(base: Any) -> bool:
    """Whether a class of proxies has this real class as a base, where the solution's class does."""
    return isinstance(base, type) and (
        issubclass(base, BaseException) or values.name_of(base) in values.SUBCLASSED
    )


def _can_stand_for(real: type) -> bool:
    """A proxy may pass for a generator or a match, but never for data, which would have been copied."""
    if issubclass(real, (type, types.ModuleType, BaseException)) or real.__module__.startswith("numpy"):
        return False
    return real is not object and (values.copied_as(real) is None or not _is_plain(real))


def _without_rival_errors(bases: list[type]) -> list[type]:
    """An exception that was both a ValueError and a TypeError would pass a test for either."""
    kept: list[type] = []
    line: list[type] = []
    for base in bases:
        errors = [kind for kind in base.__mro__ if issubclass(kind, BaseException)]
        real = next((kind for kind in errors if not isinstance(kind, ProxyClass)), None)
        if real is None or all(issubclass(real, other) or issubclass(other, real) for other in line):
            kept.append(base)
            line += [real] if real else []
    return kept
