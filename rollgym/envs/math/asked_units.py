"""Checks an answer's unit against the question, for a gold that has none."""

import re
from functools import lru_cache

from rollgym.envs.math import words
from rollgym.envs.math.units import Unit

# Units that measure the same kind of thing. A pound is both a weight and a currency.
_KINDS = [
    frozenset(kind.split())
    for kind in (
        "nm mm cm m km in ft yd mi",
        "acre ha",
        "mg g kg lb oz ton",
        "ml l gal qt pt",
        "ms s min h day week month year",
        "dollar cent euro yen rupee won lb",
        "degree rad",
        "c f k",
        "j kj cal kcal ev kwh",
        "w kw",
        "hz khz mhz",
        "pa kpa atm",
        "kb mb gb",
    )
]
_OPPOSITES = [
    (frozenset(first.split()), frozenset(second.split()))
    for first, second in (
        ("profit gain gained", "loss lose lost"),
        ("increase increased rise", "decrease decreased drop"),
        ("more", "less fewer"),
    )
]
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
_ASKS = re.compile(r"\?|\b(?:how|what|find|compute|calculate|determine|express|give|convert|answer)\b", re.I)
_MODIFIERS = r"(?:(?:more|fewer|less|total|whole|full|extra|square|cubic|degrees(?= [cfk])) )*"
_UNIT = rf"{_MODIFIERS}([a-z]+)(?:(?: per |/)([a-z]+))?\b"
_HOW_MANY = re.compile(rf"\b(?:how many|number of) (?={_UNIT})")
_IN_UNIT = re.compile(rf"\b(?:in|into|to) (?={_UNIT})")
# "In hours" names a unit, while "in week 3" and "in second place" do not.
_NAMES_A_UNIT = re.compile(r"[a-z]+s|feet|[mck]?[mgl]|ft|lb|oz|k?m?ph|fahrenheit|kelvin|yen")
_PERCENTAGE = re.compile(r"%|per ?cent|interest rate|rate of (?:interest|return)", re.I)
_DOLLARS = re.compile(r"\$\d|\bdollars?\b")


def contradicts(unit: Unit, question: str) -> bool:
    """Whether the question asks for another unit of the same kind, or for the opposite, as a profit is."""
    asked = _asked_measures(question)
    for kind in _KINDS:
        if kind & asked and kind & unit.measures and not kind & asked & unit.measures:
            return True
    said = {words.singular(word) for word in re.findall("[a-z]+", _request(question))}
    return any(
        unit.nouns & given and said & opposite and not said & given
        for pair in _OPPOSITES
        for given, opposite in (pair, pair[::-1])
    )


def asks_for_a_measure(question: str) -> bool:
    return bool(_asked_measures(question))


def may_ask_for_a_percentage(question: str) -> bool:
    request = _request(question)
    if re.search(r"\b(?:what|as an?|in|the|nearest|many) (?:\w+ )?per ?cent", request):
        return True
    asks_for_an_amount = _asked_measures(question) or re.search(
        r"\bhow (?:many|much|long|far|old)\b", request
    )
    return bool(_PERCENTAGE.search(question)) and not asks_for_an_amount


@lru_cache(256)
def _request(question: str) -> str:
    """The sentences that ask for something, in lower case."""
    return " ".join(filter(_ASKS.search, _SENTENCE_END.split(question))).lower()


@lru_cache(256)
def _asked_measures(question: str) -> frozenset[str]:
    request = _request(question)
    counted = _HOW_MANY.findall(request)
    named = [names for names in _IN_UNIT.findall(request) if _NAMES_A_UNIT.fullmatch(names[0])]
    # "Measured in feet, how many inches" asks for inches.
    for phrases in (counted, named):
        names = [name for phrase in phrases if words.measures(phrase[0]) for name in phrase if name != "in"]
        if measures := frozenset(measure for name in names for measure in words.measures(name)):
            return measures
    is_in_dollars = _DOLLARS.search(question) and not re.search(r"\bcents?\b", question)
    if is_in_dollars and re.search(r"\bhow much (?:money|profit|does|did|do|will|would)\b", request):
        return frozenset({"dollar"})
    return frozenset()
