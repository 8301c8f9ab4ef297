"""A closed set of outputs, such as a catalogue's semantic IDs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

Table = NDArray[np.int32]
GroupDraw = Literal["beam", "sample"]
# Beams keep coming back to the same likely prefixes.
_REMEMBERED_PREFIXES = 1 << 14


class Choices(NamedTuple):
    """A closed set of outputs, to which a turn can be constrained."""

    #: The texts that the outputs are made of. Each must be one token.
    markers: Sequence[str]
    #: A row for each output, which holds indexes into `markers`.
    table: Table


@dataclass(frozen=True)
class DistinctGroup:
    """A group of episodes that share their start, and then each take a different choice.

    The start is all that comes before their first turn with choices.

    Ask one engine for the samples 0 to `size - 1` with the same `group_seed`, in any order or all at once.
    An abort returns all the waiting members, which then resume the one start. A failed member's retry gets
    the same choice. Asking again for a finished member begins a new group, and so does asking for a member
    of a forgotten group: an engine remembers the last 1,024 unfinished ones.
    """

    #: How many episodes a group has.
    size: int
    #: `beam` takes the best choices of a beam search, and `sample` samples them without replacement.
    draw: GroupDraw = "beam"


class Trie:
    """Rows of equal length, sorted so that those with a common prefix lie together."""

    def __init__(self, table: Table, ties: NDArray[np.float64] | None = None) -> None:
        """Equal rows are put in the order of `ties`."""
        keys = [*([] if ties is None else [ties]), *table.T[::-1]]
        #: For each sorted row, its place in the table given.
        self.order = np.lexsort(keys)
        self.table: Table = np.asfortranarray(table[self.order], dtype=np.int32)
        self.depth: int = table.shape[1]
        self._first = self._distinct(0, slice(None))
        self._following: LRUCache[tuple[int, ...], tuple[int, ...]] = LRUCache(_REMEMBERED_PREFIXES)

    def span(self, prefix: Sequence[int]) -> slice:
        """The sorted rows that start with `prefix`."""
        start, end = 0, len(self.table)
        for level, value in enumerate(prefix):
            # As int32, or NumPy would convert the whole column to compare it.
            bounds = np.array([value, value + 1], np.int32)
            start, end = (start + self.table[start:end, level].searchsorted(bounds)).tolist()
        return slice(start, end)

    def following(self, prefix: Sequence[int]) -> tuple[int, ...]:
        """What may come after `prefix`, in ascending order."""
        if len(prefix) >= self.depth:
            return ()
        if not prefix:
            return self._first
        key = tuple(prefix)
        if (tokens := self._following.get(key)) is None:
            tokens = self._following[key] = self._distinct(len(prefix), self.span(prefix))
        return tokens

    def count_distinct(self) -> int:
        """How many different rows there are."""
        return len(self.table) - int((self.table[1:] == self.table[:-1]).all(axis=1).sum())

    def _distinct(self, level: int, rows: slice) -> tuple[int, ...]:
        return tuple(np.unique(self.table[rows, level]).tolist())
