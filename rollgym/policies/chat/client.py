"""Sends conversations to a chat API, and copes with the ways in which such APIs differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec import UNSET
from yarl import URL

from rollgym.core.secrets.hiding import remember
from rollgym.core.task import Message
from rollgym.errors import InputError, Refused, ServerError
from rollgym.net import HttpClient, Retrier, Transient, shown
from rollgym.policies.chat import wire
from rollgym.policies.chat.server import discover, route
from rollgym.policies.chat.wire import Completion
from rollgym.policies.refusals import Refusal, RefusalCause, raise_if_refused
from rollgym.policies.served.asking import Key, policy_key, served_identity

_MOST_STOPS = 4
#: Servers keep a few tokens of the context to themselves.
_RESERVED_TOKENS = 16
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
        remember(self)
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
    #: The thoughts of the model's earlier turns, by their places in `messages`. Some APIs want them back.
    thoughts: Mapping[int, str] = {}


class ChatClient:
    """Stops are sent only to a server that says which one matched.

    Any other takes the stop string off and reports "stop", just as it does when the model ends its turn
    with the tag still open. Its replies run on instead, so a tag that was closed is there to see.
    """

    #: How many episodes at once, by default. Rate limits come long before the client's own.
    concurrency = 32

    def __init__(self, settings: ChatSettings, *, is_policy: bool = False) -> None:
        self.settings, self._is_policy = settings, is_policy
        self.model = settings.model or ""
        self._url = route(settings.url, "chat/completions")
        self._retrier = Retrier(settings.patience)
        self._limit_field = "max_tokens"
        self._returns_thoughts = False
        self._has_answered = False
        self._http: HttpClient | None = None

    async def start(self) -> None:
        settings = self.settings
        if self._is_policy:
            key = policy_key(settings.api_key)
        else:
            key = Key(api_key=settings.api_key or "", key_name="the `api_key` of its ChatModel")
        self._http = HttpClient(timeout=settings.timeout, **key)
        self.server = await discover(self._http, settings.url, settings.model, settings.patience)
        self.model = self.server.model
        self._sends_stops = self.server.is_extended and not self.server.parses_thoughts

    def depends_on(self) -> Mapping[str, Any]:
        """As for a `Policy`. A server may keep a model's name while it loads another."""
        behind = self.server.served_model
        return served_identity([self.settings.url], behind) | {
            "served_model": behind,
            "extra": self.settings.extra,
        }

    async def aclose(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.aclose()

    async def complete(self, request: ChatRequest) -> Completion | None:
        """The reply, or None if the conversation no longer fits the model's context."""
        crowded = False
        completion = await self._retrier.run(partial(self._attempt, request))
        if completion is None and request.max_tokens is not None:
            # The prompt may fit, with less room than was asked for. Without a limit, it gets that room.
            crowded = True
            completion = await self._retrier.run(partial(self._attempt, request._replace(max_tokens=None)))
        if completion is None:
            return None

        usage = completion.usage
        used = usage.completion_tokens - completion.counted_apart if usage else 0
        if request.max_tokens is not None and used > request.max_tokens:
            raise ServerError(
                f"{shown(self._url)} wrote {used} tokens, though the limit was {request.max_tokens}"
            )
        # "length" also stands for the end of the context, and for a limit of the API's own.
        if usage and self.server.window:
            crowded = usage.prompt_tokens + usage.completion_tokens >= self.server.window - _RESERVED_TOKENS
        at_limit = usage and request.max_tokens and usage.completion_tokens >= request.max_tokens
        if completion.finish == "length" and crowded and not at_limit:
            return completion._replace(finish="context")
        return completion

    async def _attempt(self, request: ChatRequest) -> Completion | None:
        if (http := self._http) is None:
            raise RuntimeError("the chat model is not open; use it in `async with`")
        body = request.fields | self.settings.extra
        messages = request.messages
        if self._returns_thoughts:
            messages = wire.with_thoughts(messages, request.thoughts)
        body |= {"model": self.model, "messages": wire.encode_messages(messages)}
        if request.max_tokens is not None:
            body[self._limit_field] = request.max_tokens
        if stops := request.stop[:_MOST_STOPS] if self._sends_stops else ():
            body["stop"] = stops

        try:
            reply = await http.send(self._url, body)
        except Transient as error:
            if error.reply is None or Refusal.of(*error.reply).cause is RefusalCause.OUTAGE:
                raise
            reply = error.reply
        if reply.status != 200 or (completion := wire.parse_reply(reply.body, stops)) is None:
            return await self._after_refusal(http, Refusal.of(*reply), request, body)
        self._has_answered = True
        if not completion.thought:
            # Only a server without a reasoning parser passes on a thought that the template opened.
            unparsed = self.server.is_extended and not self.server.parses_thoughts
            completion = completion._replace(thought_end=wire.thought_end(completion.text, unparsed))

        # A stop would end a thought that only quotes the tag, and a chat API cannot go on from there.
        stopped_in_thought = completion.matched and completion.ends_in_thought
        hidden_stop = completion.matched is UNSET and completion.finish == "stop" and not completion.rejected
        if stopped_in_thought or hidden_stop or completion.thinks_unmarked:
            self._sends_stops = False
        if stops and (stopped_in_thought or hidden_stop):
            return await self._attempt(request)
        return completion

    async def _after_refusal(
        self, http: HttpClient, refusal: Refusal, request: ChatRequest, body: dict[str, Any]
    ) -> Completion | None:
        """What the model did, if the error tells of that. Otherwise it raises the class that fits."""
        raise_if_refused(refusal, http, self._url)
        answered = refusal.explain(http, self._url)
        match refusal.cause:
            case RefusalCause.CONTEXT_FULL:
                return None
            case RefusalCause.CUT:
                return Completion(finish="length")
            case RefusalCause.BAD_CALL:
                return Completion.bad_call(http.quote(refusal.message), refusal.generation)
            case RefusalCause.OUTAGE:
                raise Transient(answered)
            case RefusalCause.REQUEST if self._adapt(refusal, body):
                return await self._attempt(request)
        # An API that has answered other requests takes our key and our form, so it is this one that is amiss.
        if self._has_answered and refusal.status in (400, 403, 422):
            raise Refused(answered)
        if refusal.cause is RefusalCause.KEY:
            raise ServerError(f"{answered}. Put the API's key in {http.key_name}.")
        raise ServerError(answered)

    def _adapt(self, refusal: Refusal, body: dict[str, Any]) -> bool:
        """Whether the request can be put in another way, which means the same. Later ones are put so too."""
        turns = [message for message in body["messages"] if message["role"] == "assistant"]
        lacks_thoughts = not all(turn.get("reasoning_content") for turn in turns)
        if "max_tokens" in body and refusal.says("max_completion_tokens"):
            self._limit_field = "max_completion_tokens"
        elif lacks_thoughts and refusal.says("reasoning_content") and refusal.says("passed back|missing"):
            self._returns_thoughts = True
        elif "stop" in body and refusal.says("stop"):
            self._sends_stops = False
        else:
            return False
        return True
