"""Where in training an episode belongs. verl does not tell a loop, so our managers add it to the rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

SPLIT, STEP, SAMPLE = "rollgym_split", "rollgym_step", "rollgym_sample"
#: The split of a row that verl adds for its own ends, such as to fill a worker's share of a validation.
SPARE = "spare"


class Place(NamedTuple):
    split: str
    #: None under the legacy worker without our manager.
    step: int | None
    sample: int
    #: Whether the worker is V1's.
    v1: bool
    #: Whether the trainer has one of our managers.
    managed: bool

    @property
    def weight_version(self) -> int:
        """That of the weights which were being served when the episode began."""
        return max(0, (self.step or 0) - (self.split == "train"))


def place_of(row: Mapping[str, Any], sampling: Mapping[str, Any], rollout: Any) -> Place:
    split = str(row.get(SPLIT) or _inferred_split(row, sampling, rollout))
    step = row.get(STEP, row.get("global_steps"))
    # verl's own legacy manager numbers the rows as their `priority`, and a group's rows are adjacent.
    group_size = rollout.n if split == "train" else rollout.val_kwargs.n
    sample = row.get(SAMPLE, row.get("session_id", row.get("priority", 0) % group_size))
    return Place(split, None if step is None else int(step), int(sample), "session_id" in row, SPLIT in row)


def _inferred_split(row: Mapping[str, Any], sampling: Mapping[str, Any], rollout: Any) -> str:
    """Validation has its own sampling settings."""
    names = ("temperature", "top_p", "top_k")
    training, validation = (
        all(sampling.get(name) == settings[name] for name in names)
        for settings in (rollout, rollout.val_kwargs)
    )
    if training == validation:
        training = (row.get("extra_info") or {}).get("split", "train") == "train"
    return "train" if training else "validation"
