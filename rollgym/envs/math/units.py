"""Separates a value from the currency before it and the unit or noun after it."""

import re
from fractions import Fraction

from msgspec import Struct

from rollgym.envs.math import questions, words
from rollgym.envs.math.notation import DOLLAR, TEXT

_CURRENCY = f"[{DOLLAR}€£¥₹₩¢]"
_PREFIX = re.compile(rf"(-?) ?(?:{TEXT}?US ?(?={DOLLAR}))?({_CURRENCY}|{TEXT}?(?:USD|EUR|GBP|INR|Rs)\b)\.? ?")
_WORD = rf"{TEXT}?[^\W\d_]++(?:'{TEXT}?s)?|[°%]|{_CURRENCY}|\\(?:mu|Omega)(?= ?{TEXT}|$)"
_START = re.compile(rf"(?<=[\w)}}\]!])(?<!\\)(?P<gap> ?\(?| ?/ ?(?={TEXT}))(?P<word>{_WORD})")
_TAIL = re.compile(rf"(?:{_WORD}|\^\{{-?\d\}}|\\cdot|[ /().-])++")
_PART = re.compile(rf"\\cdot|{_WORD}|\^\{{-?[23]\}}")
_MERIDIEM = re.compile(rf"(?<=\d) ?{TEXT}?([ap])\. ?{TEXT}?m\.?$", re.I)
_ENDS_IN_VALUE = re.compile(r"(?:[\d)}\]!]|\\pi)$")
_LONGEST = 120
_SYNONYMS = {"%": "percent", "^{2}": "square", "^{3}": "cubic", "\\Omega": "ohm", f"{TEXT}A": "amp"}
# Nouns that are also fractions. They count as nouns where the question has them.
_COINS_AND_PARTS = ("quarter", "half", "halve")


class Unit(Struct, frozen=True):
    """What stood around a value: units of measure, other nouns, and a word such as million."""

    measures: frozenset[str] = frozenset()
    nouns: frozenset[str] = frozenset()
    scale_word: str = ""

    @property
    def scale(self) -> Fraction:
        return words.SCALES.get(self.scale_word, Fraction(1))

    def conflicts_with(self, other: "Unit") -> bool:
        """A unit may be left out, but two that are given must agree."""
        nouns_agree = self.nouns <= other.nouns or other.nouns <= self.nouns
        return not nouns_agree or bool(self.measures and other.measures and self.measures != other.measures)


def split_unit(text: str, question: str) -> tuple[str, Unit] | None:
    """The value's text and its unit. None if it has none, or if the words after it may change it."""
    parts = []
    if currency := _PREFIX.match(text):
        text = currency[1] + text[currency.end() :]
        parts.append(currency[2])
    text = _MERIDIEM.sub(rf" {TEXT}\1m", text)
    text = re.sub(rf"o'{TEXT}?clock$", "oclock", text)
    position = max(len(text) - _LONGEST, 0)
    while start := _START.search(text, position):
        value, tail = text[: start.start()], text[start.start() :]
        # In 2 (m - n), the m is no unit.
        is_product = len(start["word"]) == 1 and re.match(r" \([a-zA-Z](?![)^]|/[a-z]+\))", tail)
        starts_unit = not is_product and _starts_unit(value, start["gap"], start["word"], tail, question)
        if starts_unit and _TAIL.fullmatch(tail):
            if words.states_a_condition(tail.replace(TEXT, "")):
                return None
            text = value
            parts += _PART.findall(re.sub(rf"per {TEXT}?cent\b|pct\b", "percent", tail))
            break
        position = start.end()
    unit = _unit(parts, question) if parts and text else None
    return (text.strip(), unit) if unit else None


def _starts_unit(value: str, gap: str, word: str, tail: str, question: str) -> bool:
    name = word.removeprefix(TEXT)
    if name == "°":
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)|°", value)
    if not name[0].isalpha():
        return name not in value and (name != "\\Omega" or bool(gap))
    if word.startswith(TEXT):
        # An upright x, e or i is still a variable or a constant.
        # And k and M may mean thousands and millions.
        is_unit = len(name) > 1 or name in "AHT" or (name not in "kM" and bool(words.measures(name)))
        return is_unit and TEXT not in value and not re.search(r"\\(?!pi$)[a-zA-Z]+$", value)
    if not _ENDS_IN_VALUE.search(value):
        return False
    if words.measures(name):
        if len(name) == 1:
            is_marked_off = (gap == " (" and name != "k") or tail.startswith(" m/s")
            return is_marked_off or questions.makes_a_unit_of(question, name)
        # With no space, 3mg and 2am are products.
        return bool(gap) or len(name) > 2 or name in "cm mm km kg ft lb oz" or ":" in value
    return words.is_noun(name) and (bool(gap) or not name.isascii())


def _unit(parts: list[str], question: str) -> Unit | None:
    measures: set[str] = set()
    nouns: set[str] = set()
    scale_word = ""
    for part in parts:
        word = _SYNONYMS.get(part, part.removeprefix(TEXT)).lower()
        stem = words.singular(word)
        if word in ("\\cdot", "per", "a", "an", "of", "the") and (measures or nouns or scale_word):
            continue
        if stem in words.SCALES:
            if scale_word:
                return None
            scale_word = stem
        elif _changes_the_value(word, question, after_unit=bool(measures or nouns)):
            return None
        elif named := words.measures(word):
            measures.update(named)
        elif len(word) == 1 and word.isascii() and not part.startswith(TEXT):
            return None
        else:
            nouns.add(stem)
    if measures & {"c", "f"}:
        measures.discard("degree")
    return Unit(frozenset(measures), frozenset(nouns), scale_word)


def _changes_the_value(word: str, question: str, after_unit: bool) -> bool:
    if word in ("squared", "cubed"):
        return not after_unit
    stem = words.singular(word)
    if stem in _COINS_AND_PARTS and stem in question.lower():
        return False
    return words.changes_a_number(word)
