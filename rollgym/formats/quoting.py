"""Renders a whole conversation so that its messages cannot add control tokens to the template's own."""

import re
from collections.abc import Sequence

from rollgym.core.records import Markup, spans_of
from rollgym.core.task import Message
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.formats.joints import Spans
from rollgym.formats.shield import Shield
from rollgym.formats.template import ChatTemplate

_THOUGHT_TAG = re.compile(f"({OPEN}|{CLOSE})")


def render_quoted(template: ChatTemplate, messages: Sequence[Message]) -> Spans:
    """The (text, trusted) spans of the prompt. The first and the last are trusted."""
    shield = Shield(template.tokenizer.control_texts)

    def quote(span: str | Markup, role: str) -> str:
        if isinstance(span, Markup):
            return span.text
        # The assistant's own thoughts are the template's to keep or to drop.
        pieces = _THOUGHT_TAG.split(span) if role == "assistant" else [span]
        return "".join(piece if n % 2 else shield.hide(piece) for n, piece in enumerate(pieces))

    quoted = [
        Message(m.role, "".join(quote(span, m.role) for span in spans_of(m.content)), shield.hide(m.extra))
        for m in messages
    ]
    return shield.reveal(template.render(quoted))
