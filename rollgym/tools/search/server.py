"""Serves Search-R1's POST /retrieve."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollgym.errors import InputError
from rollgym.net import raise_file_limit
from rollgym.tools.search.searcher import Busy, Searcher

_BACKLOG = 4096


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    body_bytes: int
    queries: int
    top_k: int


class _Asked(msgspec.Struct):
    queries: list[str] | None = None
    #: SkyRL's spelling.
    query: str | None = None
    topk: Annotated[int, msgspec.Meta(ge=0)] | None = None
    return_scores: bool = False


class Service:
    def __init__(self, searcher: Searcher, limits: ServerLimits, top_k: int) -> None:
        """`top_k` is for requests that give none."""
        self._searcher, self._limits, self._top_k = searcher, limits, top_k

    @asynccontextmanager
    async def listen(self, host: str, port: int) -> AsyncIterator[int]:
        """Yields the port, which the system chooses if it is 0."""
        raise_file_limit()
        app = web.Application(client_max_size=self._limits.body_bytes)
        app.add_routes([web.post("/retrieve", self._retrieve), web.get("/health", self._health)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
            except OSError as error:
                raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
            yield runner.addresses[0][1]
        finally:
            await runner.cleanup()

    async def _health(self, request: web.Request) -> web.Response:
        manifest = self._searcher.index.manifest
        about = {"method": manifest.method, "passages": manifest.passages, "waiting": self._searcher.waiting}
        return _reply({"status": "ok", **about, "limits": self._limits})

    async def _retrieve(self, request: web.Request) -> web.Response:
        limits = self._limits
        try:
            # Not msgspec's parser, which would refuse a whole batch for one lone surrogate.
            asked = msgspec.convert(json.loads(await request.read()), _Asked, strict=False)
        except web.HTTPRequestEntityTooLarge:
            return _reply({"error": f"the body is over the limit of {limits.body_bytes} bytes"}, 413)
        except (web.RequestPayloadError, ConnectionError):
            return _reply({"error": "the body is cut short or wrongly compressed"}, 400)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            return _reply(
                {"error": f"not a JSON object of queries, topk and return_scores: {error!a:.200}"}, 400
            )
        queries, k = asked.queries if asked.query is None else [asked.query], asked.topk or self._top_k
        if queries is None or (asked.queries and queries != asked.queries):
            return _reply({"error": "give either `queries`, a list of texts, or `query`"}, 400)
        if len(queries) > limits.queries:
            return _reply({"error": f"{len(queries)} queries are over the limit of {limits.queries}"}, 413)
        if k > limits.top_k:
            return _reply({"error": f"topk is over the limit of {limits.top_k}"}, 400)
        try:
            found = await self._searcher.find(queries, k)
        except Busy as error:
            return _reply({"error": str(error)}, 503, {"Retry-After": "1"})
        return _reply(
            {"result": found if asked.return_scores else [[h.document for h in hits] for hits in found]}
        )


def _reply(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json"
    )
