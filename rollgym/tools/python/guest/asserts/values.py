"""The types that are copied between a solution and its tests, and how each is taken apart and rebuilt.

Only the types named here are ever rebuilt, so none of a solution's code runs among the tests. A type is
known by a name such as `datetime.date`, which saves importing its module until a value needs it.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from .. import nodes
from . import arrays

SCALARS = frozenset({type(None), bool, int, float, str})


class Value(NamedTuple):
    """An immutable type. Without `build`, it is rebuilt by calling its class with the parts."""

    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any] | None = None


class Container(NamedTuple):
    """A mutable type. It is made empty, from its `parts`, and filled again whenever a copy changes.

    `contents` gives a list of the objects that it holds, or a tuple if it holds raw data.
    """

    contents: Callable[[Any], Sequence[Any]]
    fill: Callable[[Any, list[Any]], object]
    parts: Callable[[Any], Sequence[Any]] = lambda _: ()
    build: Callable[..., Any] | None = None


def name_of(kind: type) -> str:
    package = str(kind.__module__).partition(".")[0].removeprefix("_")
    return f"{package}.{kind.__name__}"


def class_named(name: str) -> Any:
    package, _, inner = name.partition(".")
    return type(None) if name == "builtins.NoneType" else getattr(import_module(package), inner)


def is_copied(name: str) -> bool:
    return name in VALUES or name in CONTAINERS


def copied_as(kind: type) -> str | None:
    """The name of the nearest of a class and its bases that is copied."""
    names = [name_of(base) for base in kind.__mro__]
    if "numpy.generic" in names:
        return "numpy.generic"  # some of these derive from `str` or `float` first
    return next((name for name in names if is_copied(name)), None)


def is_node(value: Any) -> bool:
    """Solutions and tests each define LeetCode's classes for themselves, so they are known by name."""
    return type(value).__name__ in ("ListNode", "TreeNode") and hasattr(value, "val")


def may_set(owner: Any, name: str) -> bool:
    """Whether an attribute is data. Setting any other could replace a method that the tests rely on."""
    return not name.startswith("__") and not callable(getattr(type(owner), name, None))


def _text(value: Any) -> tuple[str]:
    return (str(value),)


def _clock(value: Any) -> tuple[Any, ...]:
    zone = value.tzinfo
    if zone is not None and copied_as(type(zone)) is None:
        offset = value.utcoffset()
        zone = None if offset is None else class_named("datetime.timezone")(offset, value.tzname() or "")
    return value.fold, value.hour, value.minute, value.second, value.microsecond, zone


def _datetime(year: int, month: int, day: int, fold: int, *clock: Any) -> Any:
    return class_named("datetime.datetime")(year, month, day, *clock, fold=fold)


_ADDRESSES = [f"ipaddress.IPv{v}{kind}" for v in "46" for kind in ("Address", "Network", "Interface")]
_PATHS = [f"pathlib.{kind}Path" for kind in ("Posix", "PurePosix", "PureWindows")]

VALUES: dict[str, Value] = {
    # The first three are for instances of subclasses.
    "builtins.int": Value(lambda value: (int.__int__(value),)),
    "builtins.float": Value(lambda value: (float.__float__(value),)),
    "builtins.str": Value(lambda value: (str.__str__(value),)),
    "builtins.tuple": Value(lambda value: list(tuple.__iter__(value)), lambda *items: items),
    "builtins.frozenset": Value(lambda value: list(frozenset.__iter__(value)), lambda *x: frozenset(x)),
    "builtins.bytes": Value(lambda value: (bytes.hex(value),), bytes.fromhex),
    "builtins.complex": Value(attrgetter("real", "imag")),
    "builtins.range": Value(attrgetter("start", "stop", "step")),
    "builtins.slice": Value(attrgetter("start", "stop", "step")),
    "builtins.ellipsis": Value(lambda _: (), lambda: ...),
    "builtins.NotImplementedType": Value(lambda _: (), lambda: NotImplemented),
    **dict.fromkeys(
        ["decimal.Decimal", "fractions.Fraction", "uuid.UUID", *_ADDRESSES, *_PATHS], Value(_text)
    ),
    "datetime.date": Value(attrgetter("year", "month", "day")),
    "datetime.time": Value(_clock, lambda fold, *clock: class_named("datetime.time")(*clock, fold=fold)),
    "datetime.datetime": Value(lambda value: (value.year, value.month, value.day, *_clock(value)), _datetime),
    "datetime.timedelta": Value(attrgetter("days", "seconds", "microseconds")),
    "datetime.timezone": Value(lambda zone: zone.__getinitargs__()),
    "zoneinfo.ZoneInfo": Value(lambda zone: (zone.key,)),
    "time.struct_time": Value(lambda value: (tuple(value),)),
    "re.Pattern": Value(attrgetter("pattern", "flags"), lambda *parts: import_module("re").compile(*parts)),
    "numpy.generic": Value(arrays.scalar_parts, arrays.scalar),
    "numpy.dtype": Value(lambda dtype: (arrays.dtype_text(dtype),), arrays.dtype),
    "numpy.MaskedArray": Value(arrays.masked_parts, arrays.masked),
}


def _collection(base: Any, add: Callable[[Any, Any], object]) -> Container:
    """Goes through `base`, since a subclass may override any method."""

    def fill(collection: Any, items: list[Any]) -> None:
        base.clear(collection)
        add(collection, items)

    return Container(lambda collection: list(base.__iter__(collection)), fill)


def _mapping(base: Any) -> Container:
    def fill(mapping: Any, items: list[Any]) -> None:
        base.clear(mapping)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(mapping, key, value)

    return Container(lambda mapping: list(chain.from_iterable(base.items(mapping))), fill)


def _attributes(record: Any) -> list[Any]:
    if hasattr(record, "__dict__"):
        return list(chain.from_iterable(vars(record).items()))
    names = [name for name in type(record).__slots__ if hasattr(record, name)]
    return [each for name in names for each in (name, getattr(record, name))]


def _set_attributes(record: Any, items: list[Any]) -> None:
    wanted = dict(zip(items[::2], items[1::2], strict=True))
    if type(record) in (nodes.ListNode, nodes.TreeNode):
        record.__dict__ = wanted  # these have no methods to protect, and come by the thousand
        return
    for name in _attributes(record)[::2]:
        if name not in wanted:
            delattr(record, name)
    for name, value in wanted.items():
        if may_set(record, name):
            setattr(record, name, value)


def _set_bytes(buffer: Any, items: list[Any]) -> None:
    del buffer[:]
    (buffer.extend if isinstance(buffer, bytearray) else buffer.frombytes)(*items)


def _stream_state(stream: Any) -> tuple[Any, ...]:
    return () if stream.closed else (stream.getvalue(), stream.tell())


def _set_stream(stream: Any, state: list[Any]) -> None:
    if not state:
        stream.close()
        return
    stream.seek(0)
    stream.truncate()
    stream.write(state[0])
    stream.seek(state[1])


_RECORD = Container(_attributes, _set_attributes)
_DICT = _mapping(dict)
_DEQUE = _collection(deque, deque.extend)

CONTAINERS: dict[str, Container] = {
    "builtins.list": _collection(list, list.extend),
    "builtins.set": _collection(set, set.update),
    "builtins.dict": _DICT,
    "builtins.bytearray": Container(lambda buffer: (bytes(buffer),), _set_bytes),
    "collections.deque": Container(_DEQUE.contents, _DEQUE.fill, lambda queue: ((), queue.maxlen)),
    "collections.Counter": _DICT,
    "collections.defaultdict": Container(_DICT.contents, _DICT.fill, lambda table: (table.default_factory,)),
    "collections.OrderedDict": _mapping(OrderedDict),
    **dict.fromkeys(["collections.ChainMap", "collections.UserDict", "collections.UserList"], _RECORD),
    "types.SimpleNamespace": _RECORD,
    "array.array": Container(lambda array: (array.tobytes(),), _set_bytes, lambda array: (array.typecode,)),
    **dict.fromkeys(["io.StringIO", "io.BytesIO"], Container(_stream_state, _set_stream)),
    "random.Random": Container(lambda source: source.getstate(), lambda source, x: source.setstate(tuple(x))),
    "numpy.ndarray": Container(arrays.contents, arrays.fill, arrays.parts, arrays.empty),
    "ListNode": Container(_attributes, _set_attributes, build=nodes.ListNode),
    "TreeNode": Container(_attributes, _set_attributes, build=nodes.TreeNode),
}

#: An instance of a subclass of one of these has its data copied, and keeps its class and its methods.
SUBCLASSED = frozenset(
    [f"builtins.{name}" for name in ("int", "float", "str", "bytes", "tuple", "frozenset")]
    + [f"builtins.{name}" for name in ("list", "set", "dict")]
    + [f"collections.{name}" for name in ("deque", "Counter", "defaultdict", "OrderedDict")]
)


def build(name: str, parts: list[Any]) -> Any:
    """A value, or an empty container."""
    maker = (VALUES.get(name) or CONTAINERS[name]).build or class_named(name)
    return maker(*parts)
