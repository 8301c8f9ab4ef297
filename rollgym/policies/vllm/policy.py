"""Generates on one vLLM server, or on several."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import replace
from yarl import URL

from rollgym.concurrency.cancelling import cancel_all, gather_or_cancel
from rollgym.core.secrets.hiding import remember
from rollgym.errors import InputError, ServerError
from rollgym.net import HttpClient, Transient, shown
from rollgym.policies import refusals
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.policies.precision import coarsest, is_quantised_cache, precision_named
from rollgym.policies.served import vocabulary
from rollgym.policies.served.asking import first_answer, json_object, policy_key, route, served_identity
from rollgym.policies.served.caches import for_scheduling
from rollgym.policies.served.fleet import PATIENCE, Fleet, PendingGeneration, parse_urls
from rollgym.policies.tokenizer import Tokenizer
from rollgym.policies.vllm import wire
from rollgym.policies.vllm.caches import cache_size

_MODES: tuple[wire.LogprobsMode, ...] = get_args(wire.LogprobsMode)
_CONTEXT = re.compile(r"(?:maximum context length is |maximum model length of |max_model_len=)(\d+)")
_TIMEOUT = 20.0


@dataclass(frozen=True)
class VLLMServer:
    #: Without /v1.
    url: URL
    #: What requests call the model.
    name: str
    #: The folder or hub name of the weights, and that of the tokenizer. They differ for an adapter.
    model: str
    tokenizer: str
    context: int | None


class VLLMSettings(NamedTuple):
    """How a server was started. What it would not tell is None."""

    precision: str | None = None
    logprobs_mode: str | None = None


class _VLLMCard(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


async def discover(http: HttpClient, url: URL, name: str | None) -> VLLMServer:
    """`name` may be None if the server has one model, under however many names."""
    url = url.with_path(url.path.rstrip("/").removesuffix("/v1"), keep_query=True)
    _, listing = await first_answer(http, [route(url, "v1/models")], kind="vLLM")
    try:
        cards = msgspec.convert(listing.get("data", []), list[_VLLMCard])
    except msgspec.ValidationError as error:
        raise InputError(f"{shown(url)} is no vLLM server: {error}") from None
    if not cards:
        raise InputError(f"{shown(url)} lists no model under /v1/models. Is it a vLLM server?")
    if cards[0].owned_by == "sglang":
        raise InputError(f"{shown(url)} is an SGLang server; give its address without vllm:")
    by_name = {card.id: card for card in cards}
    if name is None and len({card.root or card.id for card in cards}) == 1:
        name = cards[0].id
    if name not in by_name:
        raise InputError(f"{shown(url)} serves {', '.join(by_name)}; name one of them with --model")
    card = by_name[name]
    base = by_name.get(card.parent or "", card)
    return VLLMServer(url, card.id, card.root or card.id, base.root or base.id, base.max_model_len)


async def ask_settings(http: HttpClient, server: VLLMServer) -> VLLMSettings:
    """vLLM tells them only if it was started with VLLM_SERVER_DEV_MODE=1."""
    url = route(server.url, "server_info").update_query(config_format="json")
    try:
        info = json_object(await http.send(url, timeout=_TIMEOUT))
    except Transient:
        return VLLMSettings()
    match info.get("vllm_config"):
        case {"model_config": dict(model), "cache_config": dict(cache)}:
            quantises = model.get("quantization") or is_quantised_cache(cache.get("cache_dtype"))
            precision = None if quantises else precision_named(model.get("dtype"))
            return VLLMSettings(precision, model.get("logprobs_mode"))
    return VLLMSettings()


class VLLMPolicy(Policy):
    """Samples from one or more vLLM servers, exact to the token.

    An episode stays on one of `urls`, to reuse its cache, and moves if that server dies.

    `model` chooses among a server's models and adapters. `api_key`, `patience` and `timeout` are as for
    `SGLangPolicy`, and `extra` adds fields to each request. `logprobs_mode` is the server's
    --logprobs-mode. Unset, it is what the server announces, which it does only in dev mode, or else raw.

    vLLM ignores a field that it does not know, so `extra` and `Sampling(extra=...)` take only `min_p`, the
    three penalties, `min_tokens`, `logit_bias`, `allowed_token_ids`, `structured_outputs`, `response_format`,
    `ignore_eos`, `stop_token_ids`, `priority`, `cache_salt` and `vllm_xargs`.
    """

    has_grammar = True

    def __init__(
        self,
        urls: str | Sequence[str],
        model: str | None = None,
        *,
        api_key: str | None = None,
        patience: float = PATIENCE,
        timeout: float = 1800.0,
        extra: Mapping[str, Any] | None = None,
        logprobs_mode: wire.LogprobsMode | None = None,
    ) -> None:
        if logprobs_mode not in (None, *_MODES):
            raise InputError(f"logprobs_mode is {' or '.join(_MODES)}, not {logprobs_mode!r}")
        self._urls, self._name, self._given_mode = parse_urls(urls), model, logprobs_mode
        self.concurrency = 512 * len(self._urls)
        self._api_key, self._timeout, self._extra = api_key, timeout, dict(extra or {})
        remember(self._extra)
        wire.check_extra(self._extra)
        self._fleet: Fleet[VLLMServer] = Fleet(patience)
        self._context: int | None = None
        self._client: HttpClient | None = None

    async def start(self, tokenizer: Tokenizer | None) -> Tokenizer:
        http = self._client = HttpClient(timeout=self._timeout, **policy_key(self._api_key))
        servers = self._servers = [await discover(http, url, self._name) for url in self._urls]
        first = servers[0]
        tokenizer = tokenizer or await vocabulary.served_tokenizer(first)
        for server in servers:
            if server.model != first.model:
                raise InputError(
                    f"{shown(first.url)} serves {first.model}, but {shown(server.url)} serves {server.model}"
                )
            await vocabulary.check_tokenizer(http, server, tokenizer)
        self.model = first.model
        settings = {server: await ask_settings(http, server) for server in servers}
        self.precision = coarsest(told.precision for told in settings.values())
        self._modes = {server: self._mode_of(server, told) for server, told in settings.items()}
        self._context = min((server.context for server in servers if server.context), default=None)
        self._fleet.use(servers)
        return tokenizer

    def depends_on(self) -> Mapping[str, Any]:
        return served_identity(self._urls, self.model) | {"extra": self._extra}

    def room(self, length: int) -> int | None:
        return None if self._context is None else max(0, self._context - length)

    async def generate(self, request: Request) -> Generation:
        wire.check_extra(request.sampling.extra)
        if request.candidates:
            raise InputError("the vLLM policy cannot score candidates")
        return await self._fleet.generate(request.key, partial(self._attempt, request))

    async def cache_sizes(self) -> Sequence[int | None]:
        assert self._client is not None
        return for_scheduling(
            await gather_or_cancel(cache_size(self._client, one.url) for one in self._servers)
        )

    def place(self, key: str, server: int) -> None:
        self._fleet.place(key, server)

    def abort(self, key: str) -> None:
        self._fleet.abort(key)

    def release(self, key: str) -> None:
        self._fleet.release(key)

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _mode_of(self, server: VLLMServer, settings: VLLMSettings) -> wire.LogprobsMode:
        given, told = self._given_mode, settings.logprobs_mode
        runs_with = f"{shown(server.url)} runs with --logprobs-mode {told}"
        if told is None:
            return given or "raw_logprobs"
        if told not in _MODES:
            raise InputError(f"{runs_with}, so it returns logits; start it with raw_logprobs")
        if given not in (None, told):
            raise InputError(f"{runs_with}, not {given}; leave logprobs_mode unset")
        return told

    async def _attempt(self, request: Request, server: VLLMServer, pending: PendingGeneration) -> Generation:
        """A plain vLLM server has no route for aborts. It ends a request whose connection is closed."""
        posting = asyncio.create_task(self._post(server, request))
        pending.interrupt = posting.cancel
        try:
            await asyncio.wait([posting])
            return Generation([], [], "abort") if posting.cancelled() else posting.result()
        finally:
            await cancel_all([posting])

    async def _post(self, server: VLLMServer, request: Request) -> Generation:
        if (http := self._client) is None:
            raise RuntimeError("the policy has not been started")
        url = route(server.url, "v1/completions")
        reply = await refusals.post(http, url, wire.request_body(request, server.name, self._extra))
        if reply.status != 200:
            room = self._room_after(http.explain(url, reply), request)
            if not room:
                return Generation([], [], "length")
            return await self._post(server, replace(request, max_tokens=room))
        kind = wire.logprob_kind(request, self._extra, self._modes[server])
        try:
            generation = wire.parse_reply(reply.body, request.ids, kind)
        except (ServerError, Transient) as error:
            raise type(error)(f"{shown(url)}: {error}") from None
        # It lowers a request to its own cap on new tokens, such as that of --override-generation-config.
        short = generation.finish == "length" and len(generation.ids) < request.max_tokens
        if short and self.room(len(request.ids) + len(generation.ids)):
            return replace(generation, capped=True)
        return generation

    def _room_after(self, refusal: str, request: Request) -> int:
        """The room that a refusal leaves. One that a full context does not explain is an error."""
        stated = _CONTEXT.search(refusal)
        if stated is None or len(request.ids) + request.max_tokens <= int(stated[1]):
            raise ServerError(refusal)
        self._context = int(stated[1])
        return max(0, self._context - len(request.ids))
