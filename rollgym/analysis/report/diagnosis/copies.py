"""Finds one output that is rewarded on many tasks."""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from rollgym.analysis.report.diagnosis.finding import EXAMPLES, Finding, one_for_each_task, quoted, reward_of
from rollgym.analysis.report.diagnosis.trends import thirds
from rollgym.analysis.report.statistics import at_last_step, grouped
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.secrets.hiding import hide_known

_FEWEST = 5
_MOST_COMPARED, _MOST_SAMPLES = 2000, 8
_SHORT_WORDS, _NEARLY_ALL = 3, 0.8
_WORD = re.compile(r"\w+|[^\w\s]")
_COMMENT = re.compile(r"(?<!#)# .*")
_SIMILAR = 0.7
# An output is filed under this many of its hashes, and each bucket keeps about this many clusters.
_KEYS = 4
_BUCKET_SIZE = 16


def identical(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    for source, some in grouped(episodes, lambda episode: episode.source).items():
        # Half of the best, so that a little shaping does not count.
        enough = max(map(reward_of, some)) / 2
        rewarded = grouped((e for e in some if reward_of(e) > 0 and reward_of(e) >= enough), lambda e: e.task)
        # A collapse comes late, and the steps before it must not hide it.
        recent = thirds(some)[-1]
        tasks = list(rewarded.values())[:_MOST_COMPARED]
        latest = (episode for same in tasks for episode in at_last_step(same)[:_MOST_SAMPLES])
        clusters = map(one_for_each_task, cluster_near_duplicates(latest))
        suspects = (
            alike for alike in clusters if len(alike) >= _FEWEST and not _is_common_answer(alike, recent)
        )
        alike = max(suspects, key=len, default=[])
        if len(alike) >= max(_FEWEST, len(tasks) / 10):
            yield Finding(
                "identical",
                f"Nearly the same output is rewarded on different tasks of {source}",
                f"On {len(alike)} of {len(tasks)} rewarded tasks, one of the latest is much like "
                f"{quoted(hide_known(alike[0].output).strip()[:200])}.",
                alike[:EXAMPLES],
            )


def _is_common_answer(alike: list[EpisodeSummary], episodes: Sequence[EpisodeSummary]) -> bool:
    """Whether outputs are alike only because their tasks have the same answer.

    Many tasks may have the answer "yes". That is no fault, unless nearly all tasks get it.
    """
    answer, truths = alike[0].answer, {episode.truth for episode in alike}
    if len(truths) > 1 or sum(e.gold_match in ("holds", "lacks") for e in alike) > len(alike) * _NEARLY_ALL:
        return False
    if answer is not None and len(answer.split()) <= _SHORT_WORDS:
        return sum(episode.answer == answer for episode in episodes) < _NEARLY_ALL * len(episodes)
    # A truth that nearly every task has is a placeholder.
    return None not in truths and sum(e.truth in truths for e in episodes) < _NEARLY_ALL * len(episodes)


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
