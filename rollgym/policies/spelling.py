"""Decodes a byte-level vocabulary by table look-up, several times as fast as the general decoder."""

from collections.abc import Callable, Iterable

# GPT-2's alphabet: a visible byte stands for itself, and the others take code points from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
_TO_LATIN_1 = {256 + n: byte for n, byte in enumerate(_HIDDEN)}
_ALPHABET = frozenset(map(chr, [*_VISIBLE, *_TO_LATIN_1]))


class Spellings(dict[int, bytes]):
    """Maps an id to its bytes."""

    def __init__(self, id_to_token: Callable[[int], str | None]) -> None:
        self._id_to_token = id_to_token

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")

    def __missing__(self, token_id: int) -> bytes:
        token = self._id_to_token(token_id) or ""
        in_alphabet = _ALPHABET.issuperset(token)
        spelling = self[token_id] = (
            token.translate(_TO_LATIN_1).encode("latin-1") if in_alphabet else token.encode()
        )
        return spelling
