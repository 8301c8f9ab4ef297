"""Serves Search-R1's POST /retrieve."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollgym.data.json_rows import load_json
from rollgym.errors import InputError
from rollgym.net import raise_file_limit
from rollgym.retrieval.index import Hit
from rollgym.retrieval.searcher import Busy, Searcher

_BACKLOG = 4096


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    body_bytes: int
    queries: int
    top_k: int
    #: The most that a request may ask for: its queries times its topk.
    passages: int = 100_000
    reply_bytes: int = 128 << 20


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


class _Asked(msgspec.Struct):
    queries: list[str] | None = None
    #: SkyRL's spelling.
    query: str | None = None
    topk: Annotated[int, msgspec.Meta(ge=0)] | None = None
    return_scores: bool = False

    def texts(self) -> list[str]:
        texts = self.queries if self.query is None else [self.query]
        if texts is None or (self.queries and texts != self.queries):
            raise _Refusal(400, "give either `queries`, a list of texts, or `query`")
        return texts


class Service:
    def __init__(self, searcher: Searcher, limits: ServerLimits, top_k: int) -> None:
        """`top_k` is for requests that give none."""
        self._searcher = searcher
        self._limits = limits
        self._top_k = top_k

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
        return _reply({"status": "ok", **about, "index": self._searcher.identity, "limits": self._limits})

    async def _retrieve(self, request: web.Request) -> web.Response:
        try:
            asked = await self._read(request)
            queries = asked.texts()
            k = asked.topk or self._top_k
            self._check_size(len(queries), k)
            found = await self._searcher.find(queries, k)
            return _reply({"result": self._encoded(found, asked.return_scores)})
        except _Refusal as refusal:
            return _reply({"error": refusal.reason}, refusal.status)
        except Busy as error:
            return _reply({"error": str(error)}, 503, {"Retry-After": "1"})

    async def _read(self, request: web.Request) -> _Asked:
        try:
            # Not msgspec's parser, which would refuse a whole batch for one lone surrogate.
            return msgspec.convert(load_json(await request.read()), _Asked, strict=False)
        except web.HTTPRequestEntityTooLarge:
            raise _Refusal(413, f"the body is over the limit of {self._limits.body_bytes} bytes") from None
        except (web.RequestPayloadError, ConnectionError):
            raise _Refusal(400, "the body is cut short or wrongly compressed") from None
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            reason = f"not a JSON object of queries, topk and return_scores: {error!a:.200}"
            raise _Refusal(400, reason) from None

    def _check_size(self, queries: int, k: int) -> None:
        limits = self._limits
        if queries > limits.queries:
            raise _Refusal(413, f"{queries} queries are over the limit of {limits.queries}")
        if k > limits.top_k:
            raise _Refusal(400, f"topk is over the limit of {limits.top_k}")
        if queries * k > limits.passages:
            raise _Refusal(
                413,
                f"{queries} queries of topk {k} are over the limit of {limits.passages} passages; "
                "send fewer at once, or raise --max-passages",
            )

    def _encoded(self, found: list[list[Hit]], with_scores: bool) -> list[msgspec.Raw]:
        """A query at a time, since a few long passages can be asked for thousands of times over."""
        results, size = [], 0
        for hits in found:
            encoded = msgspec.json.encode(hits if with_scores else [hit.document for hit in hits])
            size += len(encoded)
            if size > self._limits.reply_bytes:
                raise _Refusal(
                    413,
                    f"the reply would be over the limit of {self._limits.reply_bytes} bytes; "
                    "send fewer queries at once, or raise --max-reply-mb",
                )
            results.append(msgspec.Raw(encoded))
        return results


def _reply(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json"
    )
