"""Reads what a question says about its answer: the unit, the order and the kind of thing that it asks for."""

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_lowercase

from rollgym.envs.math import words

# Units that measure the same kind of thing. A pound is both a weight and a currency.
_KIND_TABLE = """
    nm mm cm m km in ft yd mi | acre ha | mg g kg lb oz ton | ml l gal qt pt | ms s min h day week month year
    | dollar cent euro yen rupee won lb | degree rad | c f k | j kj cal kcal ev kwh | w kw | hz khz mhz
    | n kn | pa kpa atm | kb mb gb
"""
_KINDS = [set(kind.split()) for kind in _KIND_TABLE.split("|")]
_OPPOSITES = [
    ({"profit", "gain", "gained"}, {"loss", "lose", "lost"}),
    ({"increase", "increased", "rise"}, {"decrease", "decreased", "drop"}),
    ({"more"}, {"less", "fewer"}),
]
# The units whose symbol is one letter, and the words of a question that may be answered in each.
_SYMBOLS = {"m": "met(?:er|re)s?|how (?:far|high|tall|deep)", "s": "seconds", "h": "hours?", "g": "grams?"}
_SYMBOLS |= {"L": "lit(?:er|re)s?", "N": "newtons|force", "J": "joules", "W": "watts", "V": "volt(?:s|age)"}
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
_VERB = (
    r"\b(?:how|what|find|compute|calculate|determine|express|give|convert|answer|solve"
    r"|list|enter|write|return|represent|arrange|sort|order)\b"
)
_ASKS = re.compile(rf"\?|__|{_VERB}", re.I)
_MODIFIERS = r"(?:(?:more|fewer|less|total|whole|full|extra|square|cubic|degrees(?= [cfk])) )*"
_UNIT = rf"{_MODIFIERS}([a-z]+)(?:(?: per |/)([a-z]+))?\b"
_HOW_MANY = re.compile(rf"\b(?:how many|number of) (?={_UNIT})")
_IN_UNIT = re.compile(rf"\b(?:in|into|to) (?={_UNIT})")
# "In hours" names a unit, while "in week 3" and "in second place" do not.
_NAMES_A_UNIT = re.compile(r"[a-z]+s|feet|[mck]?[mgl]|ft|lb|oz|k?m?ph|fahrenheit|kelvin|yen")
_PERCENTAGE = re.compile(r"%|per ?cent|interest rate|rate of (?:interest|return)", re.I)

# The words from a verb on, up to a clause that only describes what is given.
_ASKED = rf"(?:^in|(?<!the ){_VERB})(?:(?!\b(?:that|which|if|when|where|whose)\b)(?!\. )[^?]){{0,200}}?"
_SORTED = r"(?:in|de)creasing|(?:a|de)scending|(?:least|(?:small|great|larg|low|high)est) (?:to|first)"
_IN_ORDER = re.compile(rf"{_ASKED}(?:{_SORTED}|in (?:that|this) order|ordered (?:pair|triple)\b)")
_UNKNOWNS = re.compile(
    rf"{_VERB}.{{0,200}}\brespective|\?.*\?|__[^_]{{5,}}__|and how m|solve the system|first \w+ terms"
    r"|\b(?:find|determine|compute|calculate|what (?:is|are)) (?:the )?(?:values? of )?"
    r"(?:\W*[a-z]\W*, \W*[a-z]\b|(?:[^ ,]+,? ){1,3}and )"
    r"(?!simplify|express|give|write|enter|round|prove|show|(?:the )?m(?:ax|in)im)"
)
_TUPLE = re.compile(r"\b(?:list|vector|gradient|pair|point|triple|coordinates?|system|eigen ?values)\b|\[\w,")
_GREEK_TUPLES = (r"r \theta", r"r \theta z", r"\rho \theta", r"\alpha \beta", r"\alpha \beta \gamma")


def contradicts(measures: frozenset[str], nouns: frozenset[str], question: str) -> bool:
    """Whether the question asks for another unit of the same kind, or for the opposite, as a profit is."""
    asked = asked_measures(question)
    for kind in _KINDS:
        if kind & asked and kind & measures and not kind & asked & measures:
            return True
    is_count = "how many" in request(question) and not (asked or re.search(r"[$€]\d|dollar|°|circ", question))
    said = {words.singular(word) for word in re.findall("[a-z]+", request(question))}
    return (is_count and bool(measures & {"dollar", "euro", "degree"})) or any(
        nouns & given and said & opposite and not said & given
        for pair in _OPPOSITES
        for given, opposite in (pair, pair[::-1])
    )


def has_variable(question: str, letter: str) -> bool:
    """Whether the letter stands in the question, other than in a word or after a number as its unit."""
    alone = rf"(?<![a-zA-Z\\'{{/])(?<!\d ){letter}(?![a-zA-Z]{{2}}|[eiouy]\b)|\d {letter} ?[-+=^]"
    return bool(re.search(alone, question))


def makes_a_unit_of(question: str, letter: str) -> bool:
    """Whether the m of `20 m` means meters here."""
    is_named = letter in _SYMBOLS and re.search(rf"\b(?i:{_SYMBOLS[letter]})\b|\d {letter}\b", question)
    is_asked_for = asked_measures(question) <= set(words.measures(letter))
    return bool(is_named) and is_asked_for and not has_variable(question, letter)


def may_ask_for_a_percentage(question: str) -> bool:
    asking = request(question)
    if re.search(r"\b(?:what|as an?|in|the|nearest|many) (?:\w+ )?per ?cent", asking):
        return True
    asks_for_an_amount = asked_measures(question) or re.search(r"\bhow (?:many|much|long|far|old)\b", asking)
    return bool(_PERCENTAGE.search(question)) and not asks_for_an_amount


def may_ask_for_any_angle(question: str) -> bool:
    """Whether degrees and radians would both do."""
    is_angle = re.search(r"(?<![a-z])angle|∠|inclin|\\theta|(?<![a-z])(?:arc)?(?:sin|cos|tan|arg)", question)
    other = r"radian|(?:in|to|many) degree|degree measure|area|length|volume|probabilit|period|\\int"
    return bool(is_angle) and not re.search(other, request(question))


def is_calculus(question: str) -> bool:
    """Whether a `\\log` with no base is the natural one."""
    return bool(re.search(r"\\(?:int|lim|infty)|integral|deriv|f'", question)) and "base" not in question


def asks_for_an_order(question: str) -> bool:
    """Whether it asks to sort the values, or for several unknowns, each of which has its place."""
    text = request(question)
    return bool(_IN_ORDER.search(text) or (_UNKNOWNS.search(text) and not asks_for_all(question)))


def asks_for_all(question: str) -> bool:
    every = r"\b(?:find|determine|compute|list|give|choose|select|are) all\b|\b(?:roots|zeros|solutions)\b"
    return bool(re.search(every, request(question)))


def asks_for_a_tuple(question: str) -> bool:
    may_be_interval = re.search("interval|range|domain|inequal|for wh(?:ich|at)|values of", request(question))
    return bool(_TUPLE.search(request(question))) and not may_be_interval


def order_of(names: Sequence[str], question: str) -> list[str] | None:
    """The order in which the question lists these unknowns, or else the usual one, if they have one."""
    name = rf"(?<![a-zA-Z\\])({'|'.join(map(re.escape, names))})(?![a-zA-Z])"
    text = re.sub(r"[a-zA-Z]{3,}", lambda word: word[0].lower(), re.sub(r"\$|\\[()]", "", question))
    runs = [run[0] for run in re.finditer(rf"{name}(?:(?: ?, ?|,? and )(?:the )?{name})+", text)]
    orders = [*(re.findall(name, run) for run in reversed(runs)), *map(str.split, _GREEK_TUPLES)]
    if "".join(sorted({name[0].lower() for name in names})) in ascii_lowercase:
        orders.append(sorted(name for name in names if not name[1:2].isalpha()))
    return next((order for order in orders if sorted(order) == sorted(names)), None)


@lru_cache(256)
def request(question: str) -> str:
    """The sentences that ask for something, in lower case."""
    return " ".join(" ".join(filter(_ASKS.search, _SENTENCE_END.split(question))).lower().split())


@lru_cache(256)
def asked_measures(question: str) -> frozenset[str]:
    asking = request(question)
    counted = _HOW_MANY.findall(asking)
    named = [names for names in _IN_UNIT.findall(asking) if _NAMES_A_UNIT.fullmatch(names[0])]
    # "Measured in feet, how many inches" asks for inches.
    for phrases in (counted, named):
        names = [name for phrase in phrases if words.measures(phrase[0]) for name in phrase if name != "in"]
        if measures := frozenset(measure for name in names for measure in words.measures(name)):
            return measures
    is_in_dollars = re.search(r"\$\d|\bdollars?\b", question) and not re.search(r"\bcents?\b", question)
    if is_in_dollars and re.search(r"\bhow much (?:money|profit|does|did|do|will|would)\b", asking):
        return frozenset({"dollar"})
    return frozenset()
