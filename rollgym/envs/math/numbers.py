"""Reads a written number exactly, at any magnitude."""

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction

_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)"
_SIGNED = rf"[+-]? ?{_DECIMAL}"
#: A number whose parts stand side by side, which a formula's parser would multiply or add.
COMPOUND = (
    r"(?P<whole>\d*)\.(?P<fixed>\d*) ?"
    r"(?:\\(?:overline|bar)\{(?P<period>\d+)\}|(?P<dotted>\\dot\{\d\}(?:\d*\\dot\{\d\})?))"
    r"|(?P<units>\d++)(?: ?\\frac\{(?P<top>\d+)\}\{(?P<bottom>\d+)\}| (?P<over>\d+)/(?P<under>\d+))"
)
_COMPOUND = re.compile(COMPOUND, re.A)
_SCIENTIFIC = re.compile(
    rf"(?P<digits>{_DECIMAL})"
    r"(?:[eE](?P<e>[+-]?\d{1,3})| ?(?:\\cdot|x) ?10\^\{(?P<power>[+-]?\d{1,3})\})?",
    re.A,
)
_FRACTION = re.compile(rf"\\frac\{{({_SIGNED})\}}\{{({_SIGNED})\}}|({_DECIMAL}) ?/ ?({_SIGNED})", re.A)
_ENDLESS = re.compile(r"(\d*)\.(\d{0,12}?)(\d{1,6}?)\3{2,}\.\.\.", re.A)
_FLOAT_DIGITS = 16


@dataclass(frozen=True)
class Number:
    """For a decimal, `digits` counts the significant ones and `step` is what its last place is worth."""

    value: Fraction
    digits: int = 0
    step: Fraction | None = None
    text: str = field(default="", compare=False)

    @property
    def slack(self) -> Fraction:
        """How far off an exact value may be, if this has the six places and five digits to stand for one."""
        return self.step / 2 if self.step and self.step * 10**6 <= 1 and self.digits >= 5 else Fraction(0)

    def times(self, factor: Fraction) -> "Number":
        return Number(self.value * factor, self.digits, self.step and self.step * abs(factor))


def read_number(text: str) -> Number | None:
    """An integer, a decimal (repeating or scientific), a fraction or a mixed number."""
    sign, unsigned = (text[0], text[1:]) if text.startswith(("+", "-")) else ("", text)
    number = _read_unsigned(unsigned.strip())
    return number and replace(number.times(Fraction(f"{sign}1")), text=text)


def same_number(first: Number, second: Number) -> bool:
    gap = abs(first.value - second.value)
    if not (first.step and second.step):
        return gap <= max(first.slack, second.slack)
    # Two decimals are equal or not, except that a program may print 0.3 as 0.30000000000000004.
    short, long = sorted((first, second), key=lambda number: number.digits)
    is_noise = short.digits <= 12 and long.digits >= _FLOAT_DIGITS and long.slack > 0
    return gap == 0 or (is_noise and gap * 10**15 <= abs(long.value))


def _read_unsigned(text: str) -> Number | None:
    if match := _SCIENTIFIC.fullmatch(text):
        whole, _, places = match["digits"].partition(".")
        step = Fraction(10) ** (int(match["e"] or match["power"] or 0) - len(places))
        return Number(int(whole + places) * step, len((whole + places).strip("0")), step)
    if match := _FRACTION.fullmatch(text):
        top, bottom = (Fraction(part.replace(" ", "")) for part in match.groups() if part)
        return Number(top / bottom) if bottom else None
    if match := _ENDLESS.fullmatch(text):
        return _repeating(*match.groups())
    if not (match := _COMPOUND.fullmatch(text)):
        return None
    if not match["units"]:
        period = re.sub(r"\D", "", match["period"] or match["dotted"])
        return _repeating(match["whole"], match["fixed"], period)
    over, under = int(match["top"] or match["over"]), int(match["bottom"] or match["under"])
    # 2\frac{3}{2} could be a sum or a product.
    return Number(int(match["units"]) + Fraction(over, under)) if over < under else None


def _repeating(whole: str, fixed: str, period: str) -> Number:
    tail = Fraction(int(period), 10 ** len(period) - 1)
    return Number((int(whole + fixed or 0) + tail) / 10 ** len(fixed))
