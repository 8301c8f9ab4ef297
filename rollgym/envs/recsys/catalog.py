"""The items that exist, their semantic IDs, and how popular they are."""

from array import array
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollgym.core.choices import Choices, Trie
from rollgym.envs.recsys.catalog_files import CatalogEntry, read_entries
from rollgym.envs.recsys.sids import ONEREC, Sid, SidFormat, delimiters_in, sid_format_of
from rollgym.errors import InputError

_LARGEST_CODE = 10**9
# Every member of a group looks up the whole group's SIDs.
_REMEMBERED_SIDS = 1 << 14
_ANY_SPELLING = "<a_1><b_2>…, <s_a_1><s_b_2>…, <item_a_1><item_b_2>… or a list of codes"


class Catalog:
    """Several items may share a SID. It then stands for the most popular, or else the first listed."""

    def __init__(self, entries: Iterable[CatalogEntry], counts: Mapping[str, int] | None = None) -> None:
        """`counts` replaces the entries' popularity."""
        self._items: list[str] = []
        codes, popularity = array("i"), array("d")
        reader = None
        for item, sid, count in entries:
            try:
                reader = reader or _CodeReader(sid)
                codes.extend(reader.codes(sid))
            except (ValueError, TypeError, KeyError):
                expected = reader.sid_format if reader else _ANY_SPELLING
                raise InputError(f"item {item} has the SID {sid!r:.80}; expected {expected}") from None
            self._items.append(item)
            popularity.append(count if counts is None else counts.get(item, 0))
        if reader is None:
            raise InputError("the catalogue has no items")
        self.sid_format = reader.sid_format
        self._codes = np.array(codes, np.int32).reshape(len(self._items), -1)
        self._popularity = np.array(popularity)
        self._trie = Trie(self._codes, ties=-self._popularity)
        self._items_of = lru_cache(_REMEMBERED_SIDS)(self._find_items)
        self._rows = {item: row for row, item in enumerate(self._items)}
        if len(self._rows) < len(self._items):
            for row, item in enumerate(self._items):
                if self._sid_at(row) != self.sid_of(item):
                    raise InputError(f"item {item} is listed twice, with different SIDs")

    @classmethod
    def read(cls, path: Path, counts: Mapping[str, int] | None = None) -> "Catalog":
        try:
            return cls(read_entries(path), counts)
        except InputError as error:
            raise InputError(error if str(error).startswith(str(path)) else f"{path}: {error}") from None

    def __len__(self) -> int:
        return len(self._rows)

    def sid_of(self, item: str) -> Sid | None:
        return self._sid_at(self._rows[item]) if item in self._rows else None

    def items_of(self, sid: Sid) -> list[str]:
        """The most popular first. Empty if the SID names no item."""
        return list(self._items_of(sid))

    def _find_items(self, sid: Sid) -> list[str]:
        if not all(len(code) < 10 and str(int(code)) == code for code in sid):
            return []
        rows = self._trie.order[self._trie.span(list(map(int, sid)))]
        return [self._items[row] for row in rows]

    def popular_items(self, count: int) -> list[str]:
        """The most popular first. Empty where nothing is known of popularity."""
        return [self._items[row] for row in self._item_ranking[:count]]

    def popular_sids(self, count: int) -> list[Sid]:
        """As `popular_items`, with the counts of a SID's items added up."""
        return [self._sid_at(row) for row in self._sid_ranking[:count]]

    @cached_property
    def _item_ranking(self) -> NDArray[np.intp]:
        return _largest_first(self._popularity)

    @cached_property
    def _sid_ranking(self) -> NDArray[np.intp]:
        table = self._trie.table
        starts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(1)])
        totals = np.add.reduceat(self._popularity[self._trie.order], starts)
        rows: NDArray[np.intp] = self._trie.order[starts[_largest_first(totals)]]
        return rows

    @cached_property
    def choices(self) -> Choices:
        markers: list[str] = []
        table = np.empty_like(self._codes)
        for level, column in enumerate(self._codes.T):
            codes, places = np.unique(column, return_inverse=True)
            table[:, level] = places + len(markers)
            markers += [self.sid_format.token(level, code) for code in codes.tolist()]
        return Choices(markers, table)

    def _sid_at(self, row: int) -> Sid:
        return tuple(map(str, self._codes[row].tolist()))


def _largest_first(counts: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 0)]


class _CodeReader:
    """Takes its spelling from the first SID, and holds the rest to it. Bare codes are OpenOneRec's."""

    def __init__(self, first: Any) -> None:
        if isinstance(first, list) and 0 < len(first) <= len(ascii_lowercase) and isinstance(first[0], int):
            self.sid_format = SidFormat(ONEREC.stem, len(first))
        elif sid_format := sid_format_of("".join(first)):
            self.sid_format = sid_format
        else:
            raise ValueError

    def codes(self, sid: Any) -> list[int]:
        if isinstance(sid, list) and sid and isinstance(sid[0], int):
            if len(sid) != self.sid_format.levels or not 0 <= min(sid) <= max(sid) < _LARGEST_CODE:
                raise ValueError
            return sid
        text = "".join(sid).strip()
        begin, end = delimiters_in(text) or self.sid_format.delimiters
        match = self.sid_format.pattern.fullmatch(text.removeprefix(begin).removesuffix(end))
        if match is None or "_0" in match[0].replace("_0>", ""):
            raise ValueError
        if max(codes := list(map(int, match.groups()))) >= _LARGEST_CODE:
            raise ValueError
        return codes
