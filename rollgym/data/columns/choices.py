"""Finds a multiple-choice row's options and golds among its columns."""

from collections.abc import Mapping
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from rollgym.data.columns.cells import golds_in, is_blank, plain, to_name, unpack
from rollgym.data.columns.names import CHOICE_GOLD, GOLD, OPTIONS, find, find_each, pick, plain_name
from rollgym.data.columns.options import Gold, Index, Options, parse_options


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
    # Columns called A and B could be anything, unless the answer names one of them.
    are_named_options = all(len(plain_name(key)) > 1 for _, key in columns)
    if options and (are_named_options or to_name(pick(row, GOLD)).upper() in options.labels):
        return options
    return None


@lru_cache(256)
def option_columns(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The letter and key of each column such as `A` or `option_a`."""
    found = []
    for key in keys:
        letter = plain_name(key).removeprefix("option_").removeprefix("choice_").upper()
        if len(letter) == 1 and letter in ascii_uppercase:
            found.append((letter, key))
    in_order = enumerate(sorted(found))
    return [(letter, key) for position, (letter, key) in in_order if letter == chr(ord("A") + position)]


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
