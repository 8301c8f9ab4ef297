"""Reads a formula as a tree. It has one reading for each notation, and none where readers would differ."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from rollgym.envs.math.notation import GREEK, TEXT
from rollgym.envs.math.numbers import COMPOUND, read_number
from rollgym.envs.math.words import is_word


class Formula(NamedTuple):
    """An operation or function on its arguments. A letter has none. Sums and products are flat and sorted."""

    head: str
    arguments: tuple["Tree", ...] = ()


Tree = Formula | Fraction
PI, E, IMAGINARY = Formula("\\pi"), Formula("e"), Formula("i")
MINUS_ONE = Fraction(-1)

_FUNCTION = r"\\(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|lg|log|exp|max|min)(?![a-zA-Z])"
_TOKEN = re.compile(
    rf"(?P<number>{COMPOUND}|\d+\.?\d*|\.\d+)(?:[eE](?P<exponent>[+-]?\d+))?+(?![._]| [\d.])"
    rf"|(?P<sign>{_FUNCTION}|[fgh](?:'+|\^\{{-1\}})?(?=\()|!!?|\\[{{}}]|[-+/^_°|,(){{}}\[\]]"
    r"|\\(?:frac|sqrt|binom|cdot|[lr]floor|[lr]ceil)(?![a-zA-Z]))"
    rf"|(?P<letter>(?:[a-zA-Z]|\\(?i:{GREEK}|pi|infty|hbar|ell)(?![a-zA-Z])"
    r"|\\(?:vec|hat|bar|overline|dot|tilde)\{[a-zA-Z]+\})(?:_\{[^{}]*\})?'*)| ",
    re.A,
)
_LETTERS = re.compile(rf"(?<![\\a-zA-Z])(?<!_\{{)({TEXT}?)([a-zA-Z]{{2,}})")
_BRACKETS = {"(": ")", "[": "]", "{": "}", "\\{": "\\}"}
_ENCLOSING = {"|": "|", "\\lfloor": "\\rfloor", "\\lceil": "\\rceil"}
_AFTER_FACTORS = ("", "+", "-", "/", "\\cdot", ",", "\\rfloor", "\\rceil", *_BRACKETS.values())


@lru_cache(4096)
def parse(text: str) -> Tree | None:
    """None if the text, in the dialect of `notation`, is no formula that can be read safely."""
    if any(marked or is_word(letters) for marked, letters in _LETTERS.findall(text)):
        return None
    try:
        return _Parser(text.replace(TEXT, "")).until("")
    except (ValueError, RecursionError):
        return None


def combine(head: str, *operands: Tree) -> Tree:
    """The sum or product, without the terms 0 or the factors 1."""
    neutral = Fraction(head == "*")
    flat = [part for tree in operands for part in operands_of(head, tree) if part != neutral]
    return Formula(head, tuple(sorted(flat, key=repr))) if len(flat) > 1 else next(iter(flat), neutral)


def operands_of(head: str, tree: Tree) -> tuple[Tree, ...]:
    return tree.arguments if isinstance(tree, Formula) and tree.head == head else (tree,)


def minus(first: Tree, second: Tree) -> Tree:
    return combine("+", first, combine("*", MINUS_ONE, second))


def over(top: Tree, bottom: Tree) -> Tree:
    return combine("*", top, Formula("^", (bottom, MINUS_ONE)))


def radians(degrees: Tree) -> Tree:
    return combine("*", degrees, PI, Fraction(1, 180))


def parts(tree: Tree) -> Iterator[Tree]:
    yield tree
    for argument in tree.arguments if isinstance(tree, Formula) else ():
        yield from parts(argument)


def functions(tree: Tree) -> set[str]:
    """The heads of its operations, other than sums, products and powers."""
    return {part.head for part in parts(tree) if isinstance(part, Formula) and part.arguments} - set("+*^")


def variables(tree: Tree) -> set[str]:
    letters = (part for part in parts(tree) if isinstance(part, Formula) and not part.arguments)
    return {letter.head for letter in letters if letter not in (PI, E, IMAGINARY)}


def _tokens(text: str) -> Iterator[Tree | str]:
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise ValueError("not part of a formula")
        position = token.end()
        if token["sign"] or token["letter"]:
            yield token["sign"] or Formula(token["letter"])
        elif token["number"]:
            if (number := read_number(token["number"])) is None:
                raise ValueError("a sum or a product")
            power = Formula("^", (Fraction(10), Fraction(token["exponent"] or 0)))
            yield combine("*", number.value, power) if token["exponent"] else number.value


class _Parser:
    def __init__(self, text: str) -> None:
        #: The next is last.
        self._tokens = ["", "", *reversed(list(_tokens(text)))]
        self._is_in_bars = False

    def until(self, ending: str) -> Tree:
        """A sum, which takes its ending with it. Commas in it separate a function's arguments."""
        outer, self._is_in_bars = self._is_in_bars, ending == "|"
        terms = [self._product()]
        while self._tokens[-1] in ("+", "-"):
            terms.append(self._product())
        self._is_in_bars = outer
        if self._take(","):
            return Formula(",", (combine("+", *terms), *operands_of(",", self.until(ending))))
        if self._tokens.pop() != ending:
            raise ValueError("not closed")
        return combine("+", *terms)

    def _take(self, *signs: str) -> str:
        return str(self._tokens.pop()) if self._tokens[-1] in signs else ""

    def _sees_factor(self) -> bool:
        return self._tokens[-1] not in _AFTER_FACTORS and not (self._is_in_bars and self._tokens[-1] == "|")

    def _sees_function(self) -> bool:
        return isinstance(name := self._tokens[-1], str) and bool(re.match(_FUNCTION, name))

    def _product(self) -> Tree:
        factors = [self._factor()]
        while True:
            if self._take("/"):
                below = [self._factor()]
                while self._sees_factor() and not self._sees_function():
                    below.append(self._factor())
                if below[1:] and isinstance(below[0], Fraction) and not variables(factors[-1]):
                    raise ValueError("1/2x has two readings")
                factors.append(over(Fraction(1), combine("*", *below)))
            elif self._take("\\cdot") or self._sees_factor():
                factors.append(self._factor())
            else:
                return combine("*", *factors)

    def _factor(self) -> Tree:
        if sign := self._take("+", "-"):
            return combine("*", Fraction(f"{sign}1"), self._factor())
        tree = self._atom()
        while mark := self._take("^", "!", "!!", "°"):
            if mark == "°":
                tree = radians(tree)
            else:
                tree = Formula(mark, (tree, self._atom()) if mark == "^" else (tree,))
        return tree

    def _atom(self) -> Tree:
        token = self._tokens.pop()
        if not isinstance(token, str):
            return token
        if token in ("(", "[", "{"):
            return self.until(_BRACKETS[token])
        if token in _ENCLOSING:
            return Formula(token, (self.until(_ENCLOSING[token]),))
        if token in ("\\frac", "\\binom"):
            pair = self._atom(), self._atom()
            return over(*pair) if token == "\\frac" else Formula(token, pair)
        if token == "\\sqrt":
            degree = self.until("]") if self._take("[") else Fraction(2)
            return Formula("^", (self._atom(), over(Fraction(1), degree)))
        if re.match(rf"{_FUNCTION}|[fgh]", token):
            return self._function(token)
        raise ValueError("no factor")

    def _function(self, name: str) -> Tree:
        base = self._atom() if name == "\\log" and self._take("_") else Fraction(10)
        power = self._atom() if self._take("^") else None
        if power == MINUS_ONE and re.match(r"\\(?:sin|cos|tan|cot|sec|csc)", name):
            name, power = "\\arc" + name[1:], None
        bracket = self._take(*_BRACKETS)
        argument = self.until(_BRACKETS[bracket]) if bracket else self._bare_argument()
        if name in ("\\log", "\\lg"):
            tree = over(Formula("\\ln", (argument,)), Formula("\\ln", (base,)))
        elif name == "\\exp":
            tree = Formula("^", (E, argument))
        else:
            tree = Formula(name, operands_of(",", argument))
        return tree if power is None else Formula("^", (tree, power))

    def _bare_argument(self) -> Tree:
        """In `\\sin 2\\pi x \\cdot y` it is 2πx: one factor, and the letters after it other than e."""
        if self._tokens[-1] == "|":
            return self._atom()
        factors = [self._factor()]
        while isinstance(self._tokens[-1], Formula) and self._tokens[-1] != E:
            factors.append(self._factor())
        if self._tokens[-1] == "/" and isinstance(self._tokens[-2], Fraction):
            if PI not in factors:
                raise ValueError("sin x/2 has two readings")
            self._take("/")
            return over(combine("*", *factors), self._factor())
        return combine("*", *factors)
