"""Gathers concurrent queries into batches, merges equal ones, and remembers recent answers."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from rollgym.core.task import valid_text
from rollgym.errors import Unavailable
from rollgym.tools.search.index import Hit, Index

CACHE_MB = 64
_BATCH = 256
# Far more than an encoder reads.
_QUERY_CHARACTERS = 10_000
_BYTES_OF_AN_OBJECT = 300
Key = tuple[str, int]


class Busy(Unavailable):
    """The queue is full."""


class Searcher:
    """There is no wait to fill a batch: it is whatever came in while the last one ran."""

    def __init__(self, index: Index, *, queue: int | None = None, cache_mb: float = CACHE_MB) -> None:
        self.index = index
        self._queue, self._room = queue, cache_mb * 2**20
        self._cache: OrderedDict[Key, list[Hit]] = OrderedDict()
        #: In order of arrival, with the running batch at the front.
        self._asked: dict[Key, asyncio.Future[list[Hit]]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollgym-search")
        self._driver: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._asked)

    async def find(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """Raises `Busy`, and queues nothing, unless all the new queries fit."""
        keys = [(valid_text(query[:_QUERY_CHARACTERS]), k) for query in queries]
        found = {key: self._cache[key] for key in keys if key in self._cache}
        for key in found:
            self._cache.move_to_end(key)
        new = dict.fromkeys(key for key in keys if key not in found and key not in self._asked)
        if self._queue and new and len(self._asked) + len(new) > self._queue:
            raise Busy(f"{len(self._asked)} queries are waiting, and the queue holds {self._queue}")
        self._asked |= {key: asyncio.get_running_loop().create_future() for key in new}
        if new and (self._driver is None or self._driver.done()):
            self._driver = asyncio.create_task(self._drive())
        for key, future in {key: self._asked[key] for key in keys if key not in found}.items():
            found[key] = await asyncio.shield(future)  # others may be waiting for it too
        return [found[key] for key in keys]

    async def search(self, query: str, k: int, timeout: float | None = None) -> list[str]:
        [hits] = await self.find([query], k)
        return [hit.document.contents for hit in hits]

    async def aclose(self) -> None:
        if self._driver:
            self._driver.cancel()
        for future in self._asked.values():
            future.cancel()
        self._thread.submit(self.index.close)
        self._thread.shutdown(wait=False)

    async def _drive(self) -> None:
        while batch := list(islice(self._asked, _BATCH)):
            queries, most = [query for query, _ in batch], max(k for _, k in batch)
            try:
                results = await asyncio.wrap_future(self._thread.submit(self.index.find, queries, most))
            except Exception as error:
                for key in batch:
                    self._asked.pop(key).set_exception(error)
                continue
            for key, hits in zip(batch, results, strict=True):
                self._remember(key, hits[: key[1]])
                self._asked.pop(key).set_result(hits[: key[1]])

    def _remember(self, key: Key, hits: list[Hit]) -> None:
        self._cache[key] = hits
        self._room -= _size(key, hits)
        while self._room < 0 and self._cache:
            self._room += _size(*self._cache.popitem(last=False))


def _size(key: Key, hits: list[Hit]) -> int:
    texts = (key[0], *(hit.document.contents for hit in hits))
    return sum(text.__sizeof__() + _BYTES_OF_AN_OBJECT for text in texts)
