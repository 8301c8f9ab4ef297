"""Compares formulas by their values, at many values of their variables.

Rational values are exact. Others get so many digits that no term is lost beside another, however small it
is. A step on too large a number raises `OverflowError`, so every step is short, and time is checked between.
"""

import math
import operator
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import Any

import mpmath

from rollgym.envs.math.formulas import IMAGINARY, Formula, Tree, combine, functions, minus, parts, variables

_MOST_BITS = 200_000
_MOST_PRECISION = 30_000
_SIZES = [Fraction(1, 3), *map(Fraction, (1, 3, 11, 90, 10**6))]
_COUNTING = frozenset(("!", "!!", "\\binom"))
# mpmath keeps its precision and its constants in state that threads share.
_LOCK = threading.Lock()
_MP = mpmath.mp.clone()
_CONSTANTS = {"\\pi": _MP.pi, "e": _MP.e, "i": _MP.j}
_STEPPED: dict[str, Callable[..., Any]] = {
    "|": abs,
    "\\max": max,
    "\\min": min,
    "\\lfloor": lambda x: int(x) - (x < int(x)),
    "\\lceil": lambda x: int(x) + (x > int(x)),
}
_RATIONAL = {"+": operator.add, "*": operator.mul, **_STEPPED}


class Algebra:
    """Its comparisons share a limit on their thread's CPU time, past which they raise `TimeoutError`."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.thread_time() + seconds
        #: At the current point: how many bits lie between 1 and the largest or smallest value met.
        self._span = 0
        self._is_exact = True

    def equal(self, first: Tree, second: Tree) -> bool:
        """Whether they agree wherever both have a value. The second needs one at a third of the first's
        points, or an answer that is defined only for n = 1 would match many golds."""
        agreed, missed = int(first == second), 0
        for point in () if agreed else _points(Formula(",", (first, second))):
            if (found := self._agree_at(point, first, second)) is False:
                return False
            agreed += bool(found)
            missed += found is None and bool(self._agree_at(point, first, first))
        return agreed > 0 and missed <= 2 * agreed

    def near(self, exact: Tree, rounded: Fraction, slack: Fraction) -> bool:
        if not slack or variables(exact):
            return self.equal(exact, rounded)
        return self.equal(Formula("\\max", (Formula("|", (minus(exact, rounded),)), slack)), slack)

    def is_multiple(self, first: Tree, second: Tree, positive: bool) -> bool:
        """Whether their ratio is a constant other than 0, and so the same at two independent points."""
        has_values = self.equal(first, minus(combine("+", first, second), second))
        if not (variables(first) and has_values) or any(self.equal(x, Fraction(0)) for x in (first, second)):
            return False
        # The ratio is positive if it is also that of their absolute values.
        pairs = [(_primed(first), _primed(second))]
        if positive:
            pairs.append((Formula("|", (first,)), Formula("|", (second,))))
        return all(self.equal(combine("*", first, b), combine("*", a, second)) for a, b in pairs)

    def _agree_at(self, point: dict[str, Fraction], first: Tree, second: Tree) -> bool | None:
        self._span, self._is_exact, precision = 0, True, 1024
        # With variables, another point may need smaller numbers.
        no_value = (ArithmeticError if point else ZeroDivisionError, TypeError, ValueError)
        while True:
            found = None
            with _LOCK, _MP.workprec(precision), suppress(*no_value):
                _check_size(precision, _MOST_PRECISION)
                a, b = self._value(first, point), self._value(second, point)
                # Where neither is real, √(x³) and x√x differ only by the choice of a root.
                if not (point and a.imag and b.imag) or IMAGINARY in parts(Formula(",", (first, second))):
                    found = self._step("+", a, -b) == 0
            if self._is_exact or 5 * self._span + 400 <= precision or precision > _MOST_PRECISION:
                return found
            precision = 5 * self._span + 1000

    def _value(self, tree: Tree, point: dict[str, Fraction]) -> Any:
        """A `Fraction` while it is exact, and else one of mpmath's numbers."""
        if isinstance(tree, Fraction):
            return self._measured(tree)
        if not tree.arguments:
            return point[tree.head] if tree.head in point else +_CONSTANTS[tree.head]
        values = (self._value(argument, point) for argument in tree.arguments)
        if tree.head in ("+", "*"):
            return reduce(lambda a, b: self._step(tree.head, a, b), values)
        return self._step(tree.head, *values)

    def _step(self, head: str, *values: Any) -> Any:
        if time.thread_time() > self._deadline:
            raise TimeoutError
        result = _power(*values) if head == "^" else _apply(head, *values)
        self._is_exact &= all(isinstance(value, int | Fraction) for value in (result, *values))
        if isinstance(result, int | Fraction):
            return self._measured(Fraction(result))
        if not _MP.isfinite(result):
            raise ValueError("infinite")
        if head in ("*", "^"):
            self._measured(result)  # A tiny product is no rounding error, as a tiny sum or sine may be.
        noise = _MP.ldexp(1, -(_MP.prec * 3 // 5))
        result = self._measured(_MP.chop(result, noise))
        return Fraction(int(_MP.nint(result.real))) if abs(result - _MP.nint(result.real)) < noise else result

    def _measured(self, value: Any) -> Any:
        self._span = max(self._span, _bits(value))
        _check_size(self._span)
        return value


def _primed(tree: Tree) -> Tree:
    """The same formula, in variables of its own."""
    if isinstance(tree, Fraction) or not variables(tree):
        return tree
    return Formula(tree.head if tree.arguments else f"{tree.head} again", tuple(map(_primed, tree.arguments)))


def _points(tree: Tree) -> Iterator[dict[str, Fraction]]:
    """Values for the variables, of all sizes and both signs, and around the formula's steps if it has any.

    The letters that usually count things get whole numbers, as do all those of a factorial or a binomial.
    """
    names, used = sorted(variables(tree)), functions(tree)
    whole = [name for name in names if name in ("k", "m", "n", "N") or used & _COUNTING]
    draw = random.Random(0)
    for number, size in enumerate(_SIZES * 3 if names else _SIZES[:1]):
        values = {name: size * Fraction(draw.randrange(102, 202), 101) for name in names}
        values |= {name: Fraction(math.ceil(values[name]) + draw.randrange(5)) for name in whole}
        yield {name: x if number < len(_SIZES) else x * draw.choice((1, -1)) for name, x in values.items()}
    if used & {*_STEPPED, *_COUNTING}:
        own = {int(part) + gap for part in parts(tree) if isinstance(part, Fraction) for gap in (-1, 0, 1)}
        steps = [Fraction(step) for step in sorted({*range(1, 61), *own}) if step > 0]
        for step, stepped in product(steps, names):
            yield {name: step if name == stepped else draw.choice(steps) for name in names}


def _bits(value: Any) -> int:
    if isinstance(value, Fraction):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return int(abs(_MP.mag(value))) if value else 0


def _check_size(bits: Any, limit: int = _MOST_BITS) -> None:
    if bits > limit:
        raise OverflowError


def _apply(head: str, *values: Any) -> Any:
    if not all(isinstance(value, Fraction) for value in values):
        values = tuple(map(_MP.convert, values))
    if head in _RATIONAL:
        return _RATIONAL[head](*values)
    if head in _COUNTING and all(value == int(value) >= 0 for value in values):
        n, k = int(values[0]), int(values[-1])
        _check_size((min(k, n - k) if head == "\\binom" else n) * n.bit_length())
        return math.comb(n, k) if head == "\\binom" else math.prod(range(n, 0, -len(head)))
    if head in _COUNTING or head == ",":
        raise ValueError("undefined")
    if head[0].isalpha():
        # An unknown function stands for one that has no property to speak of.
        draw = random.Random(head)
        mixed = sum(value * draw.randrange(2, 99) for value in (*values, 1))
        return mixed + mixed**3 / (7 + mixed**4)
    _check_size(0 if head.startswith(("\\ln", "\\arc")) else abs(values[0]))
    return getattr(_MP, head[1:].replace("arc", "a"))(*map(_MP.convert, values))


def _power(base: Any, exponent: Any) -> Any:
    _check_size(0 if base in (0, 1, -1) else abs(exponent) * max(_bits(base) - 1, 1))
    if isinstance(exponent, Fraction) and exponent.denominator == 1:
        return base**exponent.numerator
    if isinstance(exponent, Fraction) and exponent.denominator % 2 and not base.imag and base < 0:
        return (-1) ** (exponent.numerator % 2) * _power(-base, exponent)  # The cube root of -8 is -2.
    return _MP.power(base, exponent)
