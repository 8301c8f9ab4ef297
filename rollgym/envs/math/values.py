"""Reads an answer as the kind of thing that it is: a number, a word, a time, a tuple, a set, an equation."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeGuard

from msgspec import Struct

from rollgym.envs.math import words
from rollgym.envs.math.claims import claim_of
from rollgym.envs.math.formulas import MINUS_ONE, Formula, Tree, over, parse
from rollgym.envs.math.notation import LETTER, TEXT, bare
from rollgym.envs.math.numbers import Number, read_number
from rollgym.envs.math.units import Unit, split_unit


class Text(Struct, frozen=True):
    """Words, or whatever else can only be compared as it is written. `product` reads `at` as a times t."""

    text: str
    product: Tree | None = None


class Numeral(Struct, frozen=True):
    digits: str
    base: int


class Clock(Struct, frozen=True):
    fields: tuple[int, ...]


class Quantity(Struct, frozen=True):
    value: "Value"
    unit: Unit


class Group(Struct, frozen=True):
    """Several values. `kind` is list, set, union, ratio, matrix, or the brackets, such as "(]"."""

    kind: str
    items: tuple["Value", ...]


class Relation(Struct, frozen=True):
    """A chain such as `x = 5` or `1 < x < 2`. `written` holds each side's text."""

    sides: tuple["Value", ...]
    signs: tuple[str, ...]
    written: tuple[str, ...]


Value = Number | Text | Formula | Numeral | Clock | Quantity | Group | Relation

INFINITY = Formula("\\infty")
MINUS_INFINITY = Formula("*", (INFINITY, MINUS_ONE))
_MOST_ITEMS = 100
_MOST_SIDES = 5
_OR = rf"(?<![a-zA-Z\\]){TEXT}?or(?![a-zA-Z])|\\lor|或"
_AND = rf"(?<![a-zA-Z\\]){TEXT}?and(?![a-zA-Z])|\\land|和"
_SEPARATOR = re.compile(rf"(?:[,;] ?)?(?:{_OR}|{_AND})|[,;]")
_SIGN = re.compile(r"[=<>]|\\(?:le|ge|ne|in)(?![a-zA-Z])")
_CUP = re.compile(r"\\cup(?![a-zA-Z])|(?<=[)\]]) ?U ?(?=[(\[])")
_ENCLOSED = re.compile(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])")
_PLUS_MINUS = re.compile(r"\\(?:pm|mp)(?![a-zA-Z]) ?")
_DIGITS_AND_COMMAS = re.compile(r"(?<![\d.])\d+(?:,\d+)+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_MATRIX = re.compile(
    r"[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?((?:(?!\\begin).)*)\\end\{\1\}[)\]]?"
)
# One term only, since 1 + 2 before a matrix is not 3 times it.
_FACTOR = re.compile(
    r"(-?(?:[\d.]++|\\frac\{\d+\}\{(?:\d+|\d*\\sqrt\{\d+\})\}|\\sqrt\{\d+\})|-)"
    r" ?(?:\\cdot ?)?(?=[(\[]?\\begin)"
)
_SET_BUILDER = re.compile(rf"{LETTER}(?: ?\\in ?\\mathbb\{{R\}})? ?[|:](.*(?:[<>]|\\[lgn]e|=.*\\pi).*)")
_CLOCK = re.compile(r"\d{1,2}(?: ?: ?[0-5]\d){1,2}", re.A)
_NUMERAL = re.compile(
    r"\(?(?P<digits>-?[\dA-Z][\dA-Z.]*)\)?"
    r"(?:_\{(?P<below>\w{1,9})\}| \(?(?:in )?base[ -](?P<after>\w{1,9})\)?)",
    re.A | re.I,
)
_ONLY_WORDS = re.compile(rf"(?:{TEXT}?[^\W\d_]|[ '.])+")
_PHRASES = {
    **dict.fromkeys(("\\mathbb{r}", "all real numbers", "all reals"), "(-\\infty,\\infty)"),
    **dict.fromkeys(("no solution", "no solutions", "no real solution", "no real solutions"), "\\{\\}"),
    **{"infinitely many": "\\infty", "true": "yes", "false": "no"},
    **{name: str(number) for name, number in words.NUMBERS.items()},
}
_ASKS_FOR_RATIO = re.compile(r"\b(?:ratios?|odds|proportion|scale)\b", re.I)


def read(answer: str) -> Value:
    claim = claim_of(answer, "")
    return Text(" ".join(bare(answer).split())) if claim is None else Reader("").several(claim)


def is_group(value: Value, *kinds: str) -> TypeGuard[Group]:
    return isinstance(value, Group) and value.kind in kinds


def members(value: Value) -> Sequence[Value]:
    """The values that an answer lists."""
    return value.items if is_group(value, "list", "set") else (value,)


def as_text(text: str) -> str:
    """Without the spacing, marks and capitals that do not change what is said."""
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}", lambda word: word[0].lower(), text.replace(TEXT, ""))
    return re.sub(r"(?<![\d,]) | (?!\d)", "", text)


class Reader:
    """Reads claims. The question settles what the notation leaves open, as whether 1:10 is a time."""

    def __init__(self, question: str, units: bool = True) -> None:
        self._question = question
        self._units = units

    def several(self, text: str) -> Value:
        text = _join_thousands(text)
        parts, separators = _split(text, _SEPARATOR)
        if len(parts) > _MOST_ITEMS or not all(parts):
            return Text(as_text(text))
        # 1, 2; 3, 4 is two pairs, and so is x = 1, y = 2 or x = 3, y = 4.
        tuples = _split(text, f";|,? ?(?:{_OR})" if "=" in text else ";")[0]
        if len(tuples) > 1 and all(_split(part, _SEPARATOR)[1] for part in tuples) and "<" not in text:
            parts = [f"({part})" for part in tuples]
        items = self._items(parts)
        if len(items) == 1:
            return items[0]
        return _joined_ranges(items, separators) or Group("list", items)

    def _items(self, parts: list[str]) -> tuple[Value, ...]:
        return tuple(self._one(text) for part in parts for text in _both_signs(part))

    def _one(self, text: str) -> Value:
        text = text.strip()
        if number := read_number(text):
            return number
        (exact, *rounded), _ = _split(text, r"\\approx")
        if len(rounded) == 1:
            is_name = not re.search(r"\d|\\pi|^e$", exact)
            return self._one((f"{exact}={rounded[0]}" if exact else rounded[0]) if is_name else exact)
        sides, signs = _split(text, _SIGN)
        if signs == ["="] and all(side.startswith("(") and is_group(self._one(side), "()") for side in sides):
            # (x, y) = (1, 2) is (x = 1, y = 2).
            pairs = zip_longest(*(_split(side[1:-1], _SEPARATOR)[0] for side in sides), fillvalue="")
            return Group("()", tuple(self._one("=".join(pair)) for pair in pairs))
        if signs and all(sides) and len(sides) <= _MOST_SIDES:
            return Relation(tuple(map(self._one, sides)), tuple(signs), tuple(map(as_text, sides)))
        if signs or rounded:
            return Text(as_text(text))
        return self._group(text) or self._single(text)

    def _group(self, text: str) -> Value | None:
        parts, _ = _split(text, _CUP)
        if len(parts) > 1:
            return _union(tuple(map(self._one, parts)))
        factor = _FACTOR.match(text)
        if matrix := _MATRIX.fullmatch(text, factor.end() if factor else 0):
            rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
            if factor:
                scalar = "-1" if factor[1] == "-" else factor[1]
                rows = [[f"({scalar})\\cdot ({entry.strip()})" for entry in row] for row in rows]
            return Group("matrix", tuple(Group("[]", tuple(map(self._one, row))) for row in rows))
        enclosed = _ENCLOSED.fullmatch(text)
        if not enclosed or _split(enclosed[2], r"[)\]}]")[1]:
            return None
        brackets, parts = enclosed[1] + enclosed[3], _split(enclosed[2], _SEPARATOR)[0]
        if brackets == "\\{\\}" or (brackets == "{}" and len(parts) > 1):
            return self._set(enclosed[2].strip())
        if len(parts) > 1:
            return None if re.search(_OR, text) else Group(brackets, tuple(map(self._one, parts)))
        return self._one(parts[0]) if brackets in ("()", "[]", "{}") else None

    def _set(self, inside: str) -> Value:
        if condition := _SET_BUILDER.fullmatch(inside):
            return self.several(condition[1].strip())
        parts = _split(inside, _SEPARATOR)[0] if inside else []
        return Group("set", self._items(parts)) if len(parts) <= _MOST_ITEMS else Text(as_text(inside))

    def _single(self, text: str) -> Value:
        unmarked = text.replace(TEXT, "")
        if unmarked.lower() in _PHRASES:
            return self._one(_PHRASES[unmarked.lower()])
        if _ONLY_WORDS.fullmatch(text) and len(unmarked) > 1 and not _is_product(text):
            product = parse(text) if len(text) <= 3 else None
            return Text(" ".join(unmarked.replace(".", "").casefold().split()).replace(" is ", " "), product)
        if numeral := _numeral(unmarked):
            return numeral
        if self._units and (with_unit := split_unit(text, self._question)):
            amount, unit = with_unit
            return Quantity(Reader(self._question, units=False).several(amount), unit)
        if _CLOCK.fullmatch(text) and not _ASKS_FOR_RATIO.search(self._question):
            return Clock(tuple(map(int, text.split(":"))))
        *trees, last = map(parse, _split(text, ":")[0])
        if last is None or None in trees:
            return Text(as_text(text))
        # A ratio is the shares that its terms are of the last.
        shares = [over(tree, last) for tree in trees if tree is not None] or [last]
        found = tuple(tree if isinstance(tree, Formula) else Number(tree) for tree in shares)
        return found[0] if len(found) == 1 else Group("ratio", found)


def as_range(value: Value) -> tuple[str, Group] | None:
    """The variable of an inequality such as `1 < x <= 2`, and the interval that it states."""
    if not isinstance(value, Relation):
        return None
    sides, signs, written = value.sides, value.signs, value.written
    if set(signs) <= {">", "\\ge"}:
        sides, written = sides[::-1], written[::-1]
        signs = tuple("<" if sign == ">" else "\\le" for sign in reversed(signs))
    letters = [at for at, side in enumerate(written) if re.fullmatch(rf"(?![ei]){LETTER}", side)]
    if not ((len(sides) == 2 and len(letters) == 1) or (len(sides) == 3 and 1 in letters)):
        return None
    at = letters[0] if len(sides) == 2 else 1
    if signs == ("\\ne",):
        halves = Group("()", (MINUS_INFINITY, sides[1 - at])), Group("()", (sides[1 - at], INFINITY))
        return written[at], Group("union", halves)
    if not set(signs) <= {"<", "\\le"}:
        return None
    low = sides[at - 1] if at > 0 else MINUS_INFINITY
    high = sides[at + 1] if at < len(signs) else INFINITY
    opening = "[" if at > 0 and signs[at - 1] == "\\le" else "("
    ending = "]" if at < len(signs) and signs[at] == "\\le" else ")"
    return written[at], Group(opening + ending, (low, high))


def _joined_ranges(items: tuple[Value, ...], separators: list[str]) -> Value | None:
    """`x < 1 or x = 2` is a union, and `x > 1 and x < 2` an interval."""
    ranges = [found for item in items if (found := as_range(item) or _as_point(item))]
    names, sets = {name for name, _ in ranges}, [found for _, found in ranges]
    if len(ranges) < len(items) or len(names) > 1 or all(found.kind == "set" for found in sets):
        return None
    joined = _intersection(*sets) if len(sets) == 2 else None
    is_union = all(re.search(_OR, separator) for separator in separators)
    if joined and joined.kind != "union" and separators == [","]:
        # A comma is whichever of the two makes sense.
        low, high = joined.items
        if not (isinstance(low, Number) and isinstance(high, Number)):
            return None
        is_union = low.value >= high.value
    joined = _union(sets) if is_union else joined
    return joined and Relation((Text(ranges[0][0]), joined), ("\\in",), (ranges[0][0], ""))


def _as_point(value: Value) -> tuple[str, Group] | None:
    if isinstance(value, Relation) and value.signs == ("=",):
        return value.written[0], Group("set", value.sides[1:])
    return None


def _union(sets: Sequence[Value]) -> Group:
    """Its items are intervals and sets of one point."""
    pieces: list[Value] = []
    for whole in sets:
        pieces += [Group("set", (point,)) for point in whole.items] if is_group(whole, "set") else [whole]
    return Group("union", tuple(pieces))


def _intersection(first: Group, second: Group) -> Group | None:
    """What a lower and an upper bound leave, or an interval and `x != 1`."""
    match first, second:
        case Group(kind, (low, high)), Group("union", (Group(_, (_, hole)), _)) if len(kind) == 2:
            return _union([Group(kind[0] + ")", (low, hole)), Group("(" + kind[1], (hole, high))])
    above, below = (first, second) if first.items[-1] == INFINITY else (second, first)
    if above.items[-1] != INFINITY or below.items[0] != MINUS_INFINITY or "set" in (first.kind, second.kind):
        return None
    return Group(above.kind[0] + below.kind[1], (above.items[0], below.items[1]))


def _is_product(text: str) -> bool:
    runs = text.split()
    is_spaced_out = all(len(run) == 1 for run in runs)
    return text.isascii() and TEXT not in text and (is_spaced_out or all(map(words.is_product, runs)))


def _numeral(text: str) -> Value | None:
    match = _NUMERAL.fullmatch(text)
    # A letter with a subscript is a variable, and so is the x of 2x_1.
    if not match or not re.fullmatch(r"-?(?:[\dA-F.]{2,}|\d|\d[\da-f]*\d)", match["digits"]):
        return None
    name = (match["below"] or match["after"]).lower()
    base = int(name) if name.isdigit() else words.NUMBERS.get(name, 0)
    if not base or (base <= 10 and re.search("[a-zA-Z]", match["digits"])):
        return None
    return read_number(match["digits"]) if base == 10 else Numeral(match["digits"].upper().lstrip("0"), base)


def _both_signs(text: str) -> list[str]:
    has_one = len(_PLUS_MINUS.findall(text)) == 1 and "\\{" not in text
    return [_PLUS_MINUS.sub(sign, text) for sign in "+-"] if has_one else [text]


def _join_thousands(text: str) -> str:
    """1,234 is a number. In brackets it is a pair, unless other commas there have a space after them."""

    def join(run: re.Match[str]) -> str:
        before = text[: run.start()]
        in_brackets = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
        if _THOUSANDS.fullmatch(run[0]) and (not in_brackets or re.search(r"[(\[{][^)\]]*, ", text)):
            return run[0].replace(",", "")
        return run[0]

    return _DIGITS_AND_COMMAS.sub(join, text)


def _split(text: str, separator: re.Pattern[str] | str) -> tuple[list[str], list[str]]:
    """The parts between the separators that stand outside all brackets, and those separators."""
    parts, separators = [], []
    start = depth = counted = 0
    for match in re.finditer(separator, text):
        passed, counted = text[counted : match.start()], match.start()
        depth += sum(map(passed.count, ("(", "[", "{", "\\begin")))
        depth -= sum(map(passed.count, (")", "]", "}", "\\end")))
        if depth == 0:
            parts.append(text[start : match.start()].strip())
            separators.append(match[0].strip())
            start = match.end()
    return [*parts, text[start:].strip()], separators
