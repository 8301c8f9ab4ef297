"""Refuses a key that is given twice. JSON, YAML and Python would all keep its last value in silence."""

import json
from collections.abc import Hashable, Iterable
from typing import Any

from rollgym.errors import InputError


class RepeatedKey(InputError):
    def __init__(self, key: Hashable) -> None:
        super().__init__(f"the key {key!r:.80} appears twice, so one of its values would be lost")
        self.key = key


def check_unique(keys: Iterable[Hashable]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise RepeatedKey(key)
        seen.add(key)


def unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json`'s `object_pairs_hook`."""
    found = dict(pairs)
    if len(found) < len(pairs):
        check_unique(key for key, _ in pairs)
    return found


def load_json(text: str | bytes) -> Any:
    """`json.loads`, which also raises `RepeatedKey`."""
    return json.loads(text, object_pairs_hook=unique_dict)
