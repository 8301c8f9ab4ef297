"""How semantic IDs are spelled, and finding them in text."""

import re
from functools import cache
from string import ascii_lowercase
from typing import NamedTuple

#: A code for each level, as written. `<a_01>` is not `<a_1>`: it is no token, and names no item.
Sid = tuple[str, ...]

_FIRST = re.compile(r"<(s_|item_)?a_\d+>")


class Delimiters(NamedTuple):
    """The tokens that stand before and after a SID."""

    begin: str
    end: str

    def around(self, sid: str) -> str:
        return f"{self.begin}{sid}{self.end}"


NO_DELIMITERS = Delimiters("", "")
#: OpenOneRec's code has the first pair, and its paper the second.
SID_DELIMITERS = Delimiters("<|sid_begin|>", "<|sid_end|>")
ITEM_DELIMITERS = Delimiters("<|item_begin|>", "<|item_end|>")


def delimiters_in(text: str) -> Delimiters | None:
    return next((pair for pair in (SID_DELIMITERS, ITEM_DELIMITERS) if pair.begin in text), None)


class SidFormat(NamedTuple):
    #: "s_" for `<s_a_1>`, "item_" for `<item_a_1>`, "" for `<a_1>`.
    stem: str
    levels: int

    def token(self, level: int, code: int | str) -> str:
        return f"<{self.stem}{ascii_lowercase[level]}_{code}>"

    def tokens(self, sid: Sid) -> list[str]:
        return [self.token(level, code) for level, code in enumerate(sid)]

    def write(self, sid: Sid) -> str:
        return "".join(self.tokens(sid))

    def find(self, text: str) -> list[Sid]:
        return [match.groups() for match in self.pattern.finditer(text)]

    def is_outrun_in(self, text: str) -> bool:
        """Whether the text has a token for a level beyond the last."""
        beyond = ascii_lowercase[self.levels : self.levels + 1]
        return bool(beyond and re.search(rf"<{self.stem}{beyond}_\d+>", text))

    @property
    def delimiters(self) -> Delimiters:
        """The pair that usually goes with this spelling."""
        return ITEM_DELIMITERS if self.stem == "item_" else SID_DELIMITERS

    @property
    def pattern(self) -> re.Pattern[str]:
        return _pattern(self)

    def __str__(self) -> str:
        return self.write(("N",) * self.levels)


ONEREC, ONEREC_CODES = SidFormat("s_", 3), 8192


def sid_format_of(text: str) -> SidFormat | None:
    """That of the first SID in the text."""
    if (first := _FIRST.search(text)) is None:
        return None
    found = SidFormat(first[1] or "", 1)
    while found.levels < len(ascii_lowercase):
        longer = SidFormat(found.stem, found.levels + 1)
        if not longer.pattern.match(text, first.start()):
            break
        found = longer
    return found


@cache
def _pattern(sid_format: SidFormat) -> re.Pattern[str]:
    return re.compile(sid_format.write((r"(\d+)",) * sid_format.levels))
