"""Derives seeds from other seeds."""

import hashlib
import os


def derive_seed(*parts: object) -> int:
    """A seed that depends on the parts alone. It has 31 bits, which every server takes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def random_seed() -> int:
    """From the system, so that a generator which the user has seeded does not move."""
    return int.from_bytes(os.urandom(6))


def short_digest(data: bytes, length: int = 16) -> str:
    return hashlib.sha256(data).hexdigest()[:length]
