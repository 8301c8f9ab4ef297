"""Tokenises a word at a time, remembering the result. Tokenising is otherwise half of the engine's CPU.

The patterns below never put a space and the visible character before it into one piece, and BPE
never merges across pieces. So a text may be cut at such a space without changing any id.
"""

import re
from collections.abc import Callable, Mapping
from itertools import chain, filterfalse, pairwise
from typing import Any

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CUT = re.compile(r" (?<=\S )")
_CAPACITY = 200_000
_LONGEST_KEPT = 40


def cuts_at_spaces(config: dict[str, Any]) -> bool:
    """Whether the argument above is known to hold for this tokenizer.json."""
    match config["pre_tokenizer"]:
        case {"type": "ByteLevel", "use_regex": True} | {
            "pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True}]
        }:
            known = True
        case {
            "pretokenizers": [{"pattern": {"Regex": pattern}, "behavior": "Isolated"}, {"type": "ByteLevel"}]
        }:
            known = pattern in (QWEN_PATTERN, LLAMA3_PATTERN)
        case _:
            known = False
    return (
        known
        and config["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and not config["model"].get("dropout")
        and not any(" " in t["content"] or t["lstrip"] or t["rstrip"] for t in config["added_tokens"])
    )


class WordCache(dict[str, tuple[int, ...]]):
    """Maps a word to the ids of a space and that word."""

    def __init__(self, encode: Callable[[str], list[int]], spellings: Mapping[int, bytes]) -> None:
        self._encode, self._spellings = encode, spellings

    def encode(self, text: str) -> list[int]:
        first, *words = _CUT.split(text)
        if len(self) + len(words) > _CAPACITY:
            self.clear()  # the common words are back within a few passages
        self._learn([word for word in filterfalse(self.__contains__, words) if _is_short_word(word)])
        return [*self._encode(first), *chain.from_iterable(map(self.__getitem__, words))]

    def __missing__(self, piece: str) -> tuple[int, ...]:
        return tuple(self._encode(f" {piece}"))

    def _learn(self, words: list[str]) -> None:
        """In one call, which costs half as much as one for each. A word's ids start at its space."""
        ids = self._encode(f" {' '.join(words)}") if words else []
        starts = [at for at, token in enumerate(ids) if self._spellings[token][:1] == b" "]
        if len(starts) == len(words):
            spans = pairwise([*starts, len(ids)])
            self.update(zip(words, [tuple(ids[start:end]) for start, end in spans], strict=True))


def _is_short_word(piece: str) -> bool:
    # Of all white space, only the space itself is printable.
    return 0 < len(piece) <= _LONGEST_KEPT and piece.isprintable() and " " not in piece
