"""Decides whether an answer says what the gold one does. Only formulas are left to algebra."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence

from rollgym.envs.math import asked_units, formulas
from rollgym.envs.math.choices import Choice, read_choice
from rollgym.envs.math.notation import GREEK, LETTER, TEXT, readable
from rollgym.envs.math.numbers import Number, read_number, same_number
from rollgym.envs.math.units import Unit
from rollgym.envs.math.values import (
    LIST,
    RATIO,
    SET,
    UNION,
    Clock,
    Formula,
    Group,
    Numeral,
    Quantity,
    Relation,
    Text,
    Value,
    as_range,
    as_text,
    read,
)
from rollgym.envs.math.words import NUMBER_NAMES

#: Answers one of the questions in `algebra.py` about spelled formulas.
Algebra = Callable[..., Awaitable[bool]]

_VARIABLE = rf"{LETTER}(?:_\{{[^{{}}]*\}})?"
_ONE_NAME = (
    rf"(?:m?\\angle|\\triangle)?(?:{_VARIABLE}|[A-Z]{{2,3}}|[a-z]{{4,}})'*(?:\^\{{-1\}})?(?:\([^()]*\))?"
)
# What an answer may be called: x, f(2), AB, \angle ABC, A:B, (x, y), area.
_NAME = re.compile(rf"{_ONE_NAME}(?::{_ONE_NAME})*|\({_VARIABLE}(?:,{_VARIABLE})+\)")
_ASKS_FOR_ORDER = re.compile(
    r"(?:(?:in|de)creasing|(?:a|de)scending) order|(?:least|smallest|greatest|largest) to (?:the )?\w+st\b",
    re.I,
)
_BASE_NAMES = {2: "binary", 3: "ternary", 8: "octal", 16: "hexadecimal"}
_EULER_OR_EXPONENT = re.compile(r"(\de)([+-]1)")
_GREEK_TUPLES = (r"r \theta", r"r \theta z", r"\rho \theta", r"\alpha \beta", r"\alpha \beta \gamma")
_MIRRORED = {"<": ">", ">": "<", "\\le": "\\ge", "\\ge": "\\le"}


class AnswerComparison:
    """Compares answers to one question. In every method the gold comes first."""

    def __init__(self, algebra: Algebra, question: str, options: Mapping[str, str]) -> None:
        self._algebra = algebra
        self._question = question
        self._options = options

    async def same_answer(self, gold: str, answer: str) -> bool:
        right, given = self._choice(gold), self._choice(answer)
        if given and given.text and not await self._is_one_option(given):
            return False
        if right and given:
            if right.marked or given.marked or self._options:
                if right.text and given.text and not await self._same_text(right.text, given.text):
                    return False
                return right.letter.upper() == given.letter.upper()
            return right.letter == given.letter
        # A letter stands for its option's text, where that is known.
        if right:
            gold = right.text or self._options.get(right.letter.upper(), gold)
        if given:
            answer = given.text or self._options.get(given.letter.upper(), answer)
        return await self._same_text(gold, answer)

    def _choice(self, text: str) -> Choice | None:
        choice = read_choice(text)
        if choice and self._options and choice.letter.upper() not in self._options:
            return None
        return choice

    async def _is_one_option(self, choice: Choice) -> bool:
        """Whether the text is the letter's own, so that `(B) 48` cannot back two options."""
        if self._options:
            return await self._same_text(self._options[choice.letter.upper()], choice.text)
        return not choice.may_hedge

    async def _same_text(self, gold: str, answer: str) -> bool:
        texts = readable(gold), readable(answer)
        if texts[0] and texts[1] and texts[0].replace(TEXT, "") == texts[1].replace(TEXT, ""):
            return True
        if await self._same(read(gold, self._question), read(answer, self._question)):
            return True
        # 2e-1 is a fifth, but beside a formula in e it is such a formula too.
        if "e" in gold and "e" in answer and any(map(_EULER_OR_EXPONENT.fullmatch, (gold, answer))):
            spaced = [read(_EULER_OR_EXPONENT.sub(r"\1 \2", text)) for text in (gold, answer)]
            return await self._same(*spaced)
        return False

    async def _same(self, gold: Value, given: Value) -> bool:
        if gold == given:
            return True
        if _is(gold, LIST, SET) or _is(given, LIST, SET):
            return await self._same_collection(gold, given)
        if isinstance(gold, Relation) or isinstance(given, Relation):
            return await self._same_statement(gold, given)
        if isinstance(gold, Quantity) or isinstance(given, Quantity):
            return await self._same_quantity(gold, given)
        match gold, given:
            case Number(), Number():
                return same_number(gold, given)
            case Text(), Text():
                return gold.text == given.text
            case Group(), Group():
                return await self._same_group(gold, given)
            case Numeral(), Number():
                return self._base_is_implied(gold) and given == read_number(gold.digits or "0")
            case Number(), Numeral():
                # A question that only mentions the base may be asking for the value in base ten.
                is_asked_for = re.search(rf"\b(?:in|to) base[- $]*{given.base}\b[$ ]*[.?]", self._question)
                return bool(is_asked_for) and gold == read_number(given.digits or "0")
            case (Number() as number, Formula(exact)) | (Formula(exact), Number() as number) if number.slack:
                rounded, slack = map(formulas.spell_number, (number.value, number.slack))
                return await self._algebra("near", exact, rounded, slack)
        first, second = _formula(gold), _formula(given)
        return bool(first and second) and await self._algebra("equal", first, second)

    def _base_is_implied(self, numeral: Numeral) -> bool:
        """Where the question names the base, the subscript may be left out."""
        names = [str(numeral.base), *NUMBER_NAMES[numeral.base : numeral.base + 1]]
        mention = rf"\bbase[- $]*(?:{'|'.join(names)})\b|\d_\{{?{numeral.base}\b"
        if numeral.base in _BASE_NAMES:
            mention += f"|{_BASE_NAMES[numeral.base]}"
        return bool(re.search(mention, self._question, re.I))

    async def _same_in_order(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        if len(gold) != len(given):
            return False
        for first, second in zip(gold, given, strict=True):
            if not await self._same(first, second):
                return False
        return True

    async def _same_in_any_order(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        if len(gold) != len(given):
            return False
        unused = list(given)
        for value in gold:
            found = value if value in unused else await self._find(value, unused)
            if found is None:
                return False
            unused.remove(found)
        return True

    async def _find(self, gold: Value, candidates: Sequence[Value]) -> Value | None:
        for candidate in candidates:
            if await self._same(gold, candidate):
                return candidate
        return None

    async def _same_collection(self, gold: Value, given: Value) -> bool:
        # In x = \{1, 2\}, the name is the whole set's.
        if isinstance(gold, Relation) and _is(gold.sides[-1], SET):
            return await self._same_statement(gold, given)
        if isinstance(given, Relation) and _is(given.sides[-1], SET):
            return await self._same_statement(gold, given)
        wanted, offered = _members(gold), _members(given)
        if isinstance(gold, Group) and gold.kind == "()" and _is(given, LIST):
            # A bare pair is not taken for (1, 2), which may be an interval.
            is_tuple = _names_in_order(offered, self._question) or (len(offered) > 2 and not _names(offered))
            return is_tuple and await self._same_in_order(gold.items, offered)
        if _is(gold, LIST) and len(_names(wanted)) > 1 and not _names(offered):
            if isinstance(given, Group) and given.kind == "()":
                offered = given.items
            return not _is(given, SET) and await self._same_in_order(wanted, offered)
        if _is(gold, LIST) and _ASKS_FOR_ORDER.search(self._question):
            return await self._same_in_order(wanted, offered)
        if _is(gold, LIST) and len(offered) < len(wanted):
            wanted = await self._without_respellings(wanted)
        return await self._same_in_any_order(wanted, offered)

    async def _without_respellings(self, values: Sequence[Value]) -> list[Value]:
        """A solution may box one value in two forms. The same form twice is a repeated value."""
        kept: list[Value] = []
        for value in values:
            if value in kept or await self._find(value, kept) is None:
                kept.append(value)
        return kept

    async def _same_group(self, gold: Group, given: Group) -> bool:
        if gold.kind == given.kind == UNION:
            return await self._same_in_any_order(gold.items, given.items)
        if gold.kind == given.kind == RATIO:
            return await self._same_in_order(gold.items, given.items) or await self._in_proportion(
                gold, given
            )
        # Three values cannot be an interval, so square brackets make a tuple of them too.
        are_tuples = {gold.kind, given.kind} == {"()", "[]"} and len(gold.items) > 2
        return (gold.kind == given.kind or are_tuples) and await self._same_in_order(gold.items, given.items)

    async def _in_proportion(self, gold: Group, given: Group) -> bool:
        if len(gold.items) != len(given.items):
            return False
        shares = [
            [Group(RATIO, (term, ratio.items[-1])) for term in ratio.items[:-1]] for ratio in (gold, given)
        ]
        for first, second in zip(*(map(_formula, terms) for terms in shares), strict=True):
            if not (first and second and await self._algebra("equal", first, second)):
                return False
        return True

    async def _same_quantity(self, gold: Value, given: Value) -> bool:
        first = gold if isinstance(gold, Quantity) else Quantity(gold, Unit())
        second = given if isinstance(given, Quantity) else Quantity(given, Unit())
        if first.unit.conflicts_with(second.unit) or not self._fits_the_question(first, second.unit):
            return False
        if isinstance(first.value, Clock) and isinstance(second.value, Clock):
            return _same_time(first.value, first.unit, second.value, second.unit)
        if _names_its_unit(first, second):
            return True
        if first.unit.scale == second.unit.scale:
            return await self._same(first.value, second.value)
        scaled = _scaled(first), _scaled(second)
        if scaled[0] and scaled[1] and await self._same(scaled[0], scaled[1]):
            return True
        return self._scale_is_implied(first, second) and await self._same(first.value, second.value)

    def _fits_the_question(self, gold: Quantity, unit: Unit) -> bool:
        """Whether an answer may add this unit. In a vote there is no question to go by."""
        if unit.scale_word == "percent" and gold.unit.scale_word != "percent":
            if gold.unit.measures:
                return False
            if not self._question or asked_units.may_ask_for_a_percentage(self._question):
                return True
            # 30% is still a way to write the share 0.3.
            is_share = not isinstance(gold.value, Number) or 0 <= abs(gold.value.value) <= 1
            return is_share and not asked_units.asks_for_a_measure(self._question)
        is_the_golds_own = gold.unit.measures or gold.unit.nouns & unit.nouns
        return bool(is_the_golds_own) or not asked_units.contradicts(unit, self._question)

    def _scale_is_implied(self, gold: Quantity, given: Quantity) -> bool:
        """Whether 5 may mean 5% or 5 million."""
        if gold.unit.scale_word and given.unit.scale_word:
            return False
        word = gold.unit.scale_word or given.unit.scale_word
        if word != "percent":
            return bool(re.search(rf"\b(?:in|many|nearest) {word}", self._question, re.I))
        if gold.unit.scale_word:
            return True
        if isinstance(gold.value, Number) and 0 < abs(gold.value.value) < 1:
            return "percent" in self._question.lower()
        return not self._question or asked_units.may_ask_for_a_percentage(self._question)

    async def _same_statement(self, gold: Value, given: Value) -> bool:
        first, second = self._named(gold, is_gold=True), self._named(given, is_gold=False)
        if isinstance(given, Relation) and not await self._chain_holds(given):
            return False
        if first and second and (first[0] == second[0] or not (first[0] and second[0])):
            return await self._same(first[1], second[1])
        if not isinstance(given, Relation):
            return False
        if isinstance(gold, Relation):
            return await self._same_relation(gold, given)
        # x(x+1) = x^2+x gives one answer twice.
        return set(given.signs) == {"="} and await self._same_in_order([gold] * len(given.sides), given.sides)

    def _named(self, value: Value, is_gold: bool) -> tuple[str, Value] | None:
        """The name that a statement gives a value, and that value. A bare value has the name ""."""
        if not isinstance(value, Relation):
            return "", value
        if found := as_range(value):
            return found
        if not set(value.signs) <= {"=", "\\in"}:
            return None
        name, last = value.written[0], value.sides[-1]
        if _is_constant(name):
            return ("", last) if _is_constant(value.written[-1]) else None
        is_letter = re.fullmatch(LETTER, name)
        if is_letter and re.search(rf"(?<![a-zA-Z\\]){re.escape(name)}(?![a-z]{{2}})", value.written[-1]):
            return None
        if _NAME.fullmatch(name):
            return name, last
        # "Find $2a+b$" makes 2a+b a name. Unasked, a gold of the form x+y = 1 is an equation.
        asked = [as_text(readable(formula) or "") for formula in self._question.split("$")[1::2]]
        if name in asked or not (is_gold or re.search(r"\d", name)):
            return name, last
        return None

    async def _chain_holds(self, chain: Relation) -> bool:
        """In `x = 2 + 3 = 5` the numbers must agree, or `3 = 5` would offer two answers."""
        if set(chain.signs) != {"="} or not _is_constant(chain.written[-1]):
            return True
        for side, text in zip(chain.sides[:-1], chain.written, strict=False):
            if _is_constant(text) and not await self._same(chain.sides[-1], side):
                return False
        return True

    async def _same_relation(self, gold: Relation, given: Relation) -> bool:
        mirrored = tuple(_MIRRORED.get(sign, sign) for sign in reversed(given.signs))
        for signs, sides in ((given.signs, given.sides), (mirrored, given.sides[::-1])):
            if signs != gold.signs:
                continue
            if await self._same_in_order(gold.sides, sides):
                return True
            terms = [_formula(side) for side in (*gold.sides, *sides)]
            if len(terms) == 4 and all(terms) and signs != ("\\in",):
                question = "positive multiple" if signs[0] in _MIRRORED else "multiple"
                if await self._algebra(question, f"{terms[0]}-({terms[1]})", f"{terms[2]}-({terms[3]})"):
                    return True
        return False


def _is(value: Value, *kinds: str) -> bool:
    return isinstance(value, Group) and value.kind in kinds


def _members(value: Value) -> Sequence[Value]:
    return value.items if isinstance(value, Group) and value.kind in (LIST, SET) else (value,)


def _names(values: Sequence[Value]) -> list[str]:
    """The different names in a list such as `x = 1, y = 2`."""
    equations = [value for value in values if isinstance(value, Relation) and value.signs == ("=",)]
    return list(dict.fromkeys(equation.written[0] for equation in equations))


def _names_in_order(values: Sequence[Value], question: str) -> bool:
    """Whether the names stand in the order of the question's tuple, or else in the usual one."""
    names = _names(values)
    if len(names) != len(values):
        return False
    tuples = [inside.replace(" ", "").split(",") for inside in re.findall(r"\(([^()]*)\)", question)]
    if named := [order for order in tuples if sorted(order) == sorted(names)]:
        return names in named
    is_latin = not any(name.startswith("\\") for name in names)
    return names == sorted(names) if is_latin else " ".join(names) in _GREEK_TUPLES


def _is_constant(text: str) -> bool:
    return not re.search(
        rf"(?<![a-zA-Z\\])(?![ei](?![a-zA-Z]))[a-zA-Z]|\\(?i:{GREEK}|angle|sin[a-z]|cos[a-z])", text
    )


def _formula(value: Value) -> str | None:
    match value:
        case Formula(spelled):
            return spelled
        case Number():
            return formulas.spell_number(value.value)
        case Text():
            return value.product
        case Group(kind, (top, bottom)) if kind == RATIO and _formula(top) and _formula(bottom):
            return f"\\frac{{{_formula(top)}}}{{{_formula(bottom)}}}"
    return None


def _scaled(quantity: Quantity) -> Value | None:
    value, scale = quantity.value, quantity.unit.scale
    if scale == 1:
        return value
    if isinstance(value, Number):
        return value.times(scale)
    if isinstance(value, Formula):
        return Formula(f"({value.spelled})\\cdot {formulas.spell_number(scale)}")
    return None


def _names_its_unit(marked: Quantity, other: Quantity) -> bool:
    """If the gold is 5\\text{ m}, the m of the answer 5m is that unit."""
    if not isinstance(marked.value, Number) or len(marked.unit.measures) != 1 or marked.unit.scale_word:
        return False
    [unit] = marked.unit.measures
    return other.value == Formula(f"{formulas.spell_number(marked.value.value)}{formulas.spell(unit)}")


def _same_time(first: Clock, first_unit: Unit, second: Clock, second_unit: Unit) -> bool:
    """4:30 p.m. is 4:30 and 16:30."""

    def readings(clock: Clock, unit: Unit) -> set[tuple[int, ...]]:
        hour, *rest = clock.fields
        halves = [12 * (half == "pm") for half in unit.measures & {"am", "pm"} if hour <= 12]
        return {clock.fields, *((hour % 12 + half, *rest) for half in halves)}

    return bool(readings(first, first_unit) & readings(second, second_unit))
