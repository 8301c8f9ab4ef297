"""What both of verl's trainers must do about the episodes of a step that have nothing to train."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rollgym.errors import InputError, Unavailable
from rollgym.trainers.outcome import range_metrics

Statistics = Mapping[str, Any]
_BAD_STEPS = 3


class LostSteps:
    """Stops training that keeps losing half of its episodes or more, however the workers share the losses."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def count(self, episodes: Sequence[Statistics]) -> None:
        failed = _causes(episodes).total()
        self._in_a_row = self._in_a_row + 1 if failed and 2 * failed >= len(episodes) else 0
        if self._in_a_row >= _BAD_STEPS:
            raise Unavailable(
                f"half of the episodes or more failed in {_BAD_STEPS} steps in a row, and {failed} of "
                f"{len(episodes)} in the last: {_commonest_cause(episodes)}"
            )


def require_tokens(trained: Sequence[bool], episodes: Sequence[Statistics]) -> None:
    """verl cannot take a step with no token to train, and its own message would not say why there is none."""
    if any(trained) or not episodes:
        return
    if failed := _causes(episodes).total():
        raise Unavailable(
            f"this step has nothing to train, since {failed} of its {len(episodes)} episodes failed: "
            f"{_commonest_cause(episodes)}"
        )
    raise InputError(
        f"this step has nothing to train, since all {len(episodes)} episodes are masked or empty. "
        "Raise the limits, or let `shape` mask less."
    )


def rows_to_update(trained: Sequence[bool], worker_group: Any, role: str, mini_batch: int) -> list[int]:
    """All rows but those of the mini-batches with no token to train, whose loss would be 0 / 0.

    verl gives each data-parallel rank an equal run of rows, and a mini-batch is a slice of each run.
    """
    rows = range(len(trained))
    if all(trained):
        return list(rows)
    ranks = max(worker_group._query_dispatch_info(role)) + 1  # noqa: SLF001  (verl has no public way)
    mini_batch_of = [row % (len(rows) // ranks) // (mini_batch // ranks) for row in rows]
    kept = {mini_batch_of[row] for row in rows if trained[row]}
    return [row for row in rows if mini_batch_of[row] in kept]


def _causes(episodes: Sequence[Statistics]) -> Counter[str]:
    return Counter(episode["failure"] for episode in episodes if episode.get("failure"))


def _commonest_cause(episodes: Sequence[Statistics]) -> str:
    [(cause, _)] = _causes(episodes).most_common(1)
    return cause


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
