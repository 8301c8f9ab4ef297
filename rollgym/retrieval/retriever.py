"""What every retriever offers, and opening the one that a user names."""

import asyncio
import glob
from pathlib import Path
from typing import Protocol

from rollgym.errors import InputError


class Retriever(Protocol):
    @property
    def identity(self) -> str | None:
        """A digest of the corpus and its index, or None for a server that does not tell."""

    async def search(self, query: str, k: int, timeout: float | None = None) -> list[str]:
        """Up to `k` passages, best first, each a title line and then its text.

        `timeout` bounds each wait for a remote service. Raises `Unavailable` in an outage,
        and `ToolError` for a query that the service will not take.
        """

    async def aclose(self) -> None: ...


async def open_retriever(
    location: str, *, concurrency: int, patience: float, rate: float | None = None, device: str | None = None
) -> Retriever:
    """Open a /retrieve URL, an index folder or a small corpus file. The limits apply to a URL."""
    if "://" in location:
        if device:
            raise InputError("a retriever's device is for a dense index folder; a server has its own")
        from rollgym.retrieval.client import RetrieveClient

        client = RetrieveClient(location, concurrency=concurrency, patience=patience, rate=rate)
        try:
            await client.check()
        except BaseException:
            await client.aclose()
            raise
        return client

    path = Path(location).expanduser()
    if not location or not (path.exists() or glob.has_magic(location)):
        raise InputError(f"retriever {location!r}: no such file or folder, and not an http:// URL")
    from rollgym.retrieval.building import index_for
    from rollgym.retrieval.index import Index
    from rollgym.retrieval.searcher import Searcher

    return Searcher(await asyncio.to_thread(lambda: Index(index_for(path), device=device)))
