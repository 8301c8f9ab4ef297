"""Ranks passages by BM25 over stemmed English words."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bm25s
import Stemmer

from rollgym.errors import InputError


def _tokenize(texts: list[str], *, as_ids: bool) -> Any:
    # A stemmer is not safe to share between threads, and costs little to make.
    stemmer = Stemmer.Stemmer("english")
    return bm25s.tokenize(texts, stopwords="en", stemmer=stemmer, return_ids=as_ids, show_progress=False)


class Bm25:
    def __init__(self, folder: Path) -> None:
        self._index = bm25s.BM25.load(folder / "bm25", mmap=True)

    @staticmethod
    def build(passages: Iterable[str], folder: Path) -> None:
        tokens = _tokenize(list(passages), as_ids=True)
        if not any(tokens.vocab):
            raise InputError("the corpus has no words to index")
        index = bm25s.BM25()
        index.index(tokens, show_progress=False)
        index.save(folder / "bm25")

    def rank(self, query: str, k: int) -> list[int]:
        """Passages that share no word with the query are left out."""
        words = [word for word in _tokenize([query], as_ids=False)[0] if word]
        if not words:
            return []
        positions, scores = self._index.retrieve([words], k=k, show_progress=False)
        return [int(position) for position, score in zip(positions[0], scores[0], strict=True) if score > 0]
