"""Scores a ranked list, beside two baselines that need no model, and each item by its place in it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import log2

from rollgym.envs.recsys.case import Case
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import Sid

RANK_AWARE = "rank_aware"


def ranking_metrics(beam: list[Sid], case: Case, catalog: Catalog, ks: Sequence[int]) -> dict[str, float]:
    recent = list(dict.fromkeys(reversed(case.history)))
    recent_items = list(dict.fromkeys(reversed(case.history_items))) or _items(recent, catalog)
    rankings = {"": (beam, _items(beam, catalog)), "repeat/": (recent, recent_items)}
    if popular := catalog.popular_items(max(ks)):
        rankings["popular/"] = catalog.popular_sids(max(ks)), popular
    return {
        f"{system}{unit}{name}@{k}": value
        for system, (sids, items) in rankings.items()
        for unit, ranked, targets in (("", sids, case.targets), ("item_", items, case.target_items))
        for k in ks
        for name, value in _at(k, ranked, targets)
    }


def rank_aware_reward(own: Sid | None, ranked: list[Sid], targets: Sequence[Sid]) -> float:
    """MiniOneRec's ranking reward: 1 for a target, and a penalty for a miss in a list that holds one.

    The penalty is the place's share of the list's NDCG discounts, so a confident miss costs the most.
    """
    if own in targets:
        return 1.0
    if own is None or own not in ranked or set(targets).isdisjoint(ranked):
        return 0.0
    return -_gain([ranked.index(own)]) / _gain(range(len(ranked)))


def _items(sids: list[Sid], catalog: Catalog) -> list[str]:
    return [(catalog.items_of(sid) or [""])[0] for sid in sids]


def _at(k: int, ranked: Sequence[Hashable], targets: Sequence[Hashable]) -> Iterator[tuple[str, float]]:
    top, wanted = ranked[:k], set(targets)
    places = [top.index(target) for target in wanted if target in top]
    yield "pass", bool(places)
    yield "position1_pass", targets[0] in top
    yield "recall", len(places) / len(wanted)
    yield "ndcg", _gain(sorted(places)) / _gain(range(min(k, len(wanted))))


def _gain(places: Iterable[int]) -> float:
    return sum(1 / log2(place + 2) for place in places)
