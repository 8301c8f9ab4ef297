"""Keeps text that goes through a chat template from becoming control tokens."""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from rollgym.formats.joints import Spans

T = TypeVar("T")


class Shield:
    """Before the render, `hide` swaps each character that could begin a control token for a code word.

    After it, `reveal` puts those back as untrusted spans. A code word is only letters and digits, so it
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

    def hide(self, value: T) -> T:
        """Text, or JSON data with all its keys and strings."""
        hidden: Any = value
        if isinstance(value, str):
            hidden = self._start.sub(lambda found: f"{self._code}{ord(found[0]):06x}", value)
        elif isinstance(value, dict):
            hidden = {self.hide(key): self.hide(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            hidden = list(map(self.hide, value))
        return cast(T, hidden)

    def reveal(self, rendered: str) -> Spans:
        pieces = self._coded.split(rendered)
        return [(chr(int(piece, 16)), False) if n % 2 else (piece, True) for n, piece in enumerate(pieces)]
