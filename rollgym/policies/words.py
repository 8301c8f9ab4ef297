"""Tokenises a word at a time, remembering the result. Tokenising is otherwise half of the engine's CPU.

The patterns below never put a space and the visible character before it into one piece, and BPE
never merges across pieces. So a text may be cut at such a space without changing any id.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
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
        self._encode_opening = lru_cache(1024)(encode)

    def encode(self, text: str) -> list[int]:
        first, *words = _CUT.split(text)
        if len(self) + len(words) > _CAPACITY:
            self.clear()  # the common words are back within a few passages
        unknown = filterfalse(self.__contains__, words)
        if new := [word for word in unknown if len(word) <= _LONGEST_KEPT and " " not in word]:
            self._learn(new)
        opening = self._encode_opening(first) if len(first) <= _LONGEST_KEPT else self._encode(first)
        return [*opening, *chain.from_iterable(map(self.__getitem__, words))]

    def __missing__(self, piece: str) -> tuple[int, ...]:
        return tuple(self._encode(f" {piece}"))

    def _learn(self, words: list[str]) -> None:
        """In one call, which costs half as much as one for each. A word's ids start at its space.

        Only a text's last word can end in white space. It is the last here too, so every cut is safe.
        """
        ids = tuple(self._encode(f" {' '.join(words)}"))
        spellings = map(self._spellings.__getitem__, ids)
        starts = [at for at, spelling in enumerate(spellings) if spelling.startswith(b" ")]
        if len(starts) == len(words):
            spans = pairwise([*starts, len(ids)])
            self.update(zip(words, [ids[start:end] for start, end in spans], strict=True))
