"""Streams JSON values: one on each line, the items of an array, or objects spread over lines."""

import json
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, Any

from rollgym.data import bounds
from rollgym.errors import InputError


class RepeatedKey(InputError):
    """A key is given twice. JSON, YAML and Python would all keep its last value in silence."""

    def __init__(self, key: Hashable) -> None:
        super().__init__(f"the key {key!r:.80} appears twice, so one of its values would be lost")
        self.key = key


def check_unique(keys: Iterable[Hashable]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise RepeatedKey(key)
        seen.add(key)


def unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json`'s `object_pairs_hook`."""
    found = dict(pairs)
    if len(found) < len(pairs):
        check_unique(key for key, _ in pairs)
    return found


def load_json(text: str | bytes) -> Any:
    """`json.loads`, which also raises `RepeatedKey`."""
    return json.loads(text, object_pairs_hook=unique_dict)


_CHUNK = 1 << 16
_VISIBLE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder(object_pairs_hook=unique_dict)


class JsonRows:
    """Reads no further than the value that it is asked for. `location` is where that began."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        #: The position in the buffer, and its line in the file.
        self._at = 0
        self._line = 1
        #: Whether the buffer should end with a whole line, as it should for JSON lines.
        self._by_line = False
        self.location = "line 1"

    def __iter__(self) -> Iterator[Any]:
        return self._array_items() if self._peek() == "[" else self._values()

    def _values(self) -> Iterator[Any]:
        while self._peek():
            self.location = f"line {self._line}"
            yield self._value()
            self._by_line = True

    def _array_items(self) -> Iterator[Any]:
        self._at += 1
        number = 0
        while (next_up := self._peek()) != "]":
            number += 1
            self.location = f"item {number}"
            if number > 1:
                if next_up != ",":
                    raise InputError(
                        f"not valid JSON at line {self._line}: expected a comma or the array's end"
                    )
                self._at += 1
                self._peek()
            yield self._value()
        self._at += 1
        if self._peek():
            self.location = f"line {self._line}"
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
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # No token holds a line break, so an error before one is no matter of a short buffer.
                if self._buffer.find("\n", error.pos) < 0 and self._fill():
                    continue
                line = self._line + error.doc.count("\n", max(0, len(error.doc) - self._unread), error.pos)
                where = "" if self.location == f"line {line}" else f" at line {line}"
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
        if more and self._by_line:
            more += self._text.readline(bounds.ROW_CHARACTERS + 1 - self._unread - len(more))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
