"""Generates on one SGLang server or router, or on several."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.secrets.hiding import remember
from rollgym.core.settings import check_extra_parameters
from rollgym.errors import InputError, ServerError
from rollgym.net import MAX_REPLY_BYTES, HttpClient, Transient, shown
from rollgym.policies import refusals
from rollgym.policies.policy import Generation, LogprobKind, Policy, Request, check_ids
from rollgym.policies.precision import coarsest
from rollgym.policies.served import vocabulary
from rollgym.policies.served.asking import policy_key, served_identity
from rollgym.policies.served.caches import for_scheduling
from rollgym.policies.served.fleet import PATIENCE, Fleet, PendingGeneration, parse_urls
from rollgym.policies.sglang import wire
from rollgym.policies.sglang.aborts import Aborter
from rollgym.policies.sglang.caches import size_behind
from rollgym.policies.sglang.identity import ModelCheck
from rollgym.policies.sglang.server import (
    NO_TOKENIZER,
    SGLangServer,
    Window,
    blames_prompt,
    discover,
    stated_window,
)
from rollgym.policies.sglang.wire import EncodedContexts
from rollgym.policies.tokenizer import Tokenizer

#: The limit on a reply where `extra` may ask for bulky data, such as every token's routed experts.
_BULKY_REPLY_BYTES = 2**30
#: Fields that the policy sets, and those that would give the model another context than the recorded ids.
_OURS = ("input_ids", "rid", "stream", "return_logprob", "stop", "text", "input_embeds", "session_params")


class SGLangPolicy(Policy):
    """Samples from one or more SGLang servers, or from their router.

    An episode stays on one of `urls`, to reuse its cache, and moves if that server dies.

    A request is retried for `patience` seconds, and each try has `timeout` seconds in all. `api_key` is sent
    as a bearer token, and goes into no file or message. It defaults to ROLLGYM_API_KEY, and "" sends none.

    `extra` adds fields to each request, `sampling_params` included. It cannot set what the engine controls,
    such as `stop`, `stream` or the prompt. Fields that the stock routers drop are refused behind one, unless
    `router_forwards` is set. A reply may hold 64 MiB, or 1 GiB with an `extra`, which may ask for bulky data.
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
        self._urls = parse_urls(urls)
        self.concurrency = 512 * len(self._urls)
        self._new_client = partial(
            HttpClient,
            timeout=timeout,
            **policy_key(api_key),
            max_reply_bytes=_BULKY_REPLY_BYTES if extra else MAX_REPLY_BYTES,
        )
        self._router_forwards = router_forwards
        self._fleet: Fleet[SGLangServer] = Fleet(patience)
        self._extra = dict(extra or {})
        remember(self._extra)
        self._extra_names = {*self._extra, *self._extra.get("sampling_params", ())}
        check_extra_parameters(sorted(self._extra_names))
        if taken := self._extra_names.intersection(_OURS):
            raise InputError(f"`extra` cannot set {', '.join(sorted(taken))}, which the engine controls")
        self._clients: tuple[HttpClient, ...] = ()
        self._contexts = EncodedContexts()
        self._window: Window | None = None
        self._checks: dict[SGLangServer, ModelCheck] = {}
        #: Those of the episodes that were rerouted. Any other's is its own key.
        self._routing_keys: dict[str, str] = {}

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
        self._fleet.use(self._servers)
        self._checks = {server: ModelCheck(control, server) for server in self._servers}
        self.model = first.model or tokenizer.name
        self.seeded = all(server.deterministic for server in self._servers)
        self.has_grammar = all(server.has_grammar for server in self._servers)
        config = await asyncio.to_thread(vocabulary.model_config, first)
        self.precision = coarsest(server.precision(config) for server in self._servers)
        self._id_limit = vocabulary.embedding_rows(config) or tokenizer.size
        self._stop_hints = lru_cache(64)(partial(wire.stop_hints, tokenizer=tokenizer))
        return tokenizer

    def depends_on(self) -> Mapping[str, Any]:
        return served_identity(self._urls, self.model) | {"extra": self._extra}

    def room(self, length: int) -> int | None:
        return None if self._window is None else self._window.room(length)

    async def generate(self, request: Request) -> Generation:
        ids = self._contexts.encode(request.key, request.ids, self._id_limit)
        if request.candidates:
            check_ids(request.candidates, self._id_limit)
        return await self._fleet.generate(request.key, partial(self._attempt, request, ids))

    async def cache_sizes(self) -> Sequence[int | None]:
        _, control = self._clients
        return for_scheduling(
            await gather_or_cancel(size_behind(control, server) for server in self._servers)
        )

    def place(self, key: str, server: int) -> None:
        self._fleet.place(key, server)

    def reroute(self, key: str) -> bool:
        if is_routed := any(server.is_router for server in self._servers):
            self._routing_keys[key] = f"{key}-{os.urandom(4).hex()}"
        return is_routed

    def abort(self, key: str) -> None:
        self._fleet.abort(key)

    def release(self, key: str) -> None:
        self._fleet.release(key)
        self._contexts.release(key)
        self._routing_keys.pop(key, None)

    async def aclose(self) -> None:
        if self._clients:
            await self._aborter.aclose()
        for check in self._checks.values():
            check.cancel()
        for client in self._clients:
            await client.aclose()

    async def _attempt(
        self, request: Request, ids: wire.EncodedIds, server: SGLangServer, pending: PendingGeneration
    ) -> Generation:
        if pending.failures:
            # It may have restarted with a smaller vocabulary, which our ids would kill.
            await self._checks[server].confirm(self._http.connections, afresh=True)
        if pending.aborted:
            return Generation([], [], "abort")
        body = self._body(server, request, ids)
        pending.interrupt = partial(self._aborter.send, server, body["rid"])
        return await self._post(server, body, request)

    def _body(self, server: SGLangServer, request: Request, ids: wire.EncodedIds) -> dict[str, Any]:
        self._check_forwarded(server, request.sampling.extra)
        # From SGLang 1 on, one seed moves a whole batch to a slower sampler. A deterministic server
        # always gets one, since it would give every sample the same.
        seeded = request.seed_required or bool(server.deterministic)
        body = wire.request_body(request, ids, self._stop_hints(request.stop), self._extra, seeded=seeded)
        # Fresh, since a server may still hold the last one; of fixed length, since aborts match by prefix.
        body["rid"] = os.urandom(16).hex()
        return body

    async def _post(self, server: SGLangServer, body: dict[str, Any], request: Request) -> Generation:
        url = server.generate_url
        headers = {"X-SMG-Routing-Key": self._routing_keys.get(request.key, request.key)}
        reply = await refusals.post(self._http, url, body, headers=headers)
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
            generation = wire.parse_reply(reply.body, len(request.ids), self._logprob_kind(request))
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

    def _check_forwarded(self, server: SGLangServer, names: Iterable[str]) -> None:
        if not self._router_forwards and (lost := server.drops.intersection(names)):
            raise InputError(
                f"{shown(server.url)} is a router, which would silently drop {', '.join(sorted(lost))}; "
                "give its workers' addresses instead"
            )

    def _logprob_kind(self, request: Request) -> LogprobKind:
        sampling = request.sampling
        if request.json_schema is not None or not wire.RESHAPING.isdisjoint(
            [*self._extra_names, *sampling.extra]
        ):
            return "constrained"
        return "tempered" if sampling.effective_temperature else "raw"
