"""Tells an answer from a copy of the formula that the question asks to transform.

"Simplify √242" has the gold 11√2, and √242 is equal to it. There the answer's form counts too.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

from rollgym.envs.math.choices import read_choice
from rollgym.envs.math.formulas import Formula, Tree, functions, operands_of, parse, parts, variables
from rollgym.envs.math.numbers import Number
from rollgym.envs.math.values import Group, Quantity, Relation, Value, read

_DELIMITER = re.compile(r"(?<!\\)(?:\$\$?|\\[][()])|\\(?:begin|end)\{(?:align|eq[a-z]+|gather|multline)\*?\}")
_WORD = re.compile(
    r"((?<!\S)(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)\s|(?:log|ln|sqrt|pi)\s)"
    r"(?:[a-zA-Z']{2,}+|a(?= [a-z]{3}))[.,:]?(?!\S)(?! [-+*/^=] )|[?\n]|[.,:;](?!\S))"
)
# These read a question's outline, in which each formula is its number in angle brackets.
_TRANSFORM = (
    r"\b(?:simplify|factor(?:i[sz]\w+)?|expand|rationali[sz]e|reduce|convert|rewrite|divide|multiply|add"
    r"|subtract|combine|distribute|decompose|solve|solution|(?:product|quotient|square|sum|difference)(?=:))\b"
)
_ASKS = re.compile(
    rf"{_TRANSFORM}(?! your| the (?:answer|result))(?:[a-z ,:.]|(?<=for | in )<\d+>(?= ?:)){{1,60}}<(\d+)>"
    r"|\b(?:compute|calculat\w+|evaluate|approximate|find|determine|what is|write|express)"
    r"(?:(?: the| exact| value| result| of| following| expression| number| fraction|:)*"
    r"|(?<!find) [a-z ]+:) <(\d+)>"
    rf"|<(\d+)>(?: =| equals <|[a-z ,.]{{0,30}}(?:{_TRANSFORM}(?: it| this)? ?[.?]|simplif\w+ to))"
)
_ASKS_FOR_A_FORM = re.compile(
    r"\b(?:as|to|into) an? (?:\w+ )?(?:decimal|fraction|percent|mixed number|product|power)"
    r"|\b(?:scientific|standard|decimal) (?:notation|form)|\b[Ff]actor(?:i[sz]| \W{0,2}\d)"
)
# For a verb, a count that is higher in an answer that has not done all that it says.
_LEFT_UNDONE: dict[str, Callable[[Tree], int]] = {
    "expand": lambda tree: sum(_head(x) == "+" for x in parts(tree) if variables(x)),
    "factor": lambda tree: -sum(1 + (_head(x) == "^") for x in operands_of("*", tree) if variables(x)),
    "rationali": lambda tree: sum(len(_divisors(below)) for below in _divisors(tree)),
}


def is_copy(gold: str, answer: str, question: str, is_right: Callable[[str], bool | None]) -> bool:
    """Whether an answer of the gold's value leaves the work undone. `is_right` compares with the gold."""
    for original in to_transform(question):
        # In √242 = 11√2, one side that is no copy is enough.
        sides = answer.split("=") if "=" in answer and "=" not in original else []
        sides = list(filter(is_right, sides)) or [answer]
        if all(_restates(side, original, gold, question) for side in sides) and is_right(original):
            return True
    return False


@lru_cache(256)
def to_transform(question: str) -> tuple[str, ...]:
    """The formulas that the question asks to have simplified, worked out, solved or the like."""
    formulas: list[str] = []
    outline = ""
    for position, piece in enumerate(_DELIMITER.split(question.replace(" degrees", "°"))):
        for place, run in enumerate([piece] if position % 2 else _WORD.split(piece)):
            if run.strip() and not place % 2:
                formulas.append(re.sub(r"&|\\\\", " ", run).strip().rstrip(" .,;:?=_"))
                run = f"<{len(formulas) - 1}>" + " =" * run.rstrip(" ?_").endswith("=")
            outline += f" {run.strip().lower()}".rstrip()
    asked = [formulas[int("".join(numbers))] for numbers in _ASKS.findall(outline)[:8]]
    # "Let g(t) = t(t+5). Expand g(t)", and "Factor y = t^2+5t".
    equations = [text.partition("=") for text in formulas]
    asked += [right for left, sign, right in equations if {left.strip(), left + sign + right} & {*asked}]
    # A plain number is its own answer, unless another form is asked for.
    asks_for_a_form = _ASKS_FOR_A_FORM.search(question)
    return tuple(text for text in asked if text and (asks_for_a_form or not _is_plain(text)))


def _restates(answer: str, original: str, gold: str, question: str) -> bool:
    choice = read_choice(answer, {})
    form, asked, right = (_form(read(text)) for text in (choice.text if choice else answer, original, gold))
    if form is None or asked is None or right is None or {form, asked} & {right, *operands_of("=", right)}:
        return False
    head = "+" if _head(asked) == "+" else "*"
    holds_it = any(Counter(operands_of(head, asked)) <= Counter(operands_of(head, x)) for x in parts(form))
    rearranges_it = _leaves(form) == _leaves(asked) and _leaves(form).total() > _leaves(right).total()
    # cos 15° is no more worked out as sin 75°, but tan x may well be simpler than sin x / cos x.
    left, to_remove = (functions(tree) - functions(right) - {"="} for tree in (form, asked))
    keeps_functions = bool(to_remove and (left >= to_remove or (left and not variables(asked))))
    measures = [count for verb, count in _LEFT_UNDONE.items() if verb in question.lower()]
    is_unfinished = any(count(form) > count(right) for count in measures)
    is_as_long = _is_plain(gold) and not _is_plain(answer) and _leaves(form).total() >= _leaves(asked).total()
    return holds_it or rearranges_it or keeps_functions or is_unfinished or is_as_long


def _form(value: Value) -> Tree | None:
    """The formula that a value is written as, whatever its unit."""
    match value:
        case Number():
            return parse(value.text)
        case Quantity(inner) | Group(_, (inner,)):
            return _form(inner)
        case Relation(sides):
            return Formula("=", tuple(sorted(filter(None, map(_form, sides)), key=repr)))
    return value if isinstance(value, Formula) else None


def _is_plain(text: str) -> bool:
    """Whether it is a number with nothing left to work out, as there is in 6/8 and 12/1."""
    if not isinstance(number := read(text), Number):
        return False
    fraction = re.fullmatch(r"-?(?:\\frac\{)?-?\d+(?:\}\{| ?/ ?)(-?\d+)\}?", number.text)
    return not fraction or int(fraction[1]) == number.value.denominator > 1


def _leaves(tree: Tree) -> Counter[Tree]:
    return Counter(part for part in parts(tree) if part not in (1, -1) and not getattr(part, "arguments", ()))


def _head(tree: Tree) -> str:
    return tree.head if isinstance(tree, Formula) else ""


def _divisors(tree: Tree) -> list[Tree]:
    """A root has one too, in its exponent."""
    powers = (part.arguments for part in parts(tree) if isinstance(part, Formula) and part.head == "^")
    return [base for base, exponent in powers if exponent == -1]
