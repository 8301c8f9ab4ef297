"""Seeds, digests and seeded draws, all derived by hashing.

A key's luck in a draw depends on the seed and that key alone. So a draw is the same in any process and for
any order of the keys, and a smaller draw lies within a larger one. Keys are text, numbers, None and tuples.
"""

import hashlib
import heapq
import os
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
_RANK_BYTES = 8


def derive_seed(*parts: object) -> int:
    """A seed that depends on the parts alone. It has 31 bits, which every server takes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def random_seed() -> int:
    """Draw a seed from the system, so that a generator which the user has seeded does not move."""
    return int.from_bytes(os.urandom(6))


def short_digest(data: bytes, length: int = 16) -> str:
    return hashlib.sha256(data).hexdigest()[:length]


def draw(keys: Iterable[K], count: int, seed: int = 0) -> list[K]:
    """Choose `count` of the keys, or all of them if there are fewer, in a shuffled order."""
    return heapq.nsmallest(count, keys, key=lambda key: _rank(key, seed))


def in_share(key: object, share: float, seed: int = 0) -> bool:
    """Whether the key is drawn, when each one has the chance `share`, from 0 to 1."""
    return _rank(key, seed) < share * (1 << 8 * _RANK_BYTES)


def _rank(key: object, seed: int) -> int:
    # A stored run resumes only if `--subset` draws the same tasks again, so this hash must never change.
    return int.from_bytes(hashlib.blake2b(repr((seed, key)).encode(), digest_size=_RANK_BYTES).digest())
