"""Checks the shape of the turns, for the metric `format_valid` and the shaped reward."""

import re
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from rollgym.core.records import Action, with_think_tags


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
