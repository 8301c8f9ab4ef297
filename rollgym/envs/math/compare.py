"""Decides whether an answer says what the gold one does.

Each is first read as a kind of thing, and then compared by that kind's rule. Where a notation has two
readings and the question does not settle it, the answer is not paid.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, starmap
from operator import attrgetter

from rollgym.envs.math import formulas, questions, values
from rollgym.envs.math.algebra import Algebra
from rollgym.envs.math.choices import Choice, read_choice, same_picks
from rollgym.envs.math.claims import claim_of
from rollgym.envs.math.copies import is_copy
from rollgym.envs.math.formulas import PI, Formula, Tree, minus, parts, radians, variables
from rollgym.envs.math.notation import LETTER, TEXT, readable
from rollgym.envs.math.numbers import Number, read_number, same_number
from rollgym.envs.math.questions import has_variable
from rollgym.envs.math.units import Unit
from rollgym.envs.math.values import Clock, Group, Numeral, Quantity, Relation, Text, Value, is_group
from rollgym.envs.math.words import NUMBERS

_VARIABLE = rf"{LETTER}(?:_\{{[^{{}}]*\}})?"
_ONE_NAME = (
    rf"(?:m?\\angle|\\triangle)?(?:{_VARIABLE}|[A-Z]{{2,3}}|[a-z]{{4,}})'*(?:\^\{{-1\}})?(?:\([^()]*\))?"
)
# What an answer may be called: x, f(2), AB, \angle ABC, A:B, area.
_NAME = re.compile(rf"{_ONE_NAME}(?::{_ONE_NAME})*")
_LETTER = re.compile(rf"\\[a-zA-Z]+|{TEXT}[a-zA-Z]+|([a-zA-Z])")
_BASE_NAMES = {2: "binary", 3: "ternary", 8: "octal", 16: "hexadecimal"}
_EULER_OR_EXPONENT = re.compile(r"(\de)([+-]1)")
_MIRRORED = {"<": ">", ">": "<", "\\le": "\\ge", "\\ge": "\\le"}


def verdict(gold: str, answer: str, seconds: float, question: str, options: Mapping[str, str]) -> bool | None:
    """None if it needs too long, or too large a number. `options` are the question's, by letter."""

    def is_right(text: str) -> bool | None:
        try:
            return _Comparison(seconds, question, options).same_answer(gold, text)
        except (TimeoutError, OverflowError):
            return None

    right = options.get(gold, gold)
    return gold == answer or (is_right(answer) and not is_copy(right, answer, question, is_right))


class _Comparison:
    """Compares answers to one question. In every method the gold comes first."""

    def __init__(self, seconds: float, question: str, options: Mapping[str, str]) -> None:
        self._algebra = Algebra(seconds)
        self._question = question
        self._options = options

    def same_answer(self, gold: str, answer: str) -> bool:
        if (picked := same_picks(gold, answer, self._question, self._options)) is not None:
            return picked
        right, given = read_choice(gold, self._options), read_choice(answer, self._options)
        if given and given.text and not self._is_one_option(given):
            return False
        if right and given:
            if right.marked or given.marked or self._options:
                if right.text and given.text and not self._same_text(right.text, given.text):
                    return False
                return right.letter.upper() == given.letter.upper()
            return right.letter == given.letter
        # A letter stands for its option's text, where that is known.
        if right:
            gold = right.text or self._options.get(right.letter.upper(), gold)
        if given:
            answer = given.text or self._options.get(given.letter.upper(), answer)
        return self._same_text(gold, answer)

    def _is_one_option(self, choice: Choice) -> bool:
        """Whether the text is the letter's own, so that `(B) 48` cannot back two options."""
        if self._options:
            return self._same_text(self._options[choice.letter.upper()], choice.text)
        return not choice.may_hedge

    def _same_text(self, gold: str, answer: str) -> bool:
        first, second = claim_of(gold, self._question), claim_of(answer, self._question)
        if first is None or second is None:
            return values.read(gold) == values.read(answer)
        read = values.Reader(self._question).several
        pairs = (map(read, pair) for pair in self._readings(first, second, answer))
        return first.replace(TEXT, "") == second.replace(TEXT, "") or any(starmap(self._same, pairs))

    def _readings(self, gold: str, claim: str, answer: str) -> Iterator[tuple[str, str]]:
        if questions.is_calculus(self._question):
            gold, claim = (re.sub(r"\\log(?!_)", r"\\ln", text) for text in (gold, claim))
        yield gold, claim
        # 2e-1 is a fifth, but beside a formula in e it is such a formula too.
        if "e" in gold and "e" in claim and any(map(_EULER_OR_EXPONENT.fullmatch, (gold, claim))):
            yield _EULER_OR_EXPONENT.sub(r"\1 \2", gold), _EULER_OR_EXPONENT.sub(r"\1 \2", claim)
        wanted, offered = ({*_LETTER.findall(text.rpartition("=")[2]), ""} for text in (gold, claim))
        if len(wanted - offered) == len(offered - wanted) == 1:
            [right], [given] = wanted - offered, offered - wanted
            if self._is_any_letter(right, gold, given, readable(answer) or ""):
                yield gold, _LETTER.sub(lambda letter: right if letter[0] == given else letter[0], claim)

    def _is_any_letter(self, right: str, gold: str, given: str, answer: str) -> bool:
        """Whether the letters are a function's argument, or a parameter that the answer is free to name."""
        if re.search(rf"[a-zA-Z]\({given}\) ?=", answer):
            return bool(re.search(rf"[a-zA-Z]\({right}\)", gold if "=" in gold else self._question))
        is_period = {right, given} <= set("kmn") and re.search(r"\\pi|°", gold)
        is_declared = re.search(rf"(?:integer|where) {TEXT}?{given}\b|\b{given} ?\\in", answer)
        is_free = (is_declared or {right, given} <= set("cCK")) and not has_variable(self._question, right)
        return bool(is_period or is_free) and not has_variable(self._question, given)

    def _same(self, gold: Value, given: Value) -> bool:
        if gold == given:
            return True
        if is_group(gold, "list", "set") or is_group(given, "list", "set"):
            return self._same_collection(gold, given)
        if isinstance(gold, Relation) or isinstance(given, Relation):
            return self._same_statement(gold, given)
        if isinstance(gold, Quantity) or isinstance(given, Quantity):
            return self._same_quantity(gold, given)
        match gold, given:
            case Number(), Number():
                return same_number(gold, given)
            case Text(), Text():
                return gold.text == given.text
            case Group(), Group():
                return self._same_group(gold, given)
            case Numeral(), Number():
                return self._base_is_implied(gold) and given == read_number(gold.digits or "0")
            case Number(), Numeral():
                # A question that only mentions the base may be asking for the value in base ten.
                is_asked_for = re.search(rf"\b(?:in|to) base[- $]*{given.base}\b[$ ]*[.?]", self._question)
                return bool(is_asked_for) and gold == read_number(given.digits or "0")
            case (Number() as number, Formula() as tree) | (Formula() as tree, Number() as number):
                return self._algebra.near(tree, number.value, number.slack)
        first, second = _tree(gold), _tree(given)
        return first is not None and second is not None and self._algebra.equal(first, second)

    def _base_is_implied(self, numeral: Numeral) -> bool:
        """Where the question names the base, the subscript may be left out."""
        names = "|".join([str(numeral.base), *(name for name in NUMBERS if NUMBERS[name] == numeral.base)])
        mention = rf"\bbase[- $]*(?:{names})\b|\d_\{{?{numeral.base}\b"
        return bool(re.search(f"{mention}|{_BASE_NAMES.get(numeral.base, mention)}", self._question, re.I))

    def _same_in_order(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        return len(gold) == len(given) and all(map(self._same, gold, given))

    def _same_in_any_order(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        unused = list(given)
        for value in gold if len(gold) == len(given) else ():
            found = value if value in unused else next((x for x in unused if self._same(value, x)), None)
            if found is None:
                return False
            unused.remove(found)
        return len(gold) == len(given)

    def _same_sequence(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        """Values with names, as in `y = 2, x = 1`, go by those. Others go by their place."""
        names, are_numbers = _names(given), all(isinstance(value, Number) for value in gold)
        if names and _names(gold):
            return self._same_in_any_order(gold, given)
        if are_numbers and {name[:3] for name in names} == {"min", "max"}:
            gold = sorted(gold, key=attrgetter("value"), reverse=names[0].startswith("max"))
        elif names:
            order = questions.order_of(names, self._question)
            given = [given[names.index(name)] for name in order or ()]
        return self._same_in_order(gold, given)

    def _same_collection(self, gold: Value, given: Value) -> bool:
        # In x = \{1, 2\}, the name is the whole set's.
        if any(isinstance(value, Relation) and is_group(value.sides[-1], "set") for value in (gold, given)):
            return self._same_statement(gold, given)
        wanted, offered = values.members(gold), values.members(given)
        if is_group(gold, "union") and is_group(given, "list"):
            return self._same_in_any_order(gold.items, offered)
        if is_group(gold, "()", "[]", "matrix") and is_group(given, "list"):
            is_tuple = gold.kind == "matrix" or self._is_tuple(gold.items, offered)
            return is_tuple and self._same_sequence(_entries(gold), offered)
        if not is_group(gold, "list"):
            return self._same_in_any_order(wanted, offered)
        if is_group(given, "()", "[]"):
            is_tuple = self._is_tuple(wanted, given.items) or questions.asks_for_an_order(self._question)
            return is_tuple and self._same_sequence(wanted, given.items)
        # x = 1, y = 2 has an order, while the roots x_1 = 1, x_2 = 2 have none.
        are_unknowns = any(len({name.split("_")[0] for name in _names(x)}) > 1 for x in (wanted, offered))
        if are_unknowns or questions.asks_for_an_order(self._question):
            return not is_group(given, "set") and self._same_sequence(wanted, offered)
        if len(offered) < len(wanted):
            # A solution may box one value in two forms. The same form twice is a repeated value.
            again = [b for a, b in combinations(wanted, 2) if a != b and self._same(a, b)]
            wanted = [value for value in wanted if value not in again]
        return self._same_in_any_order(wanted, offered)

    def _is_tuple(self, gold: Sequence[Value], given: Sequence[Value]) -> bool:
        """Two values in brackets may be an interval, unless something rules that out."""
        return len(gold) > 2 or any(map(_names, (gold, given))) or questions.asks_for_a_tuple(self._question)

    def _same_group(self, gold: Group, given: Group) -> bool:
        kinds = {gold.kind, given.kind}
        if kinds == {"union"}:
            return self._same_in_any_order(gold.items, given.items)
        if len(kinds) == 1:
            return self._same_sequence(gold.items, given.items)
        is_tuple = gold.kind == "matrix" or self._is_tuple(gold.items, given.items)
        are_vectors = is_tuple and kinds < {"()", "[]", "matrix"}
        return are_vectors and self._same_sequence(_entries(gold), _entries(given))

    def _same_quantity(self, gold: Value, given: Value) -> bool:
        first, second = (x if isinstance(x, Quantity) else Quantity(x, Unit()) for x in (gold, given))
        for degrees, other in ((first, second), (second, first)):
            angles = _tree(degrees.value), _tree(other.value)
            is_pair = degrees.unit == Unit(frozenset({"degree"})) and other.unit.measures <= {"rad"}
            if is_pair and angles[0] is not None and angles[1] is not None and PI in parts(angles[1]):
                is_allowed = questions.may_ask_for_any_angle(self._question)
                return is_allowed and self._algebra.equal(radians(angles[0]), angles[1])
        if first.unit.conflicts_with(second.unit) or not self._fits_the_question(first, second.unit):
            return False
        if isinstance(first.value, Clock) and isinstance(second.value, Clock):
            return bool(_times(first.value, first.unit) & _times(second.value, second.unit))
        if _names_its_unit(first, second):
            return True
        if first.unit.scale == second.unit.scale:
            return self._same(first.value, second.value)
        if self._same(_scaled(first), _scaled(second)):
            return True
        return self._scale_is_implied(first, second) and self._same(first.value, second.value)

    def _fits_the_question(self, gold: Quantity, unit: Unit) -> bool:
        """Whether an answer may add this unit. In a vote there is no question to go by."""
        if "percent" in (unit.scale_word, gold.unit.scale_word) and unit.scale_word != gold.unit.scale_word:
            if gold.unit.scale_word == "percent" or gold.unit.measures:
                return not (unit.measures or gold.unit.measures)
            if not self._question or questions.may_ask_for_a_percentage(self._question):
                return True
            # 30% is still a way to write the share 0.3.
            is_share = not isinstance(gold.value, Number) or 0 <= abs(gold.value.value) <= 1
            return is_share and not questions.asked_measures(self._question)
        is_the_golds_own = gold.unit.measures or gold.unit.nouns & unit.nouns
        return bool(is_the_golds_own) or not questions.contradicts(unit.measures, unit.nouns, self._question)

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
        return not self._question or questions.may_ask_for_a_percentage(self._question)

    def _same_statement(self, gold: Value, given: Value) -> bool:
        first, second = self._named(gold, is_gold=True), self._named(given, is_gold=False)
        if isinstance(given, Relation) and not self._chain_holds(given):
            return False
        if first and second and (first[0] == second[0] or not (first[0] and second[0])):
            return self._same(first[1], second[1])
        if not isinstance(given, Relation):
            return False
        if isinstance(gold, Relation):
            return self._same_relation(gold, given)
        # x(x+1) = x^2+x gives one answer twice.
        return set(given.signs) == {"="} and all(self._same(gold, side) for side in given.sides)

    def _named(self, value: Value, is_gold: bool) -> tuple[str, Value] | None:
        """The name that a statement gives a value, and that value. A bare value has the name ""."""
        if not isinstance(value, Relation):
            return "", value
        if found := values.as_range(value):
            return found
        name, last = value.written[0], value.sides[-1]
        if not set(value.signs) <= {"=", "\\in"} or re.match("not|wrong|maybe", name):
            return None
        if _is_constant(value.sides[0]):
            return ("", last) if _is_constant(last) else None
        if isinstance(last, Formula) and name in variables(last):
            return None
        # "Find $2a+b$" makes 2a+b a name. Unasked, a gold of the form x+y = 1 is an equation.
        asked = [values.as_text(readable(formula) or "") for formula in self._question.split("$")[1::2]]
        is_name = _NAME.fullmatch(name) or name in asked or not (is_gold or re.search(r"\d", name))
        return (name, last) if is_name or (len(value.sides) > 2 and _is_constant(value.sides[-2])) else None

    def _chain_holds(self, chain: Relation) -> bool:
        """In `x = 2 + 3 = 5` the numbers must agree, or `3 = 5` would offer two answers."""
        *sides, last = chain.sides
        if set(chain.signs) != {"="} or not _is_constant(last):
            return True
        return all(self._same(last, side) for side in sides if _is_constant(side))

    def _same_relation(self, gold: Relation, given: Relation) -> bool:
        mirrored = tuple(_MIRRORED.get(sign, sign) for sign in reversed(given.signs))
        for signs, sides in ((given.signs, given.sides), (mirrored, given.sides[::-1])):
            trees = [tree for side in (*gold.sides, *sides) if (tree := _tree(side)) is not None]
            has_two_formulas = len(trees) == 2 * len(sides) == 4 and signs != ("\\in",)
            if signs == gold.signs and self._same_in_order(gold.sides, sides):
                return True
            if signs == gold.signs and has_two_formulas:
                return self._algebra.is_multiple(minus(*trees[:2]), minus(*trees[2:]), signs[0] in _MIRRORED)
        return False


def _entries(group: Group) -> Sequence[Value]:
    """Those of a tuple, or of a matrix of one row or one column."""
    rows = [row.items for row in group.items if group.kind == "matrix" and isinstance(row, Group)]
    is_vector = rows and (len(rows) == 1 or len(rows[0]) == 1)
    return [entry for row in rows for entry in row] if is_vector else group.items


def _names(listed: Sequence[Value]) -> list[str]:
    """The names in a list such as `x = 1, y = 2`, if each value has its own."""
    names = [x.written[0] for x in listed if isinstance(x, Relation) and set(x.signs) == {"="}]
    return names if len(set(names)) == len(listed) > 1 and not re.search("[-+]", "".join(names)) else []


def _is_constant(value: Value) -> bool:
    if isinstance(value, Quantity):
        return _is_constant(value.value)
    if isinstance(value, Formula):
        return not variables(value) and not any(name[0].isalpha() for name in formulas.functions(value))
    return isinstance(value, Number | Numeral | Clock)


def _tree(value: Value) -> Tree | None:
    if isinstance(value, Number | Text):
        return value.value if isinstance(value, Number) else value.product
    return value if isinstance(value, Formula) else None


def _scaled(quantity: Quantity) -> Value:
    value, scale = quantity.value, quantity.unit.scale
    if isinstance(value, Number):
        return value.times(scale)
    return Formula("*", (value, scale)) if isinstance(value, Formula) else Group(f"times {scale}", (value,))


def _names_its_unit(marked: Quantity, other: Quantity) -> bool:
    """If the gold is 5\\text{ m}, the m of the answer 5m is that unit."""
    if not isinstance(marked.value, Number) or len(marked.unit.measures) != 1 or marked.unit.scale_word:
        return False
    return other.value == formulas.combine("*", marked.value.value, *map(Formula, *marked.unit.measures))


def _times(clock: Clock, unit: Unit) -> set[tuple[int, ...]]:
    """4:30 p.m. is 4:30 and 16:30."""
    hour, *rest = clock.fields
    halves = [12 * (half == "pm") for half in unit.measures & {"am", "pm"} if hour <= 12]
    return {clock.fields, *((hour % 12 + half, *rest) for half in halves)}
