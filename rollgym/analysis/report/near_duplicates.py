"""Gathers outputs that are nearly the same, without comparing every pair."""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from rollgym.analysis.report.reading import EpisodeSummary

_WORD = re.compile(r"\w+|[^\w\s]")
_COMMENT = re.compile(r"(?<!#)# .*")
_SIMILAR = 0.7
# An output is filed under this many of its hashes, and each bucket keeps about this many clusters.
_KEYS = 4
_BUCKET_SIZE = 16


def cluster_near_duplicates(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """Cluster episodes whose outputs are alike.

    Two outputs are alike if they share most of their pairs of adjacent words, and give the same answer.
    """
    clusters: list[tuple[set[int], list[EpisodeSummary]]] = []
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
                bucket[:] = [*bucket[-_BUCKET_SIZE:], len(clusters)]
            clusters.append((pairs, [episode]))
    return [members for _, members in clusters]
