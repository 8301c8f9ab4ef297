"""Where in training an episode belongs. verl does not tell a loop, so our managers add it to the rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

SPLIT, STEP, SAMPLE = "rollgym_split", "rollgym_step", "rollgym_sample"
#: The split of a row that verl adds for its own ends, such as to fill a worker's share of a validation.
SPARE = "spare"


class Place(NamedTuple):
    split: str
    step: int
    sample: int
    #: Whether the worker is V1's.
    v1: bool

    @property
    def weight_version(self) -> int:
        """That of the weights which were being served when the episode began."""
        return max(0, self.step - (self.split == "train"))


def place_of(row: Mapping[str, Any]) -> Place:
    v1 = "session_id" in row
    step, sample = (row["global_steps"], row["session_id"]) if v1 else (row[STEP], row[SAMPLE])
    return Place(str(row[SPLIT]), int(step), int(sample), v1)
