"""Values as they pass between a solution and its tests: JSON, with tags for the other plain types.

Decoding builds only the types named here, so a solution's `__eq__` never reaches an assert.
"""

import json
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import nodes

_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = (tuple, set, frozenset, deque)
_TYPES = {kind.__name__: kind for kind in (*_SCALARS, *_COLLECTIONS, list, dict, bytes, complex)}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*_COLLECTIONS, dict)},
    "type": _TYPES.__getitem__,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "Decimal": lambda text: import_module("decimal").Decimal(text),
    "Fraction": lambda text: import_module("fractions").Fraction(text),
    "ListNode": nodes.list_node,
    "TreeNode": nodes.tree_node,
}


def encode(value: Any, handle_of: Callable[[Any], int]) -> bytes:
    """What is not plain data stays where it is, and is sent as the number that `handle_of` gives it."""

    def tagged(value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return [item if type(item) in _SCALARS else tagged(item) for item in value]
        if isinstance(value, dict):
            return {"dict": [[tagged(key), tagged(item)] for key, item in value.items()]}
        for base in _COLLECTIONS:
            if isinstance(value, base):
                return {base.__name__: tagged(list(value))}
        match kind.__module__, kind.__name__:
            case "builtins", "bytes" | "bytearray" as name:
                return {name: value.hex()}
            case "builtins", "type" if value in _TYPES.values():
                return {"type": value.__name__}
            case "builtins", "complex":
                return {"complex": [value.real, value.imag]}
            case "builtins", "range":
                return {"range": [value.start, value.stop, value.step]}
            case "decimal" | "fractions", "Decimal" | "Fraction" as name:
                return {name: str(value)}
            case "numpy", _ if hasattr(value, "tolist"):
                return tagged(value.tolist())
            case _, "ListNode" if hasattr(value, "val"):
                return {"ListNode": tagged(nodes.list_values(value))}
            case _, "TreeNode" if hasattr(value, "val"):
                return {"TreeNode": tagged(nodes.tree_values(value))}
        return {"handle": handle_of(value)}

    return json.dumps(tagged(value)).encode()


def decode(data: bytes, from_handle: Callable[[int], Any]) -> Any:
    def build(tagged: dict[str, Any]) -> Any:
        [(tag, content)] = tagged.items()
        return from_handle(content) if tag == "handle" else _BUILDERS[tag](content)

    return json.loads(data.decode(), object_hook=build)
