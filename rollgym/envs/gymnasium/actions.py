"""Tells the model a game's legal actions, and reads the one that it wrote."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces

from rollgym.errors import InputError

_MOST_LISTED = 64


class NumberedActions:
    """A discrete space. An action goes by its number, its name, or a word that only its name has."""

    def __init__(self, space: "spaces.Discrete[Any]", names: Sequence[str]) -> None:
        self._numbers = range(int(space.start), int(space.start + space.n))
        if names and len(names) != len(self._numbers):
            raise InputError(f"the game has {len(self._numbers)} actions, but there are {len(names)} names")
        self.example = str(self._numbers[0])
        self._names = dict(zip(self._numbers, names, strict=False))
        whole = {number: [_folded(name)] for number, name in self._names.items()}
        words = {number: re.findall(r"[^\W\d_]+", name.casefold()) for number, name in self._names.items()}
        self._by_name = _unambiguous(words) | _unambiguous(whole)

    def describe(self) -> str:
        if self._names:
            listing = "".join(f"\n{number}: {name}" for number, name in self._names.items())
            return f"The legal actions, by number or by name, are:{listing}"
        if len(self._numbers) <= _MOST_LISTED:
            return f"The legal actions are {', '.join(map(str, self._numbers))}."
        return f"The legal actions are the whole numbers from {self._numbers[0]} to {self._numbers[-1]}."

    def describe_mask(self, mask: Any) -> str:
        """Some games say at each step which actions apply."""
        usable = [str(number) for number, usable in zip(self._numbers, mask, strict=False) if usable]
        return f"Actions that apply now: {', '.join(usable) or 'none'}"

    def read(self, text: str) -> int | None:
        """None for an illegal action. The model may copy a whole line of the list, as in `2: Move right`."""
        numbered = re.fullmatch(r"([+-]?[0-9]{1,18})(?:\s*:\s*(.+))?", text)
        if numbered is None:
            return self._by_name.get(_folded(text))
        number, name = int(numbered[1]), numbered[2]
        agrees = name is None or self._by_name.get(_folded(name)) == number
        return number if agrees and number in self._numbers else None


class TextActions:
    """A space of strings. The game gets the text as the model wrote it."""

    example = "your action"

    def __init__(self, space: Space[str]) -> None:
        self._space = space

    def describe(self) -> str:
        if not isinstance(space := self._space, spaces.Text):
            return "An action is text."
        lengths = f"{space.min_length} to {space.max_length}"
        return f"A legal action is {lengths} of these characters: {space.characters!r}"

    def read(self, text: str) -> str | None:
        return text if self._space.contains(text) else None


def _folded(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _unambiguous(spellings: dict[int, list[str]]) -> dict[str, int]:
    owners = Counter(spelling for some in spellings.values() for spelling in set(some))
    return {one: number for number, some in spellings.items() for one in some if owners[one] == 1}
