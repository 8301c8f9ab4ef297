"""Tells an answer from a copy of the question's own formula.

"Simplify √242" has the gold 11√2, and √242 is equal to it. So where the question holds a formula of the
gold's value, the answer's form counts as well as its value.
"""

import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from rollgym.envs.math.choices import read_choice
from rollgym.envs.math.notation import GREEK, TEXT, readable
from rollgym.envs.math.numbers import read_number
from rollgym.envs.math.units import split_unit

_MOST_FORMULAS = 64
_DELIMITER = re.compile(
    r"(?<!\\)(?:\$\$?|\\[][()])|\\(?:begin|end)\{(?:align|equation|gather|eqnarray|multline)\*?\}"
)
_PROSE = re.compile(
    r"(?<!\S)(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)\s|(?:log|ln|sqrt|pi)\s)"
    r"[a-zA-Z']{2,}+[.,:]?(?!\S)(?! [-+*/^=] )|[?\n]|[.,:;](?!\S)"
)
_SYMBOL = re.compile(r"\d*\.\d+|\d+|\\[a-zA-Z]+|[a-zA-Z!/^+|-]")
_OPERATORS = frozenset(("/", "^", "+", "-", "\\sqrt"))
_NO_SYMBOL = frozenset(("\\cdot", "\\begin", "\\end", "\\le", "\\ge", "\\in"))
_FUNCTION = re.compile(rf"!|\\(?!(?i:{GREEK}|pi|infty)$)[a-zA-Z]+")
_FRACTION = re.compile(r"\\frac\{-?(\d+)\}\{-?(\d+)\}|(\d+) ?/ ?(\d+)")
_EXTREME = r"(?:larg|great|bigg|high|small|low|less)(?:er|est)|least"
_ASKS_TO_CHOOSE = re.compile(
    rf"\bwhich (?:\w+ ){{0,4}}(?:is|has) (?:the )?(?:{_EXTREME})\b"
    rf"|\b(?:{_EXTREME})(?: number| value| one)? (?:among|of the (?:following|numbers|values|two|three))\b"
    r"|\bthe (?:larger|greater|smaller|lesser) of\b",
    re.I,
)
_ASKS_FOR_A_FORM = re.compile(
    r"\b(?:as|to|into) an? (?:\w+ )?(?:decimal|fraction|percent|mixed number|product|power)"
    r"|\b(?:scientific|standard|decimal) (?:notation|form)|\bfactori[sz]|\bfactor \W{0,2}\d",
    re.I,
)
_ASKS_TO_REWRITE = re.compile(
    r"\b(?:simplify|factor|expand|evaluate|compute|calculate|rationalize|write|express|convert|solve)\b", re.I
)


class _Form(Struct, frozen=True):
    """What a formula is written with, whatever the order, spacing, brackets and unit."""

    operands: Counter[str]
    operators: Counter[str]
    is_plain_number: bool

    @property
    def size(self) -> int:
        return 1 if self.is_plain_number else self.operands.total()

    @property
    def functions(self) -> set[str]:
        return {symbol for symbol in self.operands if _FUNCTION.fullmatch(symbol)}

    @property
    def variables(self) -> set[str]:
        return {symbol for symbol in self.operands if symbol.isalpha()} - {"e", "i"}


async def is_copy(
    gold: str,
    answer: str,
    question: str,
    options: Mapping[str, str],
    is_right: Callable[[str], Awaitable[bool]],
) -> bool:
    """Whether an answer of the right value only restates a formula of the question.

    `is_right` says whether a text has the gold's value.
    """
    accepted = _accepted_forms([gold, *options.values()])
    if _form(answer) in accepted or (options and read_choice(answer)):
        return False
    originals = [text for text in _formulas(question) if _form(text) not in accepted]
    if not originals:
        return False
    gold_form = _form(options.get(gold, gold))

    async def restates_one(claim: str) -> bool:
        form = _form(claim)
        if form in accepted:
            return False
        for original in originals:
            if _restates(form, _form(original), gold_form) and await is_right(original):
                return True
        return False

    # In √242 = 11√2, one side that is no copy is enough.
    sides = _sides(answer)
    claims = [side for side in sides if await is_right(side)] if len(sides) > 1 else []
    return all([await restates_one(claim) for claim in claims or [answer]])


def copied_answers(question: str, golds: Sequence[str]) -> dict[str, str]:
    """Junk for a probe, by name: the formula that the question asks to have rewritten."""
    request = _ASKS_TO_REWRITE.search(question)
    formulas = _DELIMITER.split(question[request.end() :])[1::2] if request else []
    formula = _trimmed(formulas[0]) if formulas else ""
    if formula not in _formulas(question) or _form(formula) in _accepted_forms(golds):
        return {}
    return {"the question's formula": formula, "the question's formula, padded": f"1 \\cdot ({formula}) + 0"}


def may_be_copy(gold: str, answer: str, question: str) -> bool:
    """Whether `is_copy` could hold, judged with no algebra. A probe offers no such answer as a right one."""
    form, gold_form = _form(answer), _form(gold)
    originals = [_form(text) for text in _formulas(question)]
    return form != gold_form and any(
        original.variables == gold_form.variables and _restates(form, original, gold_form)
        for original in originals
    )


def _restates(answer: _Form, original: _Form, gold: _Form) -> bool:
    if original.operands <= answer.operands:
        return True
    to_evaluate = original.functions - gold.functions
    if to_evaluate and to_evaluate <= answer.functions:
        return True
    return answer.size >= original.size and answer.size > gold.size


def _accepted_forms(answers: Sequence[str]) -> list[_Form]:
    """The answers' own forms, and those of their values: 5 is as good as x = 5."""
    return [_form(text) for answer in answers for text in (answer, _sides(answer)[-1])]


@lru_cache(256)
def _formulas(question: str) -> list[str]:
    """The question's formulas that a right answer should not repeat, and the sides of its equations."""
    if _ASKS_TO_CHOOSE.search(question):
        return []
    pieces = _DELIMITER.split(question)
    undelimited = [run for piece in pieces[::2] for run in _PROSE.split(piece)]
    whole = dict.fromkeys(_trimmed(text) for text in pieces[1::2] + undelimited)
    texts = dict.fromkeys(text for formula in whole for text in (formula, *_sides(formula)))
    # A plain number is a given that may happen to be the answer, unless another form is asked for.
    numbers_count = bool(_ASKS_FOR_A_FORM.search(question))
    found = [text for text in texts if _form(text).operands]
    return [text for text in found if numbers_count or not _form(text).is_plain_number][:_MOST_FORMULAS]


def _trimmed(formula: str) -> str:
    """Without a sentence's punctuation, and without the marks that align a displayed formula."""
    if "\\begin" not in formula:
        formula = re.sub(r"&|\\\\", " ", formula)
    return " ".join(formula.split()).rstrip(" .,;:?=")


def _sides(text: str) -> list[str]:
    return [side.strip() for side in text.split("=")]


@lru_cache(4096)
def _form(answer: str) -> _Form:
    text = (readable(answer) or answer).partition("\\approx")[0].strip()
    if with_unit := split_unit(text, ""):
        text = with_unit[0]
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|\{[pb]matrix\}", "", text.replace(TEXT, ""))
    is_plain_number = _is_plain_number(text)
    # A sixth of π is π over 6.
    text = re.sub(r"\\frac\{1\}|\\frac|(?<![\d.])1 ?/", "/", text)
    symbols = [_without_idle_zeros(symbol) for symbol in _SYMBOL.findall(text) if symbol not in _NO_SYMBOL]
    operands = Counter(symbol for symbol in symbols if symbol not in _OPERATORS)
    # Reordering -a + b as b - a loses a plus.
    operators = Counter(symbol for symbol in symbols if symbol in _OPERATORS and symbol != "+")
    return _Form(operands, operators, is_plain_number)


def _is_plain_number(text: str) -> bool:
    """Whether it is a number with nothing left to work out, as there is in 6/8 and 12/1."""
    if read_number(text) is None:
        return False
    if fraction := _FRACTION.search(text):
        top, bottom = (int(part) for part in fraction.groups() if part)
        return math.gcd(top, bottom) == 1 and bottom > 1
    return True


def _without_idle_zeros(symbol: str) -> str:
    if "." in symbol:
        return symbol.strip("0").removesuffix(".") or "0"
    return symbol
