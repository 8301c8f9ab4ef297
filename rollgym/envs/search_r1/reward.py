"""The parts of the reward beside its matching: SQuAD's comparison, and the shape of the turns."""

import re
import string
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from rollgym.core.records import Action, with_think_tags
from rollgym.core.task import Task
from rollgym.envs.probes import question

_PUNCTUATION = string.punctuation.encode()
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def bare_question(task: Task) -> str:
    """The question, without the instructions that Search-R1's own prompt has in front of it."""
    return question(task).rpartition("Question:")[2]


def _bare(text: str) -> str:
    # Deleting from bytes is many times faster than str.translate, and this runs on every passage.
    return text.lower().encode(errors="replace").translate(None, _PUNCTUATION).decode()


def words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation and articles."""
    return _ARTICLES.sub(" ", _bare(text)).split()


def _pair(answer: str, gold: str) -> tuple[list[str], list[str]]:
    # A gold answer such as "A+" or "The The" normalises to nothing, which any junk would equal.
    gold_words = words(gold)
    return (words(answer), gold_words) if gold_words else (answer.lower().split(), gold.lower().split())


def exact_match(answer: str, gold: str) -> bool:
    ours, theirs = _pair(answer, gold)
    return ours == theirs


def f1(answer: str, gold: str) -> float:
    ours, theirs = _pair(answer, gold)
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))


def mentions(passage: str, golds: Sequence[str]) -> bool:
    """Whether a gold answer stands in the passage as whole words."""
    bare = _bare(passage)
    for gold in map(words, golds):
        if (
            gold
            and all(word in bare for word in gold)
            and f" {' '.join(gold)} " in f" {' '.join(words(bare))} "
        ):
            return True
    return False


def format_valid(
    actions: Sequence[Action], tools: Collection[str] = ("search",), result: str = "information"
) -> bool:
    """Each turn is a thought and then a call, the last a thought and then an answer, and nothing else."""
    if not actions:
        return False
    names = "|".join(map(re.escape, ("think", result, "answer", *tools)))
    tags = re.compile(f"(</?(?:{names})>)")
    calling = (_is_native_call(action) or _thought_then(action, tags) in tools for action in actions[:-1])
    return all(calling) and _thought_then(actions[-1], tags) == "answer"


def without_quoted_answers(action: Action) -> Action:
    """The action without the answer tags that a reasoning model's thought quotes."""
    if action.markers is None or not action.markers.own:
        return action
    reply = action.markers.after_thoughts(action.text, action.thinking)
    thought = action.text.removesuffix(reply)
    return replace(action, text=re.sub("</?answer>", "", thought) + reply)


def _with_opening(action: Action) -> str:
    text = with_think_tags(action)
    return f"<think>{text}" if action.thinking else text


def _thought_then(action: Action, tags: re.Pattern[str]) -> str | None:
    """The name of the tag that follows the thought, if the turn holds nothing else."""
    match tags.split(_with_opening(action)):
        case [before, "<think>", _, "</think>", between, opening, body, closing, ""]:
            name = opening[1:-1]
            if closing == f"</{name}>" and body.strip() and not (before + between).strip():
                return name
    return None


def _is_native_call(action: Action) -> bool:
    thought_first = _with_opening(action).lstrip().startswith("<think>")
    return thought_first and bool(action.calls) and all(call.error is None for call in action.calls)
