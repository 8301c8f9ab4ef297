"""Compares stretches of a template's output piece by piece, and turns them into patterns.

A piece is a marker such as `<tool_call>` or `[ARGS]`, a word, or one other character. White space is none.
"""

import re

from rollgym.core.text import shared_start

# What the stand-in conversations hold, so that it can be found in their renders.
QUESTION, THOUGHT, TEXT = "zqquestion", "zqthought", "zqtext"
NAME, OTHER_NAME = "zqnamea", "zqnameb"
KEY, OTHER_KEY = "zqkeya", "zqkeyb"
VALUE, OTHER_VALUE = "zqvaluea", "zqvalueb"
NUMBER, OTHER_NUMBER = 7310001, 7310002

#: A tool's name, or an argument's.
WORD = r"[\w.-]{1,128}+"
CALL_ID = r"[\w.:-]{1,128}+"
MARKER = re.compile(r"<[^<>\n]{1,48}>|\[/?[A-Z][A-Z_]+\]")
_PIECE = re.compile(rf"{MARKER.pattern}|\w+|\S")
_VARYING = re.compile(rf"{NAME}|{OTHER_NAME}|(call\d{{5}})|(?<![A-Za-z\d])(\d+)(?![A-Za-z\d])")

Pieces = list[str]


def call_id(number: int) -> str:
    """Nine letters and digits, which is what Mistral's templates insist on."""
    return f"call{number % 100_000:05}"


def pieces(text: str) -> Pieces:
    return _PIECE.findall(text)


def shared_end(first: Pieces, second: Pieces) -> int:
    return shared_start(first[::-1], second[::-1])


def drop(text: str, count: int) -> str:
    """The text after its first `count` pieces."""
    return text[list(_PIECE.finditer(text))[count - 1].end() :] if count else text


def after_shared_start(text: str, other: str) -> str:
    return drop(text, shared_start(pieces(text), pieces(other)))


def pattern(some: Pieces, variant: Pieces | None = None) -> str:
    """Matches these pieces with any spacing, and with any name, id or counter where they have one.

    Where `variant` has another piece, as for a value of another type, any such piece matches.
    """
    parts = []
    for piece, other in zip(some, variant or some, strict=True):
        if piece != other:
            parts.append(f"(?:{MARKER.pattern}|{WORD})")
        else:
            parts.append(_VARYING.sub(_wildcard, re.escape(piece)))
    return r"\s*+".join(parts)


def spaced(*patterns: str) -> re.Pattern[str]:
    """The patterns one after another, with any white space before each."""
    return re.compile("".join(rf"\s*+{part}" for part in patterns if part))


def _wildcard(varying: re.Match[str]) -> str:
    if varying[2]:
        return r"\d{1,9}+"
    return CALL_ID if varying[1] else WORD
