"""Reads the descriptions of a function's arguments from its docstring."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class Documentation(NamedTuple):
    #: The docstring without those descriptions.
    rest: str
    arguments: dict[str, str]


def split_docstring(function: Callable[..., Any]) -> Documentation:
    """It may be in Google's, NumPy's or Sphinx's style."""
    text = inspect.getdoc(function) or ""
    if "\n" not in text:
        return Documentation(text, {})
    import docstring_parser

    parsed, names = docstring_parser.parse(text), inspect.signature(function).parameters
    entries = [entry for entry in parsed.params if entry.arg_name in names and entry.description]
    if not entries:
        return Documentation(text, {})
    parsed.meta = [entry for entry in parsed.meta if entry not in entries]
    arguments = {entry.arg_name: " ".join(str(entry.description).split()) for entry in entries}
    return Documentation(docstring_parser.compose(parsed).strip(), arguments)
