"""Finds out at start-up what is behind a chat API's address."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from rollgym.errors import InputError, Unavailable
from rollgym.net import HttpClient, HttpReply, Retrier, Transient, Unreachable, shown

_TIMEOUT = 20.0
#: Short, since a wrong address is likelier at start-up than an outage.
_START_UP_PATIENCE = 5.0


class ChatServer(NamedTuple):
    model: str
    #: SGLang or vLLM. They name the stop string that matched, and take `top_k` and template arguments.
    is_extended: bool = False
    #: False if it is known to leave tool calls in the text.
    parses_calls: bool = True
    #: True if it is known to take thoughts out of the text.
    parses_thoughts: bool = False
    #: How many tokens the model's context holds, if the API lists that.
    window: int | None = None
    #: The folder or hub name of the weights behind the model's name, if the server tells.
    served_model: str | None = None


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: Any = None
    # The context's size, as SGLang and vLLM, OpenRouter, Groq and Mistral name it.
    max_model_len: Any = None
    context_length: Any = None
    context_window: Any = None
    max_context_length: Any = None

    @property
    def window(self) -> int | None:
        sizes = self.max_model_len, self.context_length, self.context_window, self.max_context_length
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class _Cards(msgspec.Struct):
    data: list[_Card]


def route(base: URL, path: str) -> URL:
    return base.with_path(f"{base.path.rstrip('/')}/{path}", keep_query=True)


async def discover(http: HttpClient, base: URL, model: str | None, patience: float) -> ChatServer:
    """Reads /models, which costs nothing. An API may lack it, if the model is named."""
    cards = await _list_models(http, base, patience, needed=model is None)
    names = [card.id for card in cards]
    if model is None and len(names) != 1:
        listed = ", ".join(names[:5]) or "no models (an API's address usually ends in /v1)"
        more = " and more" if len(names) > 5 else ""
        raise InputError(f"{shown(base)} lists {listed}{more}; name the model with --model")
    model = model or names[0]
    owners = {card.owned_by for card in cards}
    if owners not in ({"sglang"}, {"vllm"}):
        # Others take names that they do not list.
        return ChatServer(model, window=next((card.window for card in cards if card.id == model), None))
    # SGLang would answer to any name. It writes an adapter's after its model's, with a colon between.
    if model not in names and not set(model.split(":")).issubset(names):
        raise InputError(f"{shown(base)} serves {', '.join(names)}, not {model}")
    settings = await _sglang_settings(http, base) if owners == {"sglang"} else {}
    listed_window = next(filter(None, (card.window for card in cards)), None)  # an adapter has its model's
    return ChatServer(
        model,
        is_extended=True,
        parses_calls=settings.get("tool_call_parser", "unknown") is not None,
        parses_thoughts=bool(settings.get("reasoning_parser")),
        window=settings.get("max_req_input_len") or listed_window,  # its cache may hold less
        served_model=settings.get("model_path")
        or next((str(card.root) for card in cards if card.id == model and card.root), None),
    )


async def _list_models(http: HttpClient, base: URL, patience: float, *, needed: bool) -> list[_Card]:
    url = route(base, "models")

    async def attempt() -> HttpReply | None:
        try:
            return await http.send(url, timeout=_TIMEOUT)
        except Unreachable:
            raise
        except Transient as error:
            if needed or error.retry_after:
                raise
            return None  # some gateways answer a route that they lack with 5xx

    try:
        reply = await Retrier(min(patience, _START_UP_PATIENCE), quiet=True).run(attempt)
    except Unavailable as error:
        raise InputError(f"cannot reach the chat API: {error}") from None
    if reply is None:
        return []
    # A key may be allowed to chat and not to list.
    if reply.status in (401, 403) and needed:
        raise InputError(f"{http.explain(url, reply)}. Put the API's key in {http.key_name}.")
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(reply.body, type=_Cards).data
    return []


async def _sglang_settings(http: HttpClient, base: URL) -> dict[str, Any]:
    url = base.with_path(f"{base.path.rstrip('/').removesuffix('/v1')}/server_info", keep_query=True)
    with suppress(Unavailable, msgspec.DecodeError, UnicodeError):
        reply = await Retrier(0, quiet=True).run(partial(http.send, url, timeout=_TIMEOUT))
        return msgspec.json.decode(reply.body, type=dict)
    return {}
