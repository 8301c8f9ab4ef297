"""Generates on one SGLang server or router, or on several."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from rollgym.errors import InputError, ServerError
from rollgym.net import MAX_REPLY_BYTES, HttpClient, Retrier, Transient, parse_url, shown
from rollgym.policies.policy import (
    Generation,
    LogprobKind,
    Policy,
    Request,
    check_extra_parameters,
    check_ids,
)
from rollgym.policies.sglang import vocabulary, wire
from rollgym.policies.sglang.aborts import Aborter
from rollgym.policies.sglang.contexts import EncodedContexts
from rollgym.policies.sglang.identity import ModelCheck
from rollgym.policies.sglang.server import NO_TOKENIZER, Server, discover
from rollgym.policies.sglang.window import Window, blames_prompt, stated_window
from rollgym.policies.tokenizer import Tokenizer

PATIENCE = 60.0
_AVOID_SECONDS = 5.0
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

    A request is retried for `patience` seconds, and each try has `timeout` seconds in all. `api_key`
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
        self._router_forwards = router_forwards
        self._retrier = Retrier(patience)
        self._extra = dict(extra or {})
        self._extra_names = {*self._extra, *self._extra.get("sampling_params", ())}
        check_extra_parameters(sorted(self._extra_names))
        if taken := self._extra_names.intersection(_OURS):
            raise InputError(f"`extra` cannot set {', '.join(sorted(taken))}, which the engine controls")
        self._clients: tuple[HttpClient, ...] = ()
        self._homes: dict[str, Server] = {}
        self._flights: dict[str, _Flight] = {}
        self._contexts = EncodedContexts()
        self._window: Window | None = None
        self._checks: dict[Server, ModelCheck] = {}

    @property
    def borrows_ids(self) -> bool:  # type: ignore[override]
        # A subclass or a wrapped `generate` may keep its requests.
        return type(self) is SGLangPolicy and "generate" not in vars(self)

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        # Aborts and checks have a client of their own, so that they never queue behind generations.
        self._http, control = self._clients = self._new_client(), self._new_client(concurrency=32)
        self._aborter = Aborter(control)
        self._servers = [await discover(control, url) for url in self._urls]
        first = self._servers[0]
        tokenizer = tokenizer or await vocabulary.served_tokenizer(first)
        self._window = None
        for server in self._servers:
            if server.model != first.model:
                raise InputError(
                    f"{shown(first.url)} serves {first.model}, but {shown(server.url)} serves {server.model}"
                )
            self._check_forwarded(server, self._extra_names)
            await vocabulary.check_tokenizer(control, server, tokenizer)
            if server.window:
                self._window = server.window.within(self._window)
        self._checks = {server: ModelCheck(control, server) for server in self._servers}
        self.model = first.model or tokenizer.name
        self.seeded = all(server.deterministic for server in self._servers)
        rows = await asyncio.to_thread(vocabulary.embedding_rows, first)
        self._id_limit = rows or tokenizer.size
        self._stop_hints = lru_cache(64)(partial(wire.stop_hints, tokenizer=tokenizer))
        return tokenizer

    def room(self, length: int) -> int | None:
        return None if self._window is None else self._window.room(length)

    async def generate(self, request: Request) -> Generation:
        ids = self._contexts.encode(request.key, request.ids, self._id_limit)
        if request.candidates:
            check_ids(request.candidates, self._id_limit)
        flight = self._flights[request.key] = _Flight()
        try:
            return await self._retrier.run(partial(self._attempt, request, ids, flight), flight.sleep)
        finally:
            self._flights.pop(request.key, None)

    def abort(self, key: str) -> None:
        if flight := self._flights.get(key):
            self._abort(flight)

    def release(self, key: str) -> None:
        self._leave_home(key)
        self._contexts.release(key)

    async def aclose(self) -> None:
        if self._clients:
            await self._aborter.aclose()
        for check in self._checks.values():
            check.cancel()
        for client in self._clients:
            await client.aclose()

    async def _attempt(self, request: Request, ids: bytes, flight: _Flight) -> Generation:
        server = self._home(request.key)
        try:
            if flight.failures and not flight.aborted:
                # It may have restarted with a smaller vocabulary, which our ids would kill.
                await self._checks[server].confirm(self._http.connections, afresh=True)
            if flight.aborted:
                return Generation([], [], "abort")
            body = self._body(server, request, ids)
            flight.sent = server, body["rid"]
            return await self._post(server, body, request)
        except Transient:
            # One failure may be a stale connection, and is not worth losing the server's cache for.
            flight.failures += 1
            if flight.failures > 1:
                server.avoid_until = time.monotonic() + _AVOID_SECONDS
                self._leave_home(request.key)
            raise
        except asyncio.CancelledError:
            self._abort(flight)  # else the server notices the closed connection only seconds later
            raise
        finally:
            flight.sent = None

    def _body(self, server: Server, request: Request, ids: bytes) -> dict[str, Any]:
        self._check_forwarded(server, request.sampling.extra)
        # From SGLang 1 on, one seed moves a whole batch to a slower sampler. A deterministic server
        # always gets one, since it would give every sample the same.
        seeded = (request.seed_required or bool(server.deterministic)) and not server.older_than(0, 5, 5)
        body = wire.request_body(request, ids, self._stop_hints(request.stop), self._extra, seeded=seeded)
        # Fresh, since a server may still hold the last one; of fixed length, since aborts match by prefix.
        body["rid"] = os.urandom(16).hex()
        return body

    async def _post(self, server: Server, body: dict[str, Any], request: Request) -> Generation:
        url = server.generate_url
        reply = await self._http.send(url, body, headers={"X-SMG-Routing-Key": request.key})
        await self._checks[server].confirm(self._http.connections)
        if reply.status != 200:
            parameters = body["sampling_params"]
            room = self._room_after(
                self._http.explain(url, reply), len(request.ids), parameters["max_new_tokens"]
            )
            if not room:
                return Generation([], [], "length")
            parameters["max_new_tokens"] = room
            return await self._post(server, body, request)
        try:
            generation = wire.parse_reply(reply.body, len(request.ids), self._logprob_kind(server, request))
            if request.candidates:
                generation = wire.with_candidates(generation, request.candidates)
        except (ServerError, Transient) as error:
            raise type(error)(f"{shown(url)}: {error}") from None
        # A model may sample from rows that pad its embedding beyond the tokenizer's last id.
        self._id_limit = max(self._id_limit, max(generation.ids, default=0) + 1)
        return generation

    def _room_after(self, refusal: str, sent: int, asked: int) -> int:
        """The room that a refusal leaves. One that a full context does not explain is an error."""
        window = stated_window(refusal, sent)
        if window and window.room(sent) < asked:
            self._window = window.within(self._window)
            return window.room(sent)
        if blames_prompt(refusal) and not self.room(sent):
            return 0
        raise ServerError(f"{refusal} ({NO_TOKENIZER})" if "tokenizer" in refusal.lower() else refusal)

    def _check_forwarded(self, server: Server, names: Iterable[str]) -> None:
        if not self._router_forwards and (lost := server.drops.intersection(names)):
            raise InputError(
                f"{shown(server.url)} is a router, which would silently drop {', '.join(sorted(lost))}; "
                "give its workers' addresses instead"
            )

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

    def _leave_home(self, key: str) -> None:
        if home := self._homes.pop(key, None):
            home.episodes -= 1

    def _abort(self, flight: _Flight) -> None:
        flight.mark_aborted()
        if flight.sent and (flight.aborting is None or flight.aborting.done()):
            flight.aborting = self._aborter.send(*flight.sent)
