"""The sizes of servers' KV caches. A size is None if it is unknown, and 0 if the server keeps no contexts."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

#: Workers do not fill evenly, so the first overflows when about this part of all their room is in use.
_EVENNESS = 0.75


def pooled(sizes: Sequence[int | None]) -> int | None:
    """How much fits on some workers that another program chooses among.

    One that did not tell its size is taken to be like the others.
    """
    if not (told := [size for size in sizes if size is not None]):
        return None
    return int(sum(told) * len(sizes) / len(told) * (_EVENNESS if len(sizes) > 1 else 1))


def for_scheduling(sizes: Sequence[int | None]) -> Sequence[int | None]:
    """What `Policy.cache_sizes` returns for these servers."""
    if 0 in sizes:
        log.warning("the server's prefix cache is off, so it reads an episode's whole context at each turn")
        return ()
    return sizes
