"""Rewrites the notation that math-verify would misread."""

import re

from rollgym.envs.math.answers import balanced

_LONGEST = 1000
_GAP = r"(?:\s|~|\\[ ,;:!]|\\q?quad)"
_TEXT = r"\\(?:text[a-z]{0,6}|mbox|math(?:rm|bf|it))\s*"
_WORDS = re.compile(rf"{_TEXT}\{{([^{{}}]*)\}}")
_CONSTANT = re.compile(r"\\mathrm\s*\{([ei])\}")
_SPACED_I = re.compile(r"(?<=\d) +i\b")
# This and _UNITS also match a run that leads nowhere, so that it is not tried again from each of its parts.
_CONJUNCTION = re.compile(rf"(?P<hit>,?{_GAP}*+{_TEXT}\{{[\s,]*(?:or|and)\s*\}})|{_GAP}++")
_UNIT = rf"{_WORDS.pattern}(?:\^\d|\^\{{-?\d\}})?"
_JOIN = rf"(?:{_GAP}|/|\\cdot)"
_UNITS = re.compile(
    rf"(?<=[0-9a-zA-Z)\]}}%])(?:(?P<hit>(?:{_JOIN}*+{_UNIT})++)(?!\s*[a-zA-Z(])|(?:{_JOIN}|{_UNIT})++)"
)
_HEDGE = re.compile(r"(?<!\^)\d|\b(?:or|not)\b")
_LISTED_WORDS = re.compile(rf"(?<!\\)[,;]{_GAP}*{_TEXT}")
_GROUPED = re.compile(rf"-?[1-9]\d{{0,2}}(?:{_GAP}\d{{3}})+(?:\.\d+)?")
_SIDE_BY_SIDE = re.compile(rf"(?:^|=){_GAP}*-?[\d.]+{_GAP}+\d")


def bare(answer: str) -> str:
    """Without emphasis, the delimiters of a formula, a currency or a full stop."""
    answer = answer.strip().removesuffix(".")
    for opening, closing in (("**", "**"), ("\\(", "\\)"), ("\\[", "\\]")):
        if answer.startswith(opening) and answer.endswith(closing):
            answer = answer[2:-2]
    return answer.replace("\\$", "").replace("$", "").strip().removesuffix(" dollars")


def readable(answer: str) -> str | None:
    """None if the answer can only be compared as text."""
    if len(answer) > _LONGEST or not balanced(answer):
        return None
    answer = _SPACED_I.sub("i", _CONSTANT.sub(r" \1", " ".join(answer.split())))
    # math-verify takes everything from the first \text to a final brace for a unit, other values included.
    if "=" in answer or not _WORDS.match(answer):
        answer = _CONJUNCTION.sub(lambda match: "," if match["hit"] else match[0], answer)
        units = " ".join(_WORDS.findall("".join(unit["hit"] or "" for unit in _UNITS.finditer(answer))))
        if _HEDGE.search(units) or _LISTED_WORDS.search(answer):
            return None
        answer = _UNITS.sub(lambda match: " " if match["hit"] else match[0], answer).strip()
    if _GROUPED.fullmatch(answer):
        return re.sub(_GAP, "", answer)
    # It would add them up, as the parts of a mixed number.
    return None if _SIDE_BY_SIDE.search(answer) else answer
