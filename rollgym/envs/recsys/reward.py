"""Scores the SIDs that the policy wrote."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from math import log2
from statistics import fmean
from typing import Literal

from rollgym.core.text import shared_start
from rollgym.envs.recsys.case import RecCase
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import Sid

Preset = Literal["openonerec", "openonerec-135"]
#: What each preset trains on.
REWARDS = {None: "prefix_credit", "openonerec": "pass_at_1", "openonerec-135": "partial_hit_reward"}
ONEREC_NAMES = ("format_reward", "partial_hit_reward", "hit_reward", "pass_rate", "pass_at_1")
OWN_NAMES = ("prefix_credit", "exact", "valid", "copied", "target_in_thought", "sids")
_BLANKS = dict.fromkeys(map(ord, " \n\r\t"))
RANK_AWARE = "rank_aware"


def own_metrics(whole: str, reply: str, case: RecCase, catalog: Catalog | None) -> dict[str, float]:
    """Means over distinct SIDs, so that a list never earns more than its best entry would alone."""
    sids = list(dict.fromkeys(case.sid_format.find(reply)))
    real = [catalog is None or bool(catalog.items_of(sid)) for sid in sids]
    depths = [_depth(sid, case.targets) * is_real for sid, is_real in zip(sids, real, strict=True)]
    levels, history = case.sid_format.levels, set(case.history)
    quoted = case.sid_format.find(whole.removesuffix(reply))
    return {
        "prefix_credit": _mean([max(0, 2 * depth - 1) / (2 * levels - 1) for depth in depths]),
        "exact": _mean([depth == levels for depth in depths]),
        **{f"level_{n}": _mean([depth >= n for depth in depths]) for n in range(1, levels + 1)},
        "valid": _mean(real),
        "copied": _mean([sid in history for sid in sids]),
        "target_in_thought": not set(quoted).isdisjoint(case.targets),
        "sids": len(sids),
    }


def onerec_metrics(whole: str, reply: str, case: RecCase, preset: Preset | None) -> dict[str, float]:
    """OpenOneRec's five. A preset also takes over its way of telling where the thought ends."""
    before, closed, after = whole.partition("</think>")
    if preset and closed and "<think>" in whole:
        reply = after
    elif preset:
        reply = "" if preset == "openonerec" else whole
    anywhere, answered, targets = case.sid_format.find(whole), case.sid_format.find(reply), set(case.targets)
    credit: Callable[[int], int] = (
        (lambda k: 2 * k - 1) if preset == "openonerec-135" else lambda k: 10 ** (k - 1)
    )
    thought = before.partition("<think>")[2] if closed else ""
    return {
        "format_reward": float(len(thought.translate(_BLANKS)) > 10),
        "partial_hit_reward": _mean([(k := _depth(sid, case.targets)) and credit(k) for sid in anywhere]),
        "hit_reward": len(targets.intersection(answered)) / max(len(answered), 1),
        "pass_rate": float(not targets.isdisjoint(anywhere)),
        "pass_at_1": float(not targets.isdisjoint(answered[:1])),
    }


def _depth(sid: Sid, targets: Sequence[Sid]) -> int:
    """The most leading levels that it shares with a target."""
    return max(shared_start(sid, target) for target in targets)


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else 0.0


def ranking_metrics(beam: list[Sid], case: RecCase, catalog: Catalog, ks: Sequence[int]) -> dict[str, float]:
    """Score a ranked list, beside two baselines that need no model."""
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
