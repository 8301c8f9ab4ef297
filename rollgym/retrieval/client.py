"""A client for Search-R1's POST /retrieve."""

from contextlib import suppress
from typing import Any

import msgspec

from rollgym.concurrency.limiter import Limiter
from rollgym.errors import InputError, ServerError, ToolError, Unavailable
from rollgym.net import HttpClient, Retrier, Transient, Unreachable, parse_url, shown
from rollgym.retrieval.corpus import contents_of

_TIMEOUT, _HEALTH_SECONDS = 60.0, 5.0
_PLAIN_QUERY = "test"


class _QueryRefused(ServerError):
    pass


class _Found(msgspec.Struct):
    result: tuple[list[dict[str, Any]]]


class _Health(msgspec.Struct):
    index: str


class RetrieveClient:
    def __init__(self, url: str, *, concurrency: int, patience: float, rate: float | None) -> None:
        address = parse_url(url)
        self.url = address.with_path("/retrieve", keep_query=True) if address.path == "/" else address
        self._http = HttpClient(timeout=_TIMEOUT, concurrency=concurrency)
        self._retrier, self._limiter = Retrier(patience), Limiter(concurrency, rate)
        #: SkyRL's server takes one `query` in place of `queries`. None until a request has succeeded.
        self._singular: bool | None = None
        self.identity: str | None = None

    async def check(self) -> None:
        """Find a wrong address before any episode does. A busy server is not a wrong address."""
        for tries_left in (2, 1, 0):
            try:
                await self._ask(_PLAIN_QUERY, 1, None)
            except Unreachable as error:
                if tries_left:
                    continue
                raise InputError(f"cannot reach the retriever: {error}") from None
            except ServerError as error:
                raise InputError(f"the retriever cannot be used: {error}") from None
            except Transient:
                return
            await self._identify()
            return

    async def _identify(self) -> None:
        """Only `rollgym serve` says which index it has."""
        with suppress(Transient, ServerError, msgspec.DecodeError, UnicodeError):
            reply = await self._http.send(self.url.parent / "health", timeout=_HEALTH_SECONDS)
            self.identity = msgspec.json.decode(reply.body, type=_Health).index

    async def search_once(self) -> None:
        """Raise unless a plain query is answered at the first try."""
        try:
            await self._ask(_PLAIN_QUERY, 1, None)
        except Transient as error:
            raise Unavailable(f"the retriever does not search: {error}") from None

    async def search(self, query: str, k: int, timeout: float | None = None) -> list[str]:
        try:
            try:
                return await self._retrier.run(lambda: self._ask(query, k, timeout))
            except _QueryRefused:
                # If it still takes a plain query, the fault was the model's, and is no outage.
                await self._retrier.run(lambda: self._ask(_PLAIN_QUERY, k, timeout))
                raise ToolError("the search engine refused this query") from None
        except ServerError as error:
            raise Unavailable(str(error)) from None

    async def _ask(self, query: str, k: int, timeout: float | None) -> list[str]:
        for singular in (False, True) if self._singular is None else (self._singular,):
            asked = {"query": query} if singular else {"queries": [query]}
            async with self._limiter:
                # Search-R1's own server crashes unless it is asked for scores.
                reply = await self._http.send(
                    self.url, {**asked, "topk": k, "return_scores": True}, timeout=timeout
                )
            if reply.status != 422:
                break
        if reply.status == 200:
            self._singular = singular
        else:
            raise (_QueryRefused if reply.status in (400, 413, 422) else ServerError)(
                self._http.explain(self.url, reply)
            )
        try:
            [hits] = msgspec.json.decode(reply.body, type=_Found).result
            return [_passage(hit) for hit in hits[:k]]
        except (msgspec.ValidationError, InputError) as error:
            raise ServerError(f"{shown(self.url)} does not speak /retrieve: {error}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Transient(f"{shown(self.url)} sent a broken reply: {error}") from None

    async def aclose(self) -> None:
        await self._http.aclose()


def _passage(hit: dict[str, Any]) -> str:
    match hit.get("document", hit):
        case {"title": str()} as fields:
            return contents_of(fields)
        case str(contents) | {"contents": str(contents)}:
            return contents
        case dict(fields):
            return contents_of(fields)
    raise InputError(f"a hit holds no passage: {hit!r:.80}")
