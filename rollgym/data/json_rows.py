"""Streams JSON values: one on each line, the items of an array, or objects spread over lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from rollgym.data import bounds
from rollgym.errors import InputError

_CHUNK = 1 << 16
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} appears twice, so one of its values would be lost")
    return found


# A catalogue is one object, whose keys are its rows. Checking every later value too would double the time.
_FIRST, _LATER = json.JSONDecoder(object_pairs_hook=_without_repeats), json.JSONDecoder()


class JsonRows:
    """Reads no further than the value that it is asked for. `place` is where that began."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self._line, self._decoder = 1, _FIRST
        self.place = "line 1"

    def __iter__(self) -> Iterator[Any]:
        if self._peek() != "[":
            while self._peek():
                self.place = f"line {self._line}"
                yield self._value()
            return
        self._at += 1
        number = 0
        while (next_up := self._peek()) != "]":
            number += 1
            self.place = f"item {number}"
            if number > 1 and next_up != ",":
                raise InputError(f"not valid JSON at line {self._line}: expected a comma or the array's end")
            self._at += number > 1
            self._peek()
            yield self._value()
        self._at += 1
        if self._peek():
            self.place = f"line {self._line}"
            raise InputError("more follows the array; a row is an object with named fields")

    def _peek(self) -> str:
        """Moves on to the next visible character. Empty at the end of the file."""
        while (found := _VISIBLE.search(self._buffer, self._at)) is None:
            self._move_to(len(self._buffer))
            if not self._fill():
                return ""
        self._move_to(found.start())
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # No token holds a line break, so an error before one is no matter of a short buffer.
                if self._buffer.find("\n", error.pos) < 0 and self._fill():
                    continue
                line = self._line + error.doc.count("\n", max(0, len(error.doc) - self._unread), error.pos)
                where = "" if self.place == f"line {line}" else f" at line {line}"
                raise InputError(f"not valid JSON{where}: {error.msg}") from None
            except RecursionError:
                raise bounds.too_deep() from None
            except InputError:
                raise
            except ValueError as error:  # a number of thousands of digits
                raise InputError(f"not readable JSON: {error}") from None
        brackets = sum(self._buffer.count(bracket, self._at, end) for bracket in "[{")
        if brackets > bounds.DEPTH and not isinstance(value, str) and bounds.is_too_deep(value):
            raise bounds.too_deep()
        self._decoder = _LATER
        self._move_to(end)
        return value

    @property
    def _unread(self) -> int:
        return len(self._buffer) - self._at

    def _move_to(self, at: int) -> None:
        self._line += self._buffer.count("\n", self._at, at)
        self._at = at

    def _fill(self) -> bool:
        """Each time by more, so that parsing a long value again and again stays linear."""
        if self._unread > bounds.ROW_CHARACTERS:
            raise bounds.too_large()
        wanted = min(max(_CHUNK, 3 * self._unread), bounds.ROW_CHARACTERS + 1 - self._unread)
        more = self._text.read(wanted)
        if more and self._decoder is _LATER and self.place.startswith("line"):
            more += self._text.readline(bounds.ROW_CHARACTERS + 1 - self._unread - len(more))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
