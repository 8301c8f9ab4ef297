"""The sizes of servers' KV caches. A size is None if it is unknown, and 0 if the server keeps no contexts."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)


def pooled(sizes: Sequence[int | None]) -> int | None:
    """The size of some workers' caches together. One that did not tell is taken to be like the others."""
    told = [size for size in sizes if size is not None]
    return sum(told) * len(sizes) // len(told) if told else None


def for_scheduling(sizes: Sequence[int | None]) -> Sequence[int | None]:
    """What `Policy.cache_sizes` returns for these servers."""
    if 0 in sizes:
        log.warning("the server's prefix cache is off, so it reads an episode's whole context at each turn")
        return ()
    return sizes
