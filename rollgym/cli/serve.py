"""rollgym serve"""

import asyncio
import signal
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollgym.cli.arguments import count_option
from rollgym.cli.index import SearchParameters, encoding_of, stage
from rollgym.cli.terminal import complain
from rollgym.errors import InputError


def serve(
    index: Annotated[Path, Argument(help="An index folder, a small corpus, or a FAISS file with --corpus.")],
    host: Annotated[
        str, Option(help="The address to listen on. There is no login, so widen it with care.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")] = 8000,
    corpus: Annotated[Path | None, Option(metavar="FILE", help="A FAISS file's passages.")] = None,
    model: Annotated[str | None, Option(help="A FAISS file's encoder.")] = None,
    search: SearchParameters = None,
    top_k: Annotated[int, count_option("Passages for each query, if a request gives no topk.")] = 3,
    max_top_k: Annotated[int, count_option("The largest topk. Beyond that, 400.")] = 100,
    max_queries: Annotated[int, count_option("Queries in one request. Beyond that, 413.")] = 8192,
    max_body_mb: Annotated[int, count_option("The size of one request. Beyond that, 413.")] = 16,
    max_passages: Annotated[
        int, count_option("A request's queries times its topk. Beyond that, 413, before any search.")
    ] = 100_000,
    max_reply_mb: Annotated[int, count_option("The size of one reply. Beyond that, 413.")] = 128,
    queue: Annotated[
        int, count_option("Distinct queries that may wait. Beyond that, 503 with Retry-After.")
    ] = 16384,
    cache_mb: Annotated[int, Option(min=0, help="The size of the cache of recent answers.")] = 64,
) -> None:
    """Serve an index as Search-R1's POST /retrieve."""
    from rollgym.retrieval.building import cached_index, index_for
    from rollgym.retrieval.index import Index, Recipe
    from rollgym.retrieval.searcher import Searcher
    from rollgym.retrieval.server import ServerLimits, Service

    if top_k > max_top_k:
        raise InputError("--top-k is over --max-top-k")
    if corpus and not index.is_dir():
        recipe = Recipe(encoding=encoding_of({"model": model}, adopting=True), faiss=str(index))
        index = cached_index(corpus, recipe, stage)
    elif corpus or model or index.suffix in (".index", ".faiss"):
        raise InputError("a FAISS file is served with --corpus and --model, and nothing else is")
    opened = Index(index_for(index, stage), search)
    limits = ServerLimits(
        body_bytes=max_body_mb << 20,
        # A request that could never fit the queue must not be told to try again.
        queries=min(max_queries, queue),
        top_k=max_top_k,
        passages=max_passages,
        reply_bytes=max_reply_mb << 20,
    )

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        with suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        async with (
            aclosing(Searcher(opened, queue=queue, cache_mb=cache_mb)) as searcher,
            Service(searcher, limits, top_k).listen(host, port) as bound,
        ):
            name = f"[{host}]" if ":" in host else host
            complain(f"serving {opened.manifest.passages} passages at http://{name}:{bound}/retrieve")
            await stopped.wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(until_stopped())
