"""Gathers concurrent queries into batches, merges equal ones, and remembers recent answers."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from rollgym.concurrency.batching import Batcher
from rollgym.core.task import valid_text
from rollgym.errors import Unavailable
from rollgym.retrieval.index import Hit, Index

CACHE_MB = 64
_BATCH = 256
# Far more than an encoder reads.
_QUERY_CHARACTERS = 10_000
_BYTES_OF_AN_OBJECT = 300


class Busy(Unavailable):
    """The queue is full."""


class _Query(NamedTuple):
    text: str
    k: int


class _Answer(NamedTuple):
    query: _Query
    hits: list[Hit]

    def size(self) -> int:
        """About how many bytes it takes to remember."""
        texts = [self.query.text, *(hit.document.contents for hit in self.hits)]
        return sum(text.__sizeof__() + _BYTES_OF_AN_OBJECT for text in texts)


class Searcher:
    """Searches an index for many callers at once. `queue` limits the distinct queries that may wait."""

    def __init__(self, index: Index, *, queue: int | None = None, cache_mb: float = CACHE_MB) -> None:
        self.index = index
        self._queue = queue
        self._cache: LRUCache[_Query, _Answer] = LRUCache(cache_mb * 2**20, getsizeof=_Answer.size)
        self._batcher: Batcher[_Query, _Answer] = Batcher("search", _oldest, self._search_batch)

    @property
    def identity(self) -> str:
        return self.index.identity

    @property
    def waiting(self) -> int:
        return len(self._batcher)

    async def find(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """Each query's hits. Raises `Busy`, and queues nothing, unless all the new queries fit."""
        asked = [_Query(valid_text(text[:_QUERY_CHARACTERS]), k) for text in queries]
        answers = {query: self._cache[query] for query in asked if query in self._cache}
        missing = [query for query in dict.fromkeys(asked) if query not in answers]
        new = sum(query not in self._batcher for query in missing)
        if self._queue and new and self.waiting + new > self._queue:
            raise Busy(f"{self.waiting} queries are waiting, and the queue holds {self._queue}")

        futures = [self._submit(query) for query in missing]
        for future in futures:
            answer = await asyncio.shield(future)  # others may be waiting for it too
            answers[answer.query] = answer
        return [answers[query].hits for query in asked]

    async def search(self, query: str, k: int, timeout: float | None = None) -> list[str]:
        [hits] = await self.find([query], k)
        return [hit.document.contents for hit in hits]

    async def aclose(self) -> None:
        self._batcher.call(self.index.close)
        await self._batcher.aclose()

    def _submit(self, query: _Query) -> asyncio.Future[_Answer]:
        is_new = query not in self._batcher
        future = self._batcher.submit(query)
        if is_new:
            # Even if its caller has timed out, since that caller will probably ask again.
            future.add_done_callback(self._remember)
        return future

    def _remember(self, future: asyncio.Future[_Answer]) -> None:
        if future.cancelled() or future.exception():
            return
        answer = future.result()
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[answer.query] = answer

    def _search_batch(self, batch: list[_Query]) -> list[_Answer]:
        found = self.index.find([query.text for query in batch], max(query.k for query in batch))
        return [_Answer(query, hits[: query.k]) for query, hits in zip(batch, found, strict=True)]


def _oldest(waiting: Iterator[_Query]) -> list[_Query]:
    return list(islice(waiting, _BATCH))
