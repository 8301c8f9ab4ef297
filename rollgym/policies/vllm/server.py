"""Finds out at start-up what a vLLM server serves."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from yarl import URL

from rollgym.errors import InputError
from rollgym.net import HttpClient, Transient, shown
from rollgym.policies.precision import is_quantised_cache, precision_named
from rollgym.policies.served.asking import first_answer, json_object, route

_TIMEOUT = 20.0


@dataclass(frozen=True)
class Server:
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


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


async def discover(http: HttpClient, url: URL, name: str | None) -> Server:
    """`name` may be None if the server has one model, under however many names."""
    url = url.with_path(url.path.rstrip("/").removesuffix("/v1"), keep_query=True)
    _, listing = await first_answer(http, [route(url, "v1/models")], kind="vLLM")
    try:
        cards = msgspec.convert(listing.get("data", []), list[_Card])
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
    return Server(url, card.id, card.root or card.id, base.root or base.id, base.max_model_len)


async def ask_settings(http: HttpClient, server: Server) -> VLLMSettings:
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
