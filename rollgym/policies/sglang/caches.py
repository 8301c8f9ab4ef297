"""Asks SGLang how large its KV cache is."""

from contextlib import suppress

from yarl import URL

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.errors import RollgymError
from rollgym.net import HttpClient
from rollgym.policies.served.asking import ask
from rollgym.policies.served.caches import pooled
from rollgym.policies.sglang.server import SERVER_INFO, SGLangServer, workers


async def size_behind(http: HttpClient, server: SGLangServer) -> int | None:
    """That of a worker's own cache, or of all those behind a router."""
    if not server.is_router:
        return await cache_size(http, server.url)
    listed: list[URL] = []
    with suppress(RollgymError):
        listed = await workers(http, server.url) or []
    if (size := pooled(await gather_or_cancel(cache_size(http, url) for url in listed))) is not None:
        return size
    # smg passes on one worker's description, also where the workers are out of our reach.
    return pooled([await cache_size(http, server.url)] * len(listed))


async def cache_size(http: HttpClient, url: URL) -> int | None:
    try:
        info = await ask(http, url, *SERVER_INFO)
    except RollgymError:
        return None
    if info.get("disable_radix_cache"):
        return 0
    tokens = info.get("max_total_num_tokens") or 0
    if info.get("enable_hierarchical_cache"):
        # What the GPU evicts stays in the host's memory. A size in gigabytes does not tell how much that is.
        tokens *= 0 if info.get("hicache_size") else max(1, info.get("hicache_ratio") or 1)
    return pooled([int(tokens) or None] * (info.get("dp_size") or 1))
