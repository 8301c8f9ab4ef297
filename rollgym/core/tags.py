"""Finds tags in text, in time linear in its length."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rollgym.core.thoughts import ANSWER_END, THINK_TAGS


def stop_end(text: str, stops: Iterable[str], quoted_answers: int = 0) -> int | None:
    """Where the first stop tag to be completed ends. The first `quoted_answers` answer tags are no stops."""
    if quoted_answers:
        text = text.replace(ANSWER_END, "\0" * len(ANSWER_END), quoted_answers)
    return min((at + len(stop) for stop in stops if (at := text.find(stop)) >= 0), default=None)


def closing_body(text: str, name: str) -> str | None:
    """The stripped body of the `<name>…</name>` pair that ends the text."""
    before = text.removesuffix(f"</{name}>")
    _, opened, body = before.rpartition(f"<{name}>")
    return body.strip() if opened and len(before) < len(text) else None


def opens_thought(context: str) -> bool:
    """Whether what follows this text starts inside a thought."""
    return THINK_TAGS.opens(context)


def drop_blocks(text: str, name: str) -> str:
    """Remove each `<name>` block that follows a closing tag, as a tool's result does in a logged response.

    A block may quote its own tags, so it runs to the last `</name>` before the next such block.
    """
    # The token that completes a tag may bring a little punctuation with it.
    starts = list(re.finditer(rf"(</(?!{name}>)[\w.-]+>)\W{{0,12}}<{name}>", text))
    pieces, at = [], 0
    for start, following in zip_longest(starts, starts[1:]):
        if at >= 0:
            pieces.append(text[at : start.end(1)])
        end = text.rfind(f"</{name}>", start.end(), following.start() if following else None)
        at = end + len(f"</{name}>") if end >= 0 else -1
    return "".join(pieces) + (text[at:] if at >= 0 else "")


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items are the same."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
