"""Generates on one SGLang server or router, or on several."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from yarl import URL

from rollgym.errors import InputError, RollgymError, ServerError
from rollgym.net import MAX_REPLY_BYTES, HttpClient, Retrier, Transient, parse_url, shown
from rollgym.policies.policy import Generation, LogprobKind, Policy, Request, check_extra_parameters
from rollgym.policies.sglang import vocabulary, wire
from rollgym.policies.sglang.server import MARGIN, NO_TOKENIZER, Server, discover, route, window_for, workers
from rollgym.policies.tokenizer import Tokenizer

PATIENCE = 60.0
_AVOID_SECONDS = 5.0
_ABORT_TIMEOUT = 5.0
_LISTING_SECONDS = 5.0
#: The limit on a reply where `extra` may ask for bulky data, such as every token's routed experts.
_BULKY_REPLY_BYTES = 2**30
#: Fields that the policy sets, and those that would give the model another context than the recorded ids.
_OURS = ("input_ids", "rid", "stream", "return_logprob", "stop", "text", "input_embeds", "session_params")


@dataclass(slots=True)
class _Flight:
    """A generation, across its attempts. `sent` is the running attempt's server and request id."""

    sent: tuple[Server, str] | None = None
    failures: int = 0
    aborted: bool = False
    aborting: asyncio.Task[None] | None = None
    _woken: asyncio.Event | None = None

    def mark_aborted(self) -> None:
        self.aborted = True
        if self._woken:
            self._woken.set()

    async def sleep(self, seconds: float) -> None:
        """Waits between two attempts, or until the generation is aborted."""
        if not self.aborted:
            self._woken = asyncio.Event()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), seconds)


class SGLangPolicy(Policy):
    """An episode stays on one of `urls`, to reuse its cache, and moves if that server dies.

    A request is retried for `patience` seconds, and waits `timeout` seconds for a reply. `api_key`
    defaults to ROLLGYM_API_KEY. `extra` adds fields to each request, `sampling_params` included.
    Those that the stock router drops are refused behind a router, unless `router_forwards` vouches for it.
    """

    scores_candidates = True

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        api_key: str | None = None,
        patience: float = PATIENCE,
        timeout: float = 1800.0,
        extra: Mapping[str, Any] | None = None,
        router_forwards: bool = False,
    ) -> None:
        self._urls = [parse_url(url.strip()) for url in (urls.split(",") if isinstance(urls, str) else urls)]
        if not self._urls:
            raise InputError("no server address was given")
        self.concurrency = 512 * len(self._urls)
        self._new_client = partial(
            HttpClient,
            timeout=timeout,
            api_key=api_key or os.environ.get("ROLLGYM_API_KEY", "").strip(),
            max_reply_bytes=_BULKY_REPLY_BYTES if extra else MAX_REPLY_BYTES,
        )
        self._dropped = frozenset() if router_forwards else wire.ROUTER_DROPS
        self._retrier = Retrier(patience)
        self._extra = dict(extra or {})
        self._extra_names = {*self._extra, *self._extra.get("sampling_params", ())}
        check_extra_parameters(sorted(self._extra_names))
        if taken := self._extra_names.intersection(_OURS):
            raise InputError(f"`extra` cannot set {', '.join(sorted(taken))}, which the engine controls")
        self._clients: tuple[HttpClient, ...] = ()
        self._homes: dict[str, Server] = {}
        self._flights: dict[str, _Flight] = {}
        self._aborts: set[asyncio.Task[None]] = set()

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        # Aborts have a client of their own, so that they never queue behind the requests they are for.
        self._clients = self._http, self._control = self._new_client(), self._new_client(concurrency=32)
        self._listing = asyncio.Lock()
        http = self._control
        self._servers = first, *_ = [await discover(http, url) for url in self._urls]
        tokenizer = tokenizer or await vocabulary.served_tokenizer(first)
        for server in self._servers:
            if server.model != first.model:
                raise InputError(
                    f"{shown(first.url)} serves {first.model}, but {shown(server.url)} serves {server.model}"
                )
            if server.is_router and (lost := self._extra_names & self._dropped):
                raise InputError(
                    f"{shown(server.url)} is a router, which would silently drop {', '.join(sorted(lost))}; "
                    "give its workers' addresses instead"
                )
            await vocabulary.check_tokenizer(http, server, tokenizer)
        self.model = first.model or tokenizer.name
        self.seeded = all(server.deterministic for server in self._servers)
        rows = await asyncio.to_thread(vocabulary.embedding_rows, first)
        self._id_limit = rows or tokenizer.size
        self._window = min((server.window for server in self._servers if server.window), default=None)
        self._stop_hints = lru_cache(64)(partial(wire.stop_hints, tokenizer=tokenizer))
        return tokenizer

    def room(self, length: int) -> int | None:
        if self._window is None:
            return None
        total, prompt = self._window
        return total - length if length <= prompt else 0

    async def generate(self, request: Request) -> Generation:
        request.check_ids(self._id_limit)
        flight = self._flights[request.key] = _Flight()
        try:
            return await self._retrier.run(partial(self._attempt, request, flight), flight.sleep)
        finally:
            self._flights.pop(request.key, None)

    def abort(self, key: str) -> None:
        if flight := self._flights.get(key):
            self._abort(flight)

    def release(self, key: str) -> None:
        if home := self._homes.pop(key, None):
            home.episodes -= 1

    async def aclose(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=2 * _ABORT_TIMEOUT)
        for task in self._aborts:
            task.cancel()
        for client in self._clients:
            await client.aclose()

    async def _attempt(self, request: Request, flight: _Flight) -> Generation:
        if flight.aborted:
            return Generation([], [], "abort")
        server = self._home(request.key)
        seeds = not server.older_than(0, 5, 5)
        body = wire.request_body(request, self._stop_hints(request.stop), self._extra, seeds=seeds)
        # Fresh, since a server may still hold the last one; of fixed length, since aborts match by prefix.
        body["rid"] = os.urandom(16).hex()
        flight.sent = server, body["rid"]
        try:
            return await self._post(server, body, request)
        except Transient:
            # One failure may be a stale connection, and is not worth losing the server's cache for.
            flight.failures += 1
            if flight.failures > 1:
                server.avoid_until = time.monotonic() + _AVOID_SECONDS
                self.release(request.key)
            raise
        except asyncio.CancelledError:
            self._abort(flight)  # else the server notices the closed connection only seconds later
            raise
        finally:
            flight.sent = None

    async def _post(self, server: Server, body: dict[str, Any], request: Request) -> Generation:
        url = server.generate_url
        reply = await self._http.send(url, body, headers={"X-SMG-Routing-Key": request.key})
        if reply.status != 200:
            message = self._http.explain(url, reply)
            if stated := wire.CONTEXT_LENGTH.search(message):
                # The server had not told us its context. The prompt may well fit, with a lower cap.
                self._window = window_for(int(stated[1]) - MARGIN)
                if 0 < (room := self.room(len(request.ids)) or 0) < body["sampling_params"]["max_new_tokens"]:
                    body["sampling_params"]["max_new_tokens"] = room
                    return await self._post(server, body, request)
            if any(phrase in message for phrase in wire.TOO_LONG):
                return Generation([], [], "length")
            raise ServerError(f"{message} ({NO_TOKENIZER})" if "tokenizer" in message.lower() else message)
        try:
            generation = wire.parse_reply(reply.body, len(request.ids), self._logprob_kind(server, request))
            if request.candidates:
                generation = wire.with_candidates(generation, request.candidates)
        except (ServerError, Transient) as error:
            raise type(error)(f"{shown(url)}: {error}") from None
        # A model may sample from rows that pad its embedding beyond the tokenizer's last id.
        self._id_limit = max(self._id_limit, max(generation.ids, default=0) + 1)
        return generation

    def _logprob_kind(self, server: Server, request: Request) -> LogprobKind:
        sampling = request.sampling
        if not wire.RESHAPING.isdisjoint([*self._extra_names, *sampling.extra]):
            return "constrained"
        if not sampling.effective_temperature:
            return "raw"
        # Old servers renormalise over the top-p set.
        return "constrained" if sampling.top_p < 1 and server.older_than(0, 4, 10) else "tempered"

    def _home(self, key: str) -> Server:
        if key not in self._homes:
            now = time.monotonic()
            self._homes[key] = min(self._servers, key=lambda s: (max(s.avoid_until, now), s.episodes))
            self._homes[key].episodes += 1
        return self._homes[key]

    def _abort(self, flight: _Flight) -> None:
        flight.mark_aborted()
        if flight.sent and (flight.aborting is None or flight.aborting.done()):
            task = flight.aborting = asyncio.create_task(self._send_abort(*flight.sent))
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    async def _send_abort(self, server: Server, rid: str) -> None:
        # Best effort: a server also drops a request once it sees that the connection has closed.
        with suppress(Transient, RollgymError):
            # A router has no such route, and does not say which worker took the request.
            targets = await self._workers(server) if server.is_router else [server.url]
            sends = (
                self._control.send(route(url, "abort_request"), {"rid": rid}, timeout=_ABORT_TIMEOUT)
                for url in targets
            )
            await asyncio.gather(*sends, return_exceptions=True)

    async def _workers(self, router: Server) -> list[URL]:
        async with self._listing:
            if time.monotonic() - router.workers[1] > _LISTING_SECONDS:
                router.workers = await workers(self._control, router.url), time.monotonic()
        return router.workers[0]
