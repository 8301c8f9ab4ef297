"""Finds and writes Markdown's fenced code blocks, in time linear in the text's length."""

import re
from typing import NamedTuple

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
