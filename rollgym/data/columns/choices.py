"""Finds a multiple-choice row's options and golds among its columns."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollgym.data.columns.cells import golds_in, is_blank, plain, to_name, unpack
from rollgym.data.columns.names import CHOICE_GOLD, GOLD, OPTIONS, find, find_each, pick, plain_name
from rollgym.data.columns.options import Gold, Index, Options, parse_options

_OPTION_COLUMN = re.compile(r"(?:(option|choice|op|answer|ending)_?)?([a-z0-9])")
_NAMED_OPTION = re.compile(r"option|choice|op[a-z]$")


def with_flat_question(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """ARC's and CommonsenseQA's own files keep the options inside `question`."""
    key = find(row, ("question",))
    if key is None or (isinstance(row[key], str) and "stem" not in row[key]):
        return row
    match unpack(row[key]):
        case {"stem": str(stem), "choices": choices}:
            return {**row, key: stem, "choices": choices}
    return row


def options_of(row: Mapping[str, Any]) -> Options | None:
    for name in OPTIONS:
        if (key := find(row, (name,))) and (options := parse_options(unpack(plain(row[key])))):
            return options
    columns = option_columns(tuple(row))
    if len(columns) < 2:
        return None
    options = parse_options({letter: row[key] for letter, key in columns if not is_blank(row[key])})
    # Columns called A and B, or answer1 and answer2, could be anything, unless the answer names one of them.
    if options is None or all(_NAMED_OPTION.match(plain_name(key)) for _, key in columns):
        return options
    gold = to_name(pick(row, GOLD)).upper()
    are_words = len(columns) > 2 and all(re.search(r"[^\W\d]", text) for text in options.texts)
    is_index = are_words and gold.isdecimal() and int(gold[:9]) <= len(columns)
    return options if gold in options.labels or is_index else None


@lru_cache(256)
def option_columns(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The label and key of each column such as `A`, `option_a` or `ending0`, as far as they run in order."""
    found: dict[str, list[tuple[str, str]]] = {}
    for key in keys:
        if (name := _OPTION_COLUMN.fullmatch(plain_name(key))) and (name[1] or name[2].isalpha()):
            found.setdefault(name[1] or "", []).append((name[2].upper(), key))
    runs = []
    for columns in map(sorted, found.values()):
        first = columns[0][0] if columns[0][0] in "01" else "A"
        runs.append([column for at, column in enumerate(columns) if column[0] == chr(ord(first) + at)])
    return max(runs, key=len, default=[])


def golds_of(row: Mapping[str, Any], options: Options) -> list[Gold]:
    """Each column that gives the gold, in order of rank."""
    golds = []
    for name, key in find_each(row, GOLD).items():
        value = plain(row[key])
        # An option may look like a list, as the interval [1, 2] does.
        answers = [value] if value in options.texts else golds_in(value)
        if answers:
            golds.append(Gold(key, answers, CHOICE_GOLD.get(name, "any")))
    if len(golds) > 1 and plain_name(golds[0].column) == "label" and not options.named_at_all_by(golds[0]):
        return golds[1:]  # it labels something else, such as how hard the question is
    return golds


def index_of(row: Mapping[str, Any]) -> Index | None:
    """The row's gold, if it has options and the gold may be an index."""
    row = with_flat_question(row)
    options = options_of(row)
    golds = golds_of(row, options) if options else []
    return options.index_in(golds) if options and golds else None
