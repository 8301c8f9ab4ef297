"""Reads the files that map items to semantic IDs, or to titles."""

from collections.abc import Iterator, Mapping
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from rollgym.data.columns import find, pick, to_name, unpack
from rollgym.data.decimal_marks import may_mark_thousands
from rollgym.data.rows import read_rows
from rollgym.envs.recsys.sids import ONEREC_CODES
from rollgym.errors import InputError

_ITEM = ("pid", "iid", "item_id", "item", "id")
_SID = ("sid", "item_sid", "semantic_id", "codes")
_TITLE = ("title", "item_title", "name", "dense_caption", "caption")
# An object with more keys is no row of a table, and not worth searching for columns.
_MOST_COLUMNS = 1000


class CatalogEntry(NamedTuple):
    item: str
    #: Text, a list of tokens, or a list of codes.
    sid: Any
    popularity: float = 0.0


def item_name(value: Any) -> str:
    """A column with gaps is saved to CSV as 12.0, which must still match the 12 of another file."""
    name = to_name(value)
    return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name


def read_entries(path: Path) -> Iterator[CatalogEntry]:
    """From rows of (item, sid), from {item: sid}, or from OpenOneRec's {packed sid: items}."""
    names: list[str] = []
    keys: list[str | None] = [None] * 3
    for row in read_rows(path):
        fields = row.fields
        if list(fields) != names:
            names = list(fields)
            columns = dict.fromkeys(names if len(names) < _MOST_COLUMNS else (), True)
            keys = [find(columns, wanted) for wanted in (_ITEM, _SID, ("count", "popularity"))]
        item, sid, count = keys
        try:
            if item and sid:
                popularity = fields[count] if count else None
                if row.decimal_commas and may_mark_thousands(popularity):
                    raise ValueError(f"the count {popularity} may have a thousands mark; write plain digits")
                yield CatalogEntry(item_name(fields[item]), unpack(fields[sid]), _count(popularity))
            elif item or sid:
                raise ValueError(f"it needs one of {', '.join(_ITEM)} and one of {', '.join(_SID)}")
            else:
                yield from _mapped(fields)
        except (ValueError, TypeError) as error:
            raise InputError(f"{row.location}: not a catalogue entry: {error}") from None


def _mapped(mapping: Mapping[str, Any]) -> Iterator[CatalogEntry]:
    for key, value in mapping.items():
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            yield CatalogEntry(key, value)
            continue
        first, rest = divmod(int(key), ONEREC_CODES**2)
        codes = [first, *divmod(rest, ONEREC_CODES)]
        for listed in value:
            if not isinstance(listed, dict) or (item := listed.get("pid", listed.get("iid"))) is None:
                raise ValueError(f"an item under {key} has no `pid` or `iid`")
            yield CatalogEntry(item_name(item), codes, _count(listed.get("count")))


def _count(value: Any) -> float:
    count = float(value or 0)
    return 0.0 if isnan(count) else count  # NaN is how a table stores a gap


def read_titles(path: Path) -> dict[str, str]:
    """From rows of (item, title), or from {item: {title}}."""
    titles: dict[str, str] = {}
    for row in read_rows(path):
        item = pick(row.fields, _ITEM) if len(row.fields) < _MOST_COLUMNS else None
        described = row.fields if item is None else {item_name(item): row.fields}
        for name, about in described.items():
            title = pick(about, _TITLE) if isinstance(about, Mapping) else about
            if title:
                titles[name] = " ".join(str(title).split())
    if not titles:
        raise InputError(f"{path}: no item has a title under one of {', '.join(_TITLE)}")
    return titles
