"""Renders a whole conversation so that its messages cannot add control tokens to the template's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollgym.core.records import Markup, spans_of
from rollgym.core.task import Message, valid_text
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.formats.joints import Spans
from rollgym.formats.template import ChatTemplate

# A noncharacter, which Unicode keeps for a program's own use.
_MARK = "\ufdd2"
_PLACEHOLDER = re.compile(f"{_MARK}([0-9]+){_MARK}")


def render_quoted(template: ChatTemplate, messages: Sequence[Message]) -> Spans:
    """The (text, trusted) spans of the prompt. The first and the last are trusted.

    The template sees a numbered placeholder for each control token, so it may drop or move any of them.
    """
    quoted: list[str] = []

    def quote_text(text: str, allowed: tuple[str, ...]) -> str:
        text = valid_text(text).replace(_MARK, "\ufffd")
        pieces, at = [], 0
        for start, end, _ in template.tokenizer.find_controls(text):
            if text[start:end].strip() not in allowed:
                pieces += [text[at:start], f"{_MARK}{len(quoted)}{_MARK}"]
                quoted.append(text[start:end])
                at = end
        return "".join([*pieces, text[at:]])

    def quote(value: Any, allowed: tuple[str, ...] = ()) -> Any:
        if isinstance(value, str):
            spans = spans_of(value)
            return "".join(s.text if isinstance(s, Markup) else quote_text(s, allowed) for s in spans)
        if isinstance(value, Mapping):
            return {quote(key): quote(item) for key, item in value.items()}
        return list(map(quote, value)) if isinstance(value, list | tuple) else value

    # The assistant's own thoughts are the template's to keep or to drop.
    safe = [
        Message(m.role, quote(m.content, (OPEN, CLOSE) if m.role == "assistant" else ()), quote(m.extra))
        for m in messages
    ]
    parts = _PLACEHOLDER.split(template.render(safe))
    return [(quoted[int(part)], False) if n % 2 else (part, True) for n, part in enumerate(parts)]
