"""The names that data sets give their columns, and how a row is searched for them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from rollgym.data.columns.cells import is_blank, to_name
from rollgym.errors import InputError

#: What a gold answer's column says that it holds.
Meaning = Literal["label", "index", "text", "any"]

ID = ("id", "task_id", "problem_id", "question_id", "uuid")
SOURCE = ("data_source", "source")
PROMPT = ("prompt", "messages")
QUESTION = ("question", "query", "problem", "question_stem")
#: The one of these that gives the answer is taken out of `extra`.
USUAL_ANSWER = ("reward_model", "golden_answers", "answers", "answer", "ground_truth", "target", "label")
#: These stay in `extra` too, since stored runs know a task by all its parts.
OTHER_ANSWER = (
    *("final_answer", "golden_answer", "gold_answer", "gold_answers", "correct_answer", "correct_answers"),
    *("expected_answer", "reference_answer", "true_answer", "ground_truth_answer", "ground_truths"),
    *("groundtruth", "gt_answer", "gold", "gt"),
)
ANSWER = (*USUAL_ANSWER, *OTHER_ANSWER)
OPTIONS = ("options", "choices")
#: The names by which a user says where an index starts.
INDEX_FROM: dict[str, Literal[0, 1]] = {"index_from_0": 0, "index_from_1": 1}
#: Further names for the gold of a multiple-choice row, and what each holds.
CHOICE_GOLD: dict[str, Meaning] = {
    "index_from_0": "index",
    "index_from_1": "index",
    "answer_index": "index",
    "answer_idx": "label",
    "answerkey": "label",
    "answer_key": "label",
    "answer_letter": "label",
    "correct": "label",
    "correct_answer": "any",
    "answer_text": "text",
}
_FIRST_GOLD = (*INDEX_FROM, *USUAL_ANSWER, "final_answer", *CHOICE_GOLD)
#: Every name for the gold of a multiple-choice row, in order of rank.
GOLD = tuple(dict.fromkeys((*_FIRST_GOLD, *OTHER_ANSWER)))
#: What a question is about. These go before it, and `INPUT` goes after it.
CONTEXT = (
    *("passage", "article", "narrative", "context", "contexts", "story", "paragraph"),
    *("pre_text", "table", "post_text"),
)
INPUT = ("input",)
#: Every column that may join a question in its prompt.
AROUND_QUESTION = ("body", "instruction", *CONTEXT, *INPUT)
#: Names that mark a table's header, of tasks, passages, catalogues or responses.
KNOWN = frozenset(
    {
        *ID,
        *SOURCE,
        *PROMPT,
        *QUESTION,
        *ANSWER,
        *OPTIONS,
        "tests",
        "contents",
        "title",
        "text",
        "response",
        "sid",
        "item_id",
        "user_id",
    }
)
_GROUPS = (ID, SOURCE, PROMPT + QUESTION, USUAL_ANSWER)


def find(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The row's key for the first of `names` that has a value, ignoring case and spacing."""
    for _, spellings in _matching(tuple(row), names):
        if (key := _filled(row, spellings)) is not None:
            return key
    return None


def find_each(row: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    """The row's key for each of `names` that has a value, in their order."""
    found = {}
    for name, spellings in _matching(tuple(row), names):
        if (key := _filled(row, spellings)) is not None:
            found[name] = key
    return found


def has_column(row: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    """Whether it is filled or not."""
    return bool(_matching(tuple(row), names))


def _filled(row: Mapping[str, Any], spellings: list[str]) -> str | None:
    first = None
    for key in spellings:
        if is_blank(row[key]):
            continue
        if first is None:
            first = key
        elif repr(row[key]) != repr(row[first]):
            raise InputError(f"the columns {first!r} and {key!r} differ, and either could be meant")
    return first


@lru_cache(1024)
def _matching(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    """Each of the names that is there, with its keys. Remembered, since a file's rows have the same keys."""
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(plain_name(key), []).append(key)
    return [(name, spellings[name]) for name in names if name in spellings]


def plain_name(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def renamed(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """`columns` gives the user's column for each of our names. One that would outrank it is set aside."""
    keys = {plain_name(key): key for key in row}
    if missing := [theirs for theirs in columns.values() if plain_name(theirs) not in keys]:
        raise InputError(f"no column {missing[0]!r}; the row has {', '.join(list(map(str, row))[:20])}")
    chosen = {plain_name(ours): keys[plain_name(theirs)] for ours, theirs in columns.items()}
    rivals = set(chosen)
    for group in _GROUPS:
        if not chosen.keys().isdisjoint(group):
            rivals.update(group)
    if not chosen.keys().isdisjoint(CHOICE_GOLD):
        rivals.update(_FIRST_GOLD)
    rest = {key: value for key, value in row.items() if key not in chosen.values()}
    aside = {f"other_{key}" if plain_name(key) in rivals else key: value for key, value in rest.items()}
    return aside | {ours: row[key] for ours, key in chosen.items()}


def pick(row: Mapping[str, Any], names: tuple[str, ...], default: Any = None) -> Any:
    key = find(row, names)
    return default if key is None else row[key]


def source_of(row: Mapping[str, Any]) -> str:
    """The source that the row itself names, which may be none."""
    return to_name(pick(row, SOURCE, ""))


def with_source(row: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    """The row, with this source unless it names its own."""
    return row if find(row, SOURCE) else {**row, SOURCE[0]: source}
