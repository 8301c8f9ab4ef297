"""Spells a formula so that math-verify's parser has nothing to guess.

Left to itself it reads 2(3) as 5, x(x+1) as a function, R as r, I as the imaginary unit, 52_8 as 52 and a
decimal as a float. So each number and letter reaches it as an opaque name, which `algebra` then fills in.
"""

import re
from fractions import Fraction

from rollgym.envs.math.notation import GREEK, TEXT
from rollgym.envs.math.numbers import COMPOUND, read_number
from rollgym.envs.math.words import is_word

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)|sinh|cosh|tanh|ln|log|exp|max|min"
_SUBSCRIPT = r"(?:_\{[^{}]*\})?'*"
_TOKEN = re.compile(
    rf"(?P<number>{COMPOUND}|\d+\.?\d*|\.\d+)(?:[eE](?P<exponent>[+-]?\d+))?(?P<degrees>°)?(?P<base>_)?"
    rf"|(?P<kept>\^\{{-1\}}|\\log_|[fgh](?=\()|[-+/^!|,(){{}}\[\] ]"
    rf"|\\(?:{_FUNCTIONS}|frac|sqrt|binom|cdot|infty|[lr]floor|[lr]ceil)(?![a-zA-Z]))"
    rf"|(?P<letter>(?:[a-zA-Z]|\\(?i:{GREEK}|pi|hbar|ell)(?![a-zA-Z])"
    rf"|\\(?:vec|hat|bar|overline|dot|tilde)\{{[a-zA-Z]+\}}){_SUBSCRIPT})",
    re.A,
)
_LETTERS = re.compile(rf"(?<![\\a-zA-Z])(?<!_\{{)({TEXT}?)([a-zA-Z]{{2,}})")
_SIDE_BY_SIDE = re.compile(r"[\d.] [\d.]")
_CONSTANTS = {"e": "euler", "i": "imaginary", "\\pi": "pi"}


def spell(text: str) -> str | None:
    """None if the text is no formula that can be read safely."""
    if any(marked or is_word(letters) for marked, letters in _LETTERS.findall(text)):
        return None
    text = text.replace(TEXT, "")
    pieces = []
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        piece = _spell_token(token) if token else None
        if token is None or piece is None:
            return None
        position = token.end()
        if token["number"] and (text.startswith(".", position) or _SIDE_BY_SIDE.match(text, position - 1)):
            return None
        pieces.append(piece)
    return "".join(pieces).strip() or None


def spell_number(value: Fraction) -> str:
    name = f"\\variable{{n{abs(value.numerator):x}over{value.denominator:x}}}"
    return f"(-{name})" if value < 0 else name


def _spell_token(token: re.Match[str]) -> str | None:
    if token["kept"]:
        # A space ends a command's name. Elsewhere it would only make equal formulas look different.
        return token[0] + " " if token[0][1:].isalpha() else token[0].strip()
    if token["letter"]:
        return f"\\variable{{{_CONSTANTS.get(token[0]) or 'v' + ascii(token[0]).encode().hex()}}}"
    number = read_number(token["number"])
    if number is None or token["base"]:
        return None
    spelled = spell_number(number.value)
    if token["exponent"]:
        power = spell_number(Fraction(token["exponent"]))
        spelled = f"({spelled}\\cdot {spell_number(Fraction(10))}^{{{power}}})"
    if token["degrees"]:
        spelled = f"\\frac{{{spelled}\\variable{{pi}}}}{{{spell_number(Fraction(180))}}}"
    return spelled
