"""Checks the addresses in some settings, and that a retriever really searches."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from yarl import URL

from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.net import parse_url, shown
from rollgym.tools.search.client import RetrieveClient

_URL = re.compile(r"https?://[^\s,]+")


def urls_in(settings: Any) -> Iterator[URL]:
    if isinstance(settings, str):
        for text in _URL.findall(settings):
            with suppress(ValueError):
                yield parse_url(text)
    elif isinstance(settings, Mapping | list | tuple):
        for item in settings.values() if isinstance(settings, Mapping) else settings:
            yield from urls_in(item)


async def try_retriever(pool: Pool[Env]) -> str | None:
    """Search once, since opening lets a server pass that answers with errors. Returns any advice."""
    client = pool.resources
    if not isinstance(client, RetrieveClient):
        return None
    await client.search_once()
    if client.identity:
        return None
    return (
        f"{shown(client.url)} is not `rollgym serve`. If it is Search-R1's own server on a GPU, it searches "
        "without a lock, and every worker sends it many queries at once. Serve the same files with "
        "`rollgym serve e5_Flat.index --corpus FILE --model ENCODER`, which batches them"
    )
