"""Chooses the column that holds a row's answer, and refuses a row whose columns disagree about it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

from rollgym.data.columns import scope
from rollgym.data.columns.cells import golds_in, holds_nothing, is_number, plain, to_name
from rollgym.data.columns.choices import golds_of
from rollgym.data.columns.names import (
    ANSWER,
    GOLD,
    INDEX_FROM,
    OPTIONS,
    USUAL_ANSWER,
    find,
    find_each,
    has_column,
    plain_name,
)
from rollgym.data.columns.options import Options
from rollgym.errors import InputError

#: These are there to be graded against, so they outrank any other column.
_CERTAIN = (*INDEX_FROM, "reward_model")
#: These often hold something else, such as a topic or a level.
_VAGUE = ("target", "label")
_LEVEL = re.compile(r"(very[ _])?(easy|medium|hard|difficult)|level[ _]?\d+|train|test|valid(ation)?", re.I)
_WORDS = re.compile(r"[^\W\d]{3,}([ &/,-]+[^\W\d]+)*")
_BOX = re.compile(r"\\boxed\s*\{")
_DRESS = re.compile(r"\$|\\(?:left|right|text|mathrm|[,;! ()\[\]])|(?<=\\)[dt](?=frac)|[{}]")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NUMBER = re.compile(r"[-+]?\d{1,40}(?:/\d{1,40}|\.\d{0,40})?(?:e[-+]?\d{1,2})?")
_LETTERS = frozenset("abcde")
#: An answer of so few words may be another with its unit or its name, as "x = 9 cm" is.
_FEW_WORDS = 5


def answer_column(row: Mapping[str, Any]) -> str | None:
    """The key of the column that holds the answer."""
    keys = list(_candidates(row).values())
    while len(keys) > 1 and plain_name(keys[0]) in _VAGUE and _yields(row, keys[0], keys[1]):
        del keys[0]
    return keys[0] if keys else None


def _candidates(row: Mapping[str, Any]) -> dict[str, str]:
    """A column that is left alone counts only if stored runs took the answer from it."""
    columns, left_alone = find_each(row, ANSWER), scope.current().left_alone
    if len(columns) == 1 and left_alone.isdisjoint(columns):
        return columns  # the usual case, made quick
    first = next(iter(columns), None)
    kept = first if first in (*USUAL_ANSWER, "final_answer") else None
    return {
        name: key
        for name, key in columns.items()
        if name == kept or (name not in left_alone and (name == first or _texts(row[key])))
    }


def _yields(row: Mapping[str, Any], vague: str, other: str) -> bool:
    """Whether a column such as `label` holds something else than the answer, which the other one has."""
    if plain_name(other) == "label" or _agree(row[vague], row[other]):
        return False
    # Beside a `label`, only `final_answer` may be what a model said and not the gold.
    is_surely_gold = plain_name(vague) == "label" and plain_name(other) != "final_answer"
    return is_surely_gold or _is_tag(row[vague], row[other])


def is_tag_beside_solution(row: Mapping[str, Any], key: str) -> bool:
    """Whether a column such as `label` is no answer, since the row's worked solution boxes another."""
    solution = find(row, ("solution",))
    if plain_name(key) not in _VAGUE or solution is None or not _BOX.search(str(row[solution])):
        return False
    return not _agree(row[key], row[solution]) and _is_tag(row[key], row[solution])


def refuse_rivals(row: Mapping[str, Any], options: Options | None) -> None:
    """Refuse a row with two answer columns that disagree, unless one certainly outranks the other."""
    if options is None:
        key = answer_column(row)
        rivals = [other for other in _candidates(row).values() if other != key]
        differing = [other for other in rivals if key and not _agree(row[key], row[other])]
    else:
        key, differing = _naming_other_options(row, options)
    if key is None or plain_name(key) in _CERTAIN:
        return
    if options is None and (solution := _solution_against_flag(row, key)):
        differing.append(solution)
    for other in differing:
        name = plain_name(other)
        if name != "label" and not (name == "target" and _is_tag(row[other], row[key])):
            raise InputError(
                f"the columns {key!r} ({row[key]!r:.60}) and {other!r} ({row[other]!r:.60}) give different "
                f"answers. Remove one, or name the right one, as with --column answer={other}"
            )


def _solution_against_flag(row: Mapping[str, Any], key: str) -> str | None:
    """A `label` of 0 or 1 may say whether the row's solution is right, if that boxes another number."""
    solution = find(row, ("solution",))
    if plain_name(key) != "label" or to_name(row[key]) not in ("0", "1") or solution is None:
        return None
    is_other_number = _NUMBER.fullmatch(_gist(str(row[solution]))) and not _agree(row[key], row[solution])
    return solution if is_other_number else None


def _naming_other_options(row: Mapping[str, Any], options: Options) -> tuple[str | None, list[str]]:
    golds = golds_of(row, options)
    if len(golds) < 2:
        return None, []
    gold, *others = golds
    named = options.named_at_all_by(gold)
    # `correct` may only say whether some model was right.
    ignored = scope.current().left_alone | {"correct"}
    rivals = (other for other in others if plain_name(other.column) not in ignored)
    return gold.column, [
        other.column
        for other in rivals
        if named and (theirs := options.named_at_all_by(other)) and named.isdisjoint(theirs)
    ]


def _is_tag(value: Any, answer: Any) -> bool:
    """Whether the value sorts the row, as "easy" does, or as "algebra" does beside a number."""
    if isinstance(value, bool) or str(value).lower() in ("true", "false"):
        return True
    text = str(value).strip()
    has_digit = any(re.search(r"\d", _gist(gold)) for gold in _texts(answer))
    return bool(_LEVEL.fullmatch(text) or (has_digit and _WORDS.fullmatch(text)))


def _agree(first: Any, second: Any) -> bool:
    """Whether two cells share an answer. One that holds no text or number, such as tests, gives none."""
    ours, theirs = _texts(first), _texts(second)
    if not (ours and theirs):
        return not (isinstance(first, bool) and theirs)
    pairs = [*((one, other) for one in ours for other in theirs), (", ".join(ours), ", ".join(theirs))]
    return any(one == other or _are_alike(_gist(one), _gist(other)) for one, other in pairs)


def _texts(value: Any) -> list[str]:
    golds = (gold for gold in golds_in(plain(value)) if isinstance(gold, str) or is_number(gold))
    return [to_name(gold) for gold in golds if not holds_nothing(gold)]


def _gist(answer: str) -> str:
    """A worked solution's final answer, without what only dresses it."""
    answer = answer.rpartition("####")[2]
    if boxes := list(_BOX.finditer(answer)):
        answer, depth = answer[boxes[-1].end() :], 1
        for brace in re.finditer("[{}]", answer):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                answer = answer[: brace.start()]
                break
    return _DRESS.sub("", _FRACTION.sub(r"\1/\2", answer)).strip().rstrip(".").casefold()


def _are_alike(one: str, other: str) -> bool:
    if not set(_readings(one)).isdisjoint(_readings(other)):
        return True
    if (one in _LETTERS) != (other in _LETTERS):
        return True  # an option's letter, and perhaps its text
    fewer, more = sorted((re.split(r",?\s+|\s*=\s*", text) for text in (one, other)), key=len)
    rest = [word for word in more if word not in fewer]
    is_within = set(fewer) <= set(more) and len(more) <= _FEW_WORDS
    return is_within and bool(rest) and not any(re.search(r"\d|^not?$", word) for word in rest)


def _readings(text: str) -> Iterator[str | Fraction]:
    """A comma may be a number's point or mark its thousands."""
    text = "".join(text.split())
    yield text
    for number in (text.replace(",", "."), re.sub(r",(?=\d{3})", "", text)):
        if _NUMBER.fullmatch(number):
            with suppress(ZeroDivisionError):
                yield Fraction(number)


def has_answer(row: Mapping[str, Any]) -> bool:
    # Beside a blank `answer`, a column such as `correct` is a gold only if there are options.
    names = ANSWER if has_column(row, ANSWER) and not find(row, OPTIONS) else GOLD
    return any(golds_in(row[key]) for key in find_each(row, names).values())


def outranked_by(columns: Mapping[str, str]) -> frozenset[str]:
    """The names that cannot compete for the answer, once the user has said which column holds it."""
    chosen = {plain_name(ours) for ours in columns}
    return frozenset() if chosen.isdisjoint(GOLD) else frozenset(GOLD) - chosen
