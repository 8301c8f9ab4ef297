"""Compares formulas that `formulas.spell` wrote. This file's text runs in the sandbox, and is not imported.

math-verify finds two formulas equal when they differ by very little. So it is asked only after a search for
values of the variables that tell them apart has failed. The search also spares most wrong answers the cost
of simplifying.
"""

import logging
import random
import re
import time
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import latex2sympy

logging.disable()

_CONSTANTS = {"euler": sympy.E, "imaginary": sympy.I, "pi": sympy.pi}
_NAME = re.compile(r"(?<=\\variable\{)\w+")
_DIGITS = 30


def answer(question: str, *formulas: str) -> None:
    """Prints the verdict and the CPU time that it took."""
    started = time.process_time()
    try:
        verdict = bool(_QUESTIONS[question](*map(_parse, formulas)))
    except MemoryError:
        raise
    except Exception:  # The parser and SymPy raise all kinds for what they cannot read.
        verdict = False
    print(verdict, time.process_time() - started)


@lru_cache(1024)
def _parse(formula: str) -> Any:
    # Parsing is the slow part, so formulas that differ only in their numbers and letters share it.
    names = list(dict.fromkeys(_NAME.findall(formula)))
    shape = _parse_shape(_NAME.sub(lambda name: f"p{names.index(name[0])}", formula))
    meanings = {symbol: _meaning(names[int(symbol.name[1:])]) for symbol in shape.free_symbols}
    value = shape.xreplace(meanings).doit()
    if value.has(sympy.nan, sympy.zoo):
        raise ValueError("undefined")
    return value.replace(
        _is_odd_root_of_negative, lambda root: sympy.real_root(root.base, root.exp.q) ** root.exp.p
    )


@lru_cache(1024)
def _parse_shape(shape: str) -> Any:
    parsed = latex2sympy(shape, normalization_config=None)
    if not isinstance(parsed, sympy.Expr):
        raise ValueError("not one value")
    return parsed


def _meaning(name: str) -> Any:
    if name.startswith("n"):
        top, bottom = name[1:].split("over")
        return sympy.Rational(int(top, 16), int(bottom, 16))
    return _CONSTANTS.get(name) or sympy.Symbol(name, real=True)


def _is_odd_root_of_negative(part: Any) -> bool:
    """SymPy takes the cube root of -8 to be complex."""
    return bool(part.is_Pow and part.base.is_negative and part.exp.is_Rational and part.exp.q % 2 == 1)


def _points(formula: Any) -> list[dict[Any, Any]]:
    """Values for the variables: all positive, all negative, and large."""
    symbols = sorted(formula.free_symbols, key=str)
    draw = random.Random(0)
    factors = (1, -1, 7) if symbols else (1,)
    return [
        {x: sympy.Rational(factor * draw.randrange(102, 303), 101) for x in symbols} for factor in factors
    ]


def _is_nonzero_somewhere(formula: Any) -> bool:
    for point in _points(formula):
        try:
            value = formula.xreplace(point).evalf(_DIGITS, strict=True, maxn=400)
        except (ArithmeticError, ValueError, TypeError):
            continue  # It cannot be told from zero here, or has no value.
        if value.is_number and value.is_finite and value.is_zero is False:
            return True
    return False


def _equal(gold: Any, given: Any) -> bool:
    if gold == given:
        return True
    difference = gold - given
    if _is_nonzero_somewhere(difference):
        return False
    if sympy.expand(difference) == 0:
        return True
    return bool(math_verify.verify(difference, sympy.S.Zero, timeout_seconds=None))


def _near(exact: Any, rounded: Any, slack: Any) -> bool:
    return bool(exact.is_number and abs((exact - rounded).evalf(_DIGITS)) <= slack)


def _factor(gold: Any, given: Any) -> Any:
    """The constant by which `given` is a multiple of `gold`, or 0."""
    if not gold.free_symbols or gold.free_symbols != given.free_symbols:
        return 0
    factor = (given / gold).xreplace(_points(gold)[0])
    return factor if factor.is_finite and _equal(gold * factor, given) else 0


_QUESTIONS: dict[str, Any] = {
    "equal": _equal,
    "near": _near,
    "multiple": lambda gold, given: _factor(gold, given) != 0,
    "positive multiple": lambda gold, given: _factor(gold, given) > 0,
}
