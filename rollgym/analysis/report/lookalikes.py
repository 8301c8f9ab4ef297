"""Gathers outputs that are nearly the same, without comparing every pair."""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from rollgym.analysis.report.reading import Brief

_WORD = re.compile(r"\w+|[^\w\s]")
_COMMENT = re.compile(r"(?<!#)# .*")
_SIMILAR = 0.7
_KEYS, _RIVALS = 4, 16


def lookalikes(episodes: Iterable[Brief]) -> list[list[Brief]]:
    """Two outputs are alike if they share most of their pairs of adjacent words, and give the same answer."""
    clusters: list[tuple[set[int], list[Brief]]] = []
    # Sets that overlap much are likely to share one of their smallest hashes.
    buckets: defaultdict[tuple[str | None, int], list[int]] = defaultdict(list)
    for episode in episodes:
        words = _WORD.findall(_COMMENT.sub("", episode.output).lower())
        pairs = {zlib.crc32(ascii(pair).encode()) for pair in pairwise(["", *words, ""])}
        near = [buckets[episode.answer, key] for key in heapq.nsmallest(_KEYS, pairs)]
        for leader, members in (clusters[at] for bucket in near for at in bucket):
            if len(pairs & leader) >= _SIMILAR * len(pairs | leader):
                members.append(episode)
                break
        else:
            for bucket in near:
                bucket[:] = [*bucket[-_RIVALS:], len(clusters)]
            clusters.append((pairs, [episode]))
    return [members for _, members in clusters]
