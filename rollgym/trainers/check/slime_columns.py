"""Finds the columns that slime would drop, since it keeps only a prompt, a label and the metadata."""

from collections.abc import Mapping
from typing import Any

from rollgym.data.columns import ANSWER, PROMPT, QUESTION, SOURCE, find, is_blank, plain_name

#: slime's flags name one column of each kind for a file. We cannot see them, and take the likeliest.
_KEPT = ((*PROMPT, *QUESTION, "input"), ANSWER, ("metadata", "extra_info"))


class SlimeColumns:
    """The columns of one file."""

    def __init__(self) -> None:
        #: Whether each column has a value that its row's metadata does not repeat.
        self._has_own_value: dict[str, bool] = {}

    def add(self, row: Mapping[str, Any]) -> None:
        metadata = row.get("metadata") or row.get("extra_info")
        repeated = metadata if isinstance(metadata, Mapping) else {}
        for name, value in row.items():
            if not is_blank(value):
                is_own = is_blank(repeated.get(name))
                self._has_own_value[name] = self._has_own_value.get(name, False) or is_own

    def warning(self) -> str | None:
        names = {name: name for name in self._has_own_value}
        kept = [name for kind in _KEPT if (name := find(names, kind))]
        dropped = [
            name
            for name, is_own in self._has_own_value.items()
            # The adapter reads the file once more for a row's source.
            if is_own and name not in kept and plain_name(name) not in SOURCE
        ]
        if not dropped:
            return None
        return (
            f"slime will drop the columns {dropped}, if its flags name {kept}. The rows were checked with "
            "them, and may fail or be graded differently without. Move those that the environment reads "
            "into the metadata column"
        )
