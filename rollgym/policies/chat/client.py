"""Sends conversations to a chat API, and copes with the ways in which such APIs differ."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec import UNSET
from yarl import URL

from rollgym.core.task import Message
from rollgym.errors import InputError, ServerError, Unavailable
from rollgym.net import HttpClient, Retrier, Transient, shown
from rollgym.policies.chat import wire
from rollgym.policies.chat.server import discover, route
from rollgym.policies.chat.wire import Completion

_MOST_STOPS = 4
_OURS = frozenset(
    {"model", "messages", "stream", "n", "stop", "seed", "max_tokens", "max_completion_tokens"}
    | {"temperature", "top_p", "top_k", "tools", "chat_template_kwargs"}
)


@dataclass(frozen=True)
class ChatSettings:
    url: URL
    model: str | None
    api_key: str | None = field(repr=False)
    patience: float
    timeout: float
    extra: dict[str, Any]

    def __post_init__(self) -> None:
        if taken := sorted(_OURS.intersection(self.extra)):
            raise InputError(f"`extra` cannot set {', '.join(taken)}, which rollgym controls")
        if self.url.path.rstrip("/").endswith("/completions"):
            raise InputError(f"{shown(self.url)} is a route; give the API's base, which usually ends in /v1")


class ChatRequest(NamedTuple):
    messages: Sequence[Message]
    #: Further fields of the body. The client's `extra` goes over these.
    fields: dict[str, Any]
    max_tokens: int | None = None
    #: A hint. The caller must cut the reply at the first of these itself.
    stop: tuple[str, ...] = ()


class _ContextFull(Exception):
    pass


class ChatClient:
    """Stops are sent only to a server that says which one matched.

    Any other takes the stop string off and reports "stop", just as it does when the model ends its turn
    with the tag still open. Its replies run on instead, so a tag that was closed is there to see.
    """

    #: How many episodes at once, by default. Rate limits come long before the client's own.
    concurrency = 32

    def __init__(self, settings: ChatSettings) -> None:
        self.settings = settings
        self.model = settings.model or ""
        self._url = route(settings.url, "chat/completions")
        self._retrier = Retrier(settings.patience)
        self._limit_field = "max_tokens"
        self._http: HttpClient | None = None

    async def start(self) -> None:
        settings = self.settings
        key = settings.api_key
        if key is None:
            key = os.environ.get("ROLLGYM_API_KEY", "").strip()
        self._http = HttpClient(timeout=settings.timeout, api_key=key)
        self.server = await discover(self._http, settings.url, settings.model, settings.patience)
        self.model = self.server.model
        self._sends_stops = self.server.is_extended and not self.server.parses_thoughts

    async def aclose(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.aclose()

    async def complete(self, request: ChatRequest) -> Completion | None:
        """The reply, or None if the conversation no longer fits the model's context."""
        try:
            completion = await self._retrier.run(partial(self._attempt, request, request.max_tokens))
        except _ContextFull:
            if request.max_tokens is None:
                return None
            # The prompt may fit, with less room than was asked for. Without a limit, it gets that room.
            try:
                completion = await self._retrier.run(partial(self._attempt, request, None))
            except _ContextFull:
                return None
        used = completion.usage.completion_tokens if completion.usage else 0
        if request.max_tokens is not None and used > request.max_tokens:
            raise ServerError(
                f"{shown(self._url)} wrote {used} tokens, though the limit was {request.max_tokens}"
            )
        return completion

    async def _attempt(self, request: ChatRequest, max_tokens: int | None) -> Completion:
        if (http := self._http) is None:
            raise RuntimeError("the chat model is not open; use it in `async with`")
        body = request.fields | self.settings.extra
        body |= {"model": self.model, "messages": wire.encode_messages(request.messages)}
        if max_tokens is not None:
            body[self._limit_field] = max_tokens
        if stops := request.stop[:_MOST_STOPS] if self._sends_stops else ():
            body["stop"] = stops

        reply = await http.send(self._url, body)
        if reply.status != 200:
            self._adapt_or_raise(reply.status, http.explain(self._url, reply), body)
            return await self._attempt(request, max_tokens)
        if (completion := wire.parse_reply(reply.body, stops)) is None:
            raise Transient(http.explain(self._url, reply))

        # A stop would end a thought that only quotes the tag, and a chat API cannot go on from there.
        if completion.thought or completion.matched is UNSET:
            self._sends_stops = False
        in_thought = completion.thought and completion.text == completion.matched
        if stops and (in_thought or (completion.matched is UNSET and completion.finish == "stop")):
            return await self._attempt(request, max_tokens)
        return completion

    def _adapt_or_raise(self, status: int, refusal: str, body: dict[str, Any]) -> None:
        """Returns if the request can be put in another way, which means the same."""
        if status in (401, 403):
            raise ServerError(f"{refusal}. The API's key comes from ROLLGYM_API_KEY.")
        if status == 413 or wire.CONTEXT_FULL.search(refusal):
            raise _ContextFull
        if wire.FILTERED.search(refusal):
            raise Unavailable(refusal)
        if "max_tokens" in body and "max_completion_tokens" in refusal:
            self._limit_field = "max_completion_tokens"
        elif "stop" in body and "stop" in refusal.rpartition(" answered ")[2].lower():
            self._sends_stops = False
        else:
            raise ServerError(refusal)
