"""Scores a beam as a ranked list, beside two baselines that need no model."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import log2

from rollgym.envs.recsys.case import Case
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import Sid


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
