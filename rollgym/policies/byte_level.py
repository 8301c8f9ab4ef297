"""Fast paths for byte-level tokenizers: encoding a word at a time, and decoding by table.

The patterns below never put a space and the visible character before it into one piece, and BPE
never merges across pieces. So a text may be cut at such a space without changing any id.
Nor does a piece go on from a letter or a digit into punctuation, and a space with letters is one piece.
"""

import re
import string
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import filterfalse, pairwise
from operator import itemgetter
from typing import Any

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CUT = re.compile(r" (?<=\S )")
_BEFORE_PUNCTUATION = re.compile(rf"[A-Za-z0-9](?=[{re.escape(string.punctuation)}])")
_CAPACITY = 200_000
_LONGEST_KEPT = 40
# GPT-2's alphabet: a visible byte stands for itself, and the others take code points from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
_TO_LATIN_1 = {256 + n: byte for n, byte in enumerate(_HIDDEN)}
_SPACE = "Ġ"
_ALPHABET = frozenset(map(chr, [*_VISIBLE, *_TO_LATIN_1]))


class TokenBytes(dict[int, bytes]):
    """Maps an id to its bytes."""

    def __init__(self, id_to_token: Callable[[int], str | None]) -> None:
        self._id_to_token = id_to_token

    def decode(self, ids: Sequence[int]) -> str:
        # An itemgetter is the quickest, but only gives a tuple for two ids or more.
        spellings = itemgetter(*ids)(self) if len(ids) > 1 else map(self.__getitem__, ids)
        return b"".join(spellings).decode(errors="replace")

    def __missing__(self, token_id: int) -> bytes:
        token = self._id_to_token(token_id) or ""
        in_alphabet = _ALPHABET.issuperset(token)
        spelling = self[token_id] = (
            token.translate(_TO_LATIN_1).encode("latin-1") if in_alphabet else token.encode()
        )
        return spelling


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
    """Maps a word to the ids of a space and that word.

    `merge` runs BPE alone on one piece in GPT-2's alphabet. It is None if added tokens may match in a word.
    """

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        spellings: TokenBytes,
        merge: Callable[[str], list[int]] | None,
    ) -> None:
        self._encode, self._spellings, self._merge = encode, spellings, merge
        self._encode_without_space = lru_cache(4096)(encode)

    def encode(self, text: str) -> list[int]:
        first, *words = _CUT.split(text)
        if len(self) + 2 * len(words) > _CAPACITY:  # a word may add its letters too
            self.clear()  # the common words are back within a few passages
        slow = filterfalse(str.isascii, words) if self._merge else words
        unknown = filterfalse(self.__contains__, slow)
        if new := [word for word in unknown if len(word) <= _LONGEST_KEPT and " " not in word]:
            self._learn(new)
        ids = list(self._encode_without_space(first) if len(first) <= _LONGEST_KEPT else self._encode(first))
        for known in map(self.__getitem__, words):
            ids += known
        return ids

    def __missing__(self, word: str) -> tuple[int, ...]:
        if len(word) > _LONGEST_KEPT:
            return tuple(self._encode(f" {word}"))
        if self._merge and word.isascii() and word.isalpha():
            ids = tuple(self._merge(_SPACE + word))
        elif self._merge and (found := _BEFORE_PUNCTUATION.search(word)):
            ids = (*self[word[: found.end()]], *self._encode_without_space(word[found.end() :]))
        else:
            ids = tuple(self._encode(f" {word}"))
        self[word] = ids
        return ids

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
