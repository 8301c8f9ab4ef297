"""Reads the values of arguments: literals in JSON's or Python's spelling."""

import json
import re
from typing import Any

_MAX_DEPTH = 64
_SPACE = re.compile(r"\s*")
_BARE = re.compile(r"[\w.+-]+")
_STRING = re.compile(r"""("{3}|'{3}|"|')((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {same: same for same in "\\'\"/"}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}


class Malformed(Exception):
    """The model's call cannot be read. The message is for the model."""


def skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def read_literal(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """The value that starts here, and its end. `quote` is a marker around strings that have no escapes."""
    at = skip_space(text, at)
    if quote and text.startswith(quote, at):
        end = text.find(quote, at + len(quote))
        if end < 0:
            raise Malformed(f"a string has no closing {quote}")
        return text[at + len(quote) : end], end + len(quote)
    if text[at : at + 1] in _BRACKETS:
        return _read_collection(text, at, quote, depth + 1)
    if string := _STRING.match(text, at):
        unescaped = _ESCAPE.sub(_unescape, string[2])
        # JSON spells a rare character as two halves.
        return unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"), string.end()
    if bare := _BARE.match(text, at):
        try:
            return _PYTHON_CONSTANTS[bare[0]] if bare[0] in _PYTHON_CONSTANTS else json.loads(
                bare[0]
            ), bare.end()
        except ValueError:
            pass
    raise Malformed(f"expected a value, found {text[at : at + 20]!r}")


def read_word(text: str, at: int) -> tuple[str, int] | None:
    """The unquoted word or number that starts here, and its end."""
    bare = _BARE.match(text, at)
    return (bare[0], bare.end()) if bare else None


def _read_collection(text: str, at: int, quote: str, depth: int) -> tuple[Any, int]:
    if depth > _MAX_DEPTH:
        raise Malformed("the call is nested too deeply")
    closing = _BRACKETS[text[at]]
    keys, values = [], []
    at = skip_space(text, at + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            key, at = _read_key(text, at, quote, depth)
            keys.append(key)
        value, at = read_literal(text, at, quote, depth)
        values.append(value)
        at = skip_space(text, at)
        if text.startswith(",", at):
            at = skip_space(text, at + 1)
        elif not text.startswith(closing, at):
            raise Malformed(f"expected a comma or {closing}, found {text[at : at + 20]!r}")
    return dict(zip(keys, values, strict=True)) if closing == "}" else values, at + 1


def _read_key(text: str, at: int, quote: str, depth: int) -> tuple[str, int]:
    if text.startswith((quote or '"', '"', "'"), at):
        key, end = read_literal(text, at, quote, depth)
        end = skip_space(text, end)
    else:
        end = max(at, text.find(":", at, at + 256))
        key = text[at:end].strip()
    if not text.startswith(":", end):
        raise Malformed(f"expected a key and a colon, found {text[at : at + 20]!r}")
    return key, end + 1


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])
