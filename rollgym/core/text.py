"""Finds tags, fenced code and shared starts in text, in time linear in its length."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rollgym.core.thoughts import ANSWER_END

_LANGUAGE = re.compile(r"[A-Za-z][\w+#-]*")


class _Fence(NamedTuple):
    """A line's last run of three or more backticks, and the text on either side."""

    before: str
    length: int
    after: str

    @property
    def alone(self) -> bool:
        return not self.before.strip()

    @property
    def indent(self) -> str:
        return self.before if self.alone else ""

    @property
    def opens(self) -> bool:
        ends_the_line = not self.after or bool(_LANGUAGE.fullmatch(self.after.lstrip()))
        return self.alone or (ends_the_line and "```" not in self.before)


class Block(NamedTuple):
    """A closed block: its language in lower case or "", its body, and the numbers of the body's lines."""

    language: str
    body: str
    lines: range


def blocks(text: str) -> list[Block]:
    """Each block that was closed. A body keeps its indentation."""
    lines = text.replace("\r\n", "\n").split("\n")
    opener: _Fence | None = None
    start = 0
    # By the line that each block starts at: its two fences, and the line of the second.
    found: dict[int, tuple[_Fence, _Fence, int]] = {}
    for number, line in enumerate(lines):
        if (fence := _fence_in(line)) is None:
            continue
        if opener is None:
            if fence.opens:
                opener, start = fence, number + 1
        elif fence.length >= opener.length:
            outer = fence.alone and len(fence.before) < len(opener.indent) + 4
            if outer and _LANGUAGE.fullmatch(fence.after):
                opener, start = fence, number + 1  # the earlier block was abandoned
            elif outer or not fence.after:
                # A fence in a docstring or after code ends the block only if nothing better does.
                found[start] = opener, fence, number
                opener = None if outer else opener
    return [_block(lines, start, *ending) for start, ending in found.items()]


def last_block(text: str) -> str | None:
    """The body of the last block that was closed."""
    found = blocks(text)
    return found[-1].body if found else None


def fenced(code: str) -> str:
    """A Python block whose fence is longer than any in the code."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"


def _fence_in(line: str) -> _Fence | None:
    head, ticks, after = line.rpartition("```")
    before = head.rstrip("`")
    return _Fence(before, len(head) - len(before) + 3, after.rstrip()) if ticks else None


def _block(lines: list[str], start: int, opener: _Fence, closer: _Fence, end: int) -> Block:
    body = lines[start:end] if closer.alone else [*lines[start:end], closer.before]
    if all(line.startswith(opener.indent) for line in body if line.strip()):
        body = [line.removeprefix(opener.indent) for line in body]
    language = _LANGUAGE.match(opener.after.lstrip())
    text = "".join(f"{line}\n" for line in body)
    return Block(language[0].lower() if language else "", text, range(start, start + len(body)))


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


def note_for_media(kind: str) -> str:
    """What the model reads in place of an image or the like in a tool's result."""
    return f"[{kind} left out: it is not text]"
