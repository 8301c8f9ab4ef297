"""Keeps failed episodes out of verl's validation figures, and gives the range of the mean reward."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rollgym.trainers.outcome import range_metrics


def over_graded_episodes(
    process: Any,
    sources: Sequence[str],
    groups: Sequence[str],
    columns: Mapping[str, Sequence[Any]],
    **options: Any,
) -> Any:
    """Wraps verl's `process_validation_metrics`, which gives figures by source, column and name."""
    failed = [row for row, flag in enumerate(columns.get("failed", ())) if flag]
    if not failed:
        return process(sources, groups, columns, **options)
    rewards = list(columns["reward"])
    for row in failed:
        rewards[row] = None
    columns = {**columns, "reward": rewards}
    if expected := options.get("expected_acc_counts"):  # V1 gives an `acc` of 0 to each one that it misses
        options["expected_acc_counts"] = Counter(expected) - Counter((sources[r], groups[r]) for r in failed)
    figures = process(sources, groups, columns, **options)

    for source in {sources[row] for row in failed}:
        rows = [row for row, own in enumerate(sources) if own == source]
        mean = f"mean@{max(Counter(groups[row] for row in rows).values())}"
        # verl's own mean@n is over the prompts that have all n episodes.
        for name in figures[source].keys() & columns.keys():
            values = [columns[name][row] for row in rows]
            figures[source][name][mean] = fmean(value for value in values if value is not None)
        for name, value in range_metrics([rewards[row] for row in rows]).items():
            figures[source][name] = {mean: value}
    return figures
