"""Keeps text that goes through a chat template from becoming control tokens.

A message that says `<|im_end|>` reaches the template with a code word for its `<`. In the render, that word
becomes the untrusted span `<` again, so the tokenizer sees the marker in two pieces, and as plain text.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from rollgym.core.records import Markup, spans_of
from rollgym.core.task import Message
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.formats.deltas import Spans
from rollgym.formats.template import ChatTemplate

T = TypeVar("T")
_THOUGHT_TAG = re.compile(f"({OPEN}|{CLOSE})")


class Escaper:
    """Before the render, `escape` swaps each character that could begin a control token for a code word.

    After it, `unescape` puts those back as untrusted spans. A code word is only letters and digits, so it
    comes through whatever a template does to a tool's schema or a call's arguments.
    """

    def __init__(self, controls: Iterable[str]) -> None:
        seconds = defaultdict(set)
        for control in controls:
            seconds[control[0]].add(re.escape(control[1:2]))
        # At a text's end, the template or the next text could supply the rest.
        starts = [rf"{re.escape(first)}(?={'|'.join(rest)}|\Z)" for first, rest in seconds.items()]
        self._start = re.compile("|".join(starts) or "(?!)")
        self._code = f"zq{secrets.token_hex(8)}"
        self._coded = re.compile(f"{self._code}([0-9a-f]{{6}})", re.IGNORECASE)

    def escape(self, value: T) -> T:
        """Text, or JSON data with all its keys and strings."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self._start.sub(lambda found: f"{self._code}{ord(found[0]):06x}", value)
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            escaped = list(map(self.escape, value))
        return cast(T, escaped)

    def unescape(self, rendered: str) -> Spans:
        pieces = self._coded.split(rendered)
        return [(chr(int(piece, 16)), False) if n % 2 else (piece, True) for n, piece in enumerate(pieces)]


def render_escaped(template: ChatTemplate, messages: Sequence[Message]) -> Spans:
    """The (text, trusted) spans of the prompt. The first and the last are trusted."""
    escaper = Escaper(template.tokenizer.control_texts)

    def quote(span: str | Markup, role: str) -> str:
        if isinstance(span, Markup):
            return span.text
        # The assistant's own thoughts are the template's to keep or to drop.
        pieces = _THOUGHT_TAG.split(span) if role == "assistant" else [span]
        return "".join(piece if n % 2 else escaper.escape(piece) for n, piece in enumerate(pieces))

    quoted = [
        Message(m.role, "".join(quote(span, m.role) for span in spans_of(m.content)), escaper.escape(m.extra))
        for m in messages
    ]
    return escaper.unescape(template.render(quoted))
