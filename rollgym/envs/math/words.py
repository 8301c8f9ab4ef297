"""Tells a word from a product of variables, and a unit or a noun from a word that changes the number."""

import re
import string
from fractions import Fraction

_POWERS = {"percent": -2, "hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9}
_POWERS |= {"trillion": 12, "万": 4, "亿": 8}
SCALES = {"dozen": Fraction(12)} | {word: Fraction(10) ** power for word, power in _POWERS.items()}
_COUNTING = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty"""
NUMBERS = {name: number for number, name in enumerate(_COUNTING.split())}

# The spellings of each unit of measure. The first is its name.
_UNITS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    | nm nanometer nanometre | in inch inches | ft foot feet | yd yard | mi mile | acre | ha hectare
    | mg milligram | g gram gm | kg kilogram kilo | lb pound £ gbp | oz ounce | ton tonne t
    | ml milliliter millilitre | l liter litre | gal gallon | qt quart | pt pint | mol mole
    | ms millisecond | s second sec | min minute | h hour hr | day d | week wk | month | year yr
    | dollar ¤ usd buck | cent ¢ | euro € eur | yen yuan ¥ 元 | rupee ₹ rs inr | won ₩
    | degree deg ° 度 | rad radian | c celsius | f fahrenheit | k kelvin | n newton | j joule
    | kj kilojoule | cal calorie | kcal kilocalorie | ev electronvolt | w watt | kw kilowatt | kwh | v volt
    | amp ampere | ohm omega | hz hertz | khz kilohertz | mhz megahertz | pa pascal | kpa kilopascal | atm
    | kn kilonewton | kb kilobyte | mb megabyte | gb gigabyte | am | pm | square sq squared | cubic cu cubed
"""
_MEASURES = {spelling: (unit.split()[0],) for unit in _UNITS.split("|") for spelling in unit.split()} | {
    "mph": ("mi", "h"),
    "kph": ("km", "h"),
    "kmph": ("km", "h"),
    "cc": ("cubic", "cm"),
}
_SHORT_NOUNS = re.compile(
    "[b-df-hj-np-tv-z][aeiou][b-df-hj-np-tv-y]|ace|age|ant|bee|egg|fly|ice|old|pie|tea|tie"
)
# After a number, these make it another number, or one of several.
_CHANGING = """
    or nor not no and but either else otherwise unless except if maybe perhaps possibly probably least most
    than over under above below plus minus negative add subtract divided multiplied root power factorial mod
    modulo base repeating recurring double doubled twice triple tripled halved half halves third fourth
    quarter fifth sixth seventh eighth ninth tenth hundredth thousandth millionth thirty forty fifty sixty
    seventy eighty ninety quadrillion grand bn mn mil mln permille imaginary wrong incorrect
"""
_CHANGES = frozenset((*_CHANGING.split(), *NUMBERS))
_PROPERTY = "even|odd|prime|composite|positive|nonzero|nonnegative|integer|real|large|small"
_CONDITION = re.compile(
    r"\b(?:when|whenever|where|while|provided|assuming|given|only|sometimes|divisible|onwards?|upwards?)\b"
    rf"|\b(?:for|with|at|as|is|are|in(?= some))\b.*\b(?:[b-z]|some|case|{_PROPERTY})\b|^\W*(?:is|must)\b"
    rf"|\b(?:{_PROPERTY})(?: [a-z])?\W*$|\b[b-z] is\b"
)
_CHANGES_IN_CHINESE = re.compile("[当若或不非到至一二三四五六七八九十百千万亿半多]|以[上下]")


def is_word(letters: str) -> bool:
    """Whether unmarked letters in a formula are a word. `xyz`, `mgh` and `abcd` are products."""
    lower = letters.lower()
    return len(lower) >= 4 and bool(set(lower) & set("aeiou")) and lower not in string.ascii_lowercase


def is_product(letters: str) -> bool:
    """Whether an answer of unmarked letters alone is a product. `no` and `ACB` are not."""
    has_vowel = re.search("[aeiou]|^[^xz]+y[^xz]+$|^[^xz]{2,}y$", letters)
    return letters.islower() and (not has_vowel or set(letters) <= set("abc"))


def is_noun(word: str) -> bool:
    return is_word(word) or bool(_SHORT_NOUNS.fullmatch(word.lower())) or not word.isascii()


def measures(word: str) -> tuple[str, ...]:
    """The units of measure that a word names. It is empty for any other word."""
    lower = word.lower()
    return _MEASURES.get(lower) or (_MEASURES.get(singular(lower), ()) if len(lower) > 2 else ())


def changes_a_number(word: str) -> bool:
    lower = word.lower()
    return lower in _CHANGES or singular(lower) in _CHANGES or bool(_CHANGES_IN_CHINESE.search(word))


def states_a_condition(text: str) -> bool:
    """Whether words after a value say when it holds, as "for odd n" does."""
    return bool(_CONDITION.search(text.lower()))


def singular(word: str) -> str:
    """Near enough to tell whether two nouns are one."""
    return re.sub(r"(?<=[xh])es$|(?<=ss)es$|(?<=[^s])s$", "", word)
