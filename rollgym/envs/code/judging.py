"""Reads what a row says about how a program is judged, and refuses what the grader cannot do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollgym.data.columns import pick, plain, plain_name, to_name, unpack
from rollgym.envs.code import source
from rollgym.envs.code.suite import Kind, Script
from rollgym.errors import InputError

# These say that there is a checker, or hold one whose arguments could come in any order.
_OTHER_CHECKERS = (
    *("special_judge", "specialjudge", "is_special_judge", "has_special_judge", "special_judge_code"),
    *("spj", "is_spj", "spj_code", "has_checker", "checker_code", "checker_source", "custom_checker"),
    *("output_checker", "output_validator", "judge_code", "custom_judge"),
)
_INTERACTIVE = ("interaction_format", "interactor", "interactor_code", "interactive", "is_interactive")
_STREAMS = ("input_mode", "output_mode", "io_mode", "input_file", "output_file", "input_from", "output_to")
_JUDGE_TYPES = ("judge_type", "checker_type")
_LABELS = (*_JUDGE_TYPES, "problem_type", "tags", "cf_tags", "raw_tags")
#: The columns that are read here.
JUDGING = ("checker", "generated_checker", *_OTHER_CHECKERS, *_INTERACTIVE, *_STREAMS, *_LABELS)

_UNSET = frozenset(("", "0", "false", "no", "none", "null", "nan", "[]", "{}"))
_STANDARD = re.compile(r"std|standard|console|call|function|стандартн")
_PLAIN_COMPARISONS = ("default", "standard", "exact", "diff")
_SPECIAL_JUDGE = re.compile(r"special[ _-]?judge|spj|custom[ _-]?checker")


def read_checker(row: Mapping[str, Any], kind: Kind) -> str | Script | None:
    """The row's checker, if it has one."""
    if kind != "asserts":  # those say for themselves how the solution is used
        _refuse_other_channels(row)
    checker: str | Script | None
    function: str | None = pick(row, ("checker",))
    if function in _PLAIN_COMPARISONS:
        function = None
    if function:
        checker = source.valid_checker(function)
    elif keys := _set_columns(row, ("generated_checker",)):
        checker = _generated(row[keys[0]])
    else:
        _refuse_other_checkers(row)
        return function  # a false value is part of the digest by which stored runs know the task
    if kind == "asserts":
        raise InputError("the row has a checker, but its tests are asserts, which use none; remove it")
    if kind == "call" and isinstance(checker, Script):
        raise InputError(
            "`generated_checker` judges what a program prints, but the tests call a function; "
            "give a `checker` that defines check(input, expected, output)"
        )
    return checker


def _generated(cell: Any) -> str | Script:
    """A script, unless it only defines `check`. A script may well have a helper of that name."""
    text = str(cell)
    if not source.compiles(text):
        raise InputError(f"`generated_checker` does not compile as Python 3; mend it: {text!r:.60}")
    if "check" in source.defined(text) and not re.search(r"argv|argparse|__main__|\.txt", text):
        return text
    return Script(text)


def _refuse_other_channels(row: Mapping[str, Any]) -> None:
    labelled = [key for key, label in _labels(row, _LABELS) if label == "interactive"]
    if keys := _set_columns(row, _INTERACTIVE) + labelled:
        key = keys[0]
        raise InputError(
            f"`{key}` marks an interactive problem ({row[key]!r:.60}), and a program's input cannot depend "
            "on its output here. Leave out such rows"
        )
    for key in _set_columns(row, _STREAMS):
        if not _STANDARD.match(to_name(row[key]).lower()):
            raise InputError(
                f"`{key}` is {row[key]!r:.60}, but programs use standard input and output here. Leave out "
                "such rows; or, if the statement names no file, remove the column"
            )


def _refuse_other_checkers(row: Mapping[str, Any]) -> None:
    labelled = [key for key, label in _labels(row, _LABELS) if _SPECIAL_JUDGE.fullmatch(label)]
    labelled += [
        key for key, label in _labels(row, _JUDGE_TYPES) if label in ("special", "custom", "checker")
    ]
    if keys := _set_columns(row, _OTHER_CHECKERS) + labelled:
        key = keys[0]
        raise InputError(
            f"`{key}` says that a checker judges the output ({row[key]!r:.60}), and the row has none that "
            "can be run, so a right program could earn 0. Leave out such rows, or give each a `checker`: "
            "Python source that defines check(input, expected, output)"
        )


def _set_columns(row: Mapping[str, Any], names: tuple[str, ...]) -> list[str]:
    keys = (key for key in row if plain_name(key) in names)
    return [key for key in keys if to_name(plain(row[key])).lower() not in _UNSET]


def _labels(row: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for key in _set_columns(row, names):
        cell = unpack(plain(row[key]))
        yield from ((key, to_name(item).lower()) for item in (cell if isinstance(cell, list) else [cell]))
