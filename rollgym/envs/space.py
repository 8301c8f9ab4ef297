"""A Gymnasium space for any text. `spaces.Text` rejects ordinary prose."""

from typing import Any

from gymnasium import Space

_SAMPLE_CHARACTERS = "abcdefghijklmnopqrstuvwxyz <>/\né中🙂"


class Unicode(Space[str]):
    def sample(self, mask: Any = None, probability: Any = None) -> str:
        picks = self.np_random.integers(len(_SAMPLE_CHARACTERS), size=self.np_random.integers(1, 33))
        return "".join(_SAMPLE_CHARACTERS[pick] for pick in picks)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unicode)

    def __repr__(self) -> str:
        return "Unicode()"
