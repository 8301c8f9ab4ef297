"""Ranks passages by BM25 over stemmed English words."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import bm25s
import msgspec
import numpy as np
import Stemmer

from rollgym.errors import InputError
from rollgym.retrieval.corpus import PassageStore, save_array

# It sets its own level to DEBUG, which would fill a trainer's log.
logging.getLogger("bm25s").setLevel(logging.WARNING)
_SHARD = 20_000
Ranking = list[tuple[int, float]]


def _tokenize(texts: Iterable[str], *, as_ids: bool) -> Any:
    # A stemmer is not safe to share between threads, and costs little to make.
    stemmer = Stemmer.Stemmer("english")
    return bm25s.tokenize(
        list(texts), stopwords="en", stemmer=stemmer, return_ids=as_ids, show_progress=False
    )


class Bm25:
    def __init__(self, index: Any) -> None:
        self._index = index

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Bm25":
        """In memory."""
        return cls(_index(_tokenize(texts, as_ids=True)))

    @classmethod
    def load(cls, folder: Path) -> "Bm25":
        return cls(bm25s.BM25.load(folder / "bm25", mmap=True))

    def rank(self, queries: Sequence[str], k: int) -> list[Ranking]:
        """Passages that share no word with the query are left out, and ties go to the earlier."""
        return [self._rank(list(filter(None, words)), k) for words in _tokenize(queries, as_ids=False)]

    def _rank(self, words: list[str], k: int) -> Ranking:
        if not (ids := self._index.get_tokens_ids(words)):
            return []
        scores = self._index.get_scores_from_ids(ids)
        found = np.flatnonzero(scores > 0)
        if len(found) > k:
            found = found[scores[found] >= np.partition(scores[found], -k)[-k]]
        best = found[np.argsort(-scores[found], kind="stable")[:k]]
        return list(zip(best.tolist(), scores[best].tolist(), strict=True))


def build_bm25(passages: PassageStore, folder: Path, work: Path, progress: Callable[[int], None]) -> None:
    """Tokenised shards are kept in `work`, for a resumed build."""
    shards = [work / f"words-{start}" for start in range(0, len(passages), _SHARD)]
    for number, shard in enumerate(shards):
        if not shard.with_suffix(".npy").exists():
            ids, vocabulary = _tokenize(passages.texts(number * _SHARD, _SHARD), as_ids=True)
            shard.with_suffix(".json").write_bytes(msgspec.json.encode(vocabulary))
            # Each passage's ids, and -1 after them.
            save_array(shard.with_suffix(".npy"), np.array([n for row in ids for n in (*row, -1)], np.int32))
        progress(min((number + 1) * _SHARD, len(passages)))
    documents = _Documents(shards, len(passages))
    shutil.rmtree(folder / "bm25", ignore_errors=True)
    _index(bm25s.tokenization.Tokenized(documents, documents.vocabulary)).save(folder / "bm25")


def _index(tokens: Any) -> Any:
    if not any(tokens.vocab):
        raise InputError("the corpus has no words to index")
    index = bm25s.BM25()
    index.index(tokens, show_progress=False)
    return index


class _Documents:
    """Every passage's word ids under one vocabulary, a shard at a time. As lists they would fill memory."""

    def __init__(self, shards: list[Path], count: int) -> None:
        self.vocabulary: dict[str, int] = {}
        self._shards, self._count = shards, count
        self._renumberings = [self._merge(shard) for shard in shards]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[int]]:
        for shard, renumbering in zip(self._shards, self._renumberings, strict=True):
            local = np.load(shard.with_suffix(".npy"))
            ids = renumbering[local].tolist()
            yield from (
                ids[start + 1 : end] for start, end in pairwise([-1, *np.flatnonzero(local < 0).tolist()])
            )

    def _merge(self, shard: Path) -> Any:
        local = msgspec.json.decode(shard.with_suffix(".json").read_bytes(), type=dict[str, int])
        renumbering = np.zeros(len(local) + 1, np.int32)
        for word in sorted(local):  # a shard's own numbering depends on the hash seed
            renumbering[local[word]] = self.vocabulary.setdefault(word, len(self.vocabulary))
        return renumbering
