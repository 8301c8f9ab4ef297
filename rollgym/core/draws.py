"""Seeded draws that go by a hash of each key.

A key's luck depends on the seed and that key alone. So a draw is the same in any process and for any order
of the keys, and a smaller draw lies within a larger one. Keys are made of text, numbers, None and tuples.
"""

import hashlib
import heapq
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
_RANK_BYTES = 8


def draw(keys: Iterable[K], count: int, seed: int = 0) -> list[K]:
    """Choose `count` of the keys, or all of them if there are fewer, in a shuffled order."""
    return heapq.nsmallest(count, keys, key=lambda key: _rank(key, seed))


def in_share(key: object, share: float, seed: int = 0) -> bool:
    """Whether the key is drawn, when each one has the chance `share`, from 0 to 1."""
    return _rank(key, seed) < share * (1 << 8 * _RANK_BYTES)


def _rank(key: object, seed: int) -> int:
    # A stored run resumes only if `--subset` draws the same tasks again, so this hash must never change.
    return int.from_bytes(hashlib.blake2b(repr((seed, key)).encode(), digest_size=_RANK_BYTES).digest())
