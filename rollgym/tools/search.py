"""The search tool, for any environment."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from os import PathLike, fspath
from typing import Any

from rollgym.errors import InputError
from rollgym.retrieval.retriever import Retriever, open_retriever
from rollgym.tools.tool import Result, Tool, ToolService

DESCRIPTION = "Searches a collection of documents, and shows the passages that best match the query."


def search_tool(
    retriever: str | PathLike[str],
    *,
    top_k: int = 3,
    concurrency: int = 256,
    rate: float | None = None,
    patience: float = 20.0,
    name: str = "search",
    device: str | None = None,
) -> Tool:
    """Make a tool that shows the `top_k` passages of a corpus file, an index folder or a /retrieve URL.

    `concurrency` caps the searches in flight, and `rate` those a second. A URL is retried for `patience`
    seconds, and after that it is an outage. `device` is where the encoder of a dense index runs. `name` is
    the tool's name, and so its tag.
    """
    if top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}")
    service = partial(_serve, fspath(retriever), top_k, concurrency, patience, device)
    return Tool(_signature, name, DESCRIPTION, concurrency=concurrency, rate=rate, service=service)


def list_passages(passages: Sequence[str]) -> str:
    """A line for each passage, in Search-R1's layout."""
    lines = []
    for number, passage in enumerate(passages, 1):
        title, _, text = passage.partition("\n")
        lines.append(f"Doc {number}(Title: {title}) {text}")
    return "\n".join(lines).strip()


def _signature(query: str) -> str:
    raise TypeError("the search tool runs only in an environment that lists it in `tools`")


@asynccontextmanager
async def _serve(
    location: str, top_k: int, concurrency: int, patience: float, device: str | None
) -> AsyncIterator[ToolService]:
    retriever = await open_retriever(location, concurrency=concurrency, patience=patience, device=device)
    async with aclosing(retriever):
        yield ToolService(partial(_SearchSession, retriever, top_k), lambda: retriever.identity)


class _SearchSession:
    holds_state = False

    def __init__(self, retriever: Retriever, top_k: int) -> None:
        self._retriever, self._top_k = retriever, top_k

    async def call(self, arguments: dict[str, Any], seconds: float | None) -> Result:
        if not (query := arguments["query"].strip()):
            return Result("Error: the query is empty", ok=False)
        passages = await self._retriever.search(query, self._top_k, seconds)
        return Result(list_passages(passages) or "Nothing was found.", ok=True)

    def close(self) -> None:
        pass
