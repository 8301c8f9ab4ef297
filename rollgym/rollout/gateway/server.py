"""The HTTP side of the gateway: keys, routes, sizes, errors and streams."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import msgspec
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from rollgym.core.records import MAIN_ROLE
from rollgym.core.secrets.hiding import hide_known
from rollgym.envs.agent.endpoint import Endpoint, Roles, episode_of_key
from rollgym.errors import InputError
from rollgym.net import raise_file_limit
from rollgym.rollout.gateway.apis import chat_completions, messages, responses
from rollgym.rollout.gateway.apis.fields import Api, Json, decode_object
from rollgym.rollout.gateway.listener import Listener
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    RequestProblem,
    RequestRefused,
)
from rollgym.rollout.gateway.prompts import without_billing_line
from rollgym.rollout.gateway.refusals import LIMIT_WORDS

MAX_REQUEST_BYTES = 32 * 2**20
#: A stream begins with its reply, or after this long. Until then an error can still be an HTTP status.
KEEP_ALIVE_SECONDS = 15.0

_APIS: dict[str, Api] = {
    "/chat/completions": chat_completions,
    "/responses": responses,
    "/messages": messages,
}
_COUNTING: dict[str, Api] = {"/messages/count_tokens": messages, "/responses/input_tokens": responses}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f]..)|\\.", re.IGNORECASE)


@dataclass
class Exchange:
    reply: asyncio.Task[AgentReply]
    _waiting: int = 0
    _delivered: bool = False

    @property
    def abandoned(self) -> bool:
        """Whether every client that asked has hung up before it had the reply."""
        return not (self._waiting or self._delivered)

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """Around a client's wait, which is cancelled if it hangs up. The turn goes on, for the retry."""
        self._waiting += 1
        try:
            yield
            self._delivered = True
        finally:
            self._waiting -= 1


class Retries:
    """Answers a retried request from its first try, so that nothing is sampled twice.

    The same body may also be a wish for a second sample, so a retry must show that it is one.
    """

    def __init__(self) -> None:
        self._exchanges: defaultdict[tuple[str, int, int, str | None], list[Exchange]] = defaultdict(list)

    def exchange(
        self,
        role: str,
        body: bytes,
        headers: Mapping[str, str],
        begin: Callable[[], asyncio.Task[AgentReply]],
    ) -> Exchange:
        """The exchange that this request repeats, or else a new one."""
        key = headers.get("Idempotency-Key")
        earlier = self._exchanges[role, len(body), hash(body), key]
        if abandoned := next((exchange for exchange in earlier if exchange.abandoned), None):
            return abandoned
        # OpenAI's and Anthropic's clients count their tries in this header.
        is_retry = key is not None or headers.get("X-Stainless-Retry-Count", "0") != "0"
        if not (earlier and is_retry):
            earlier.append(Exchange(begin()))
        return earlier[-1]


class Answerer(Protocol):
    roles: Roles

    def recall(self, reply_id: str) -> AgentMessage | None: ...

    def count_tokens(self, request: AgentRequest) -> int: ...

    def answer(self, request: AgentRequest, role: str) -> asyncio.Task[AgentReply]:
        """The task, or this call itself, raises `RequestRefused` if there is to be no reply."""

    def refused(self, refusal: RequestRefused, body: bytes) -> None:
        """Hear that a request could not be honoured."""


class GatewayServer:
    """Serves on the running event loop. A request's key decides which episode answers it."""

    def __init__(self) -> None:
        self._episodes: dict[str, tuple[Answerer, Retries]] = {}
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        self._listener: Listener | None = None

    async def start(self, host: str) -> None:
        if host in ("", "0.0.0.0", "::"):
            raise InputError(f"`host` goes into the agent's URL, so it is one address, not {host!r}")
        raise_file_limit()  # an agent in this process holds both ends of its connection
        await self._runner.setup()
        assert self._runner.server is not None
        try:
            self._listener = await Listener.open(host, self._runner.server)
        except OSError as error:
            raise InputError(f"the endpoint cannot listen on {host!r}: {error}") from None
        address, port = self._listener.host, self._listener.port
        self._url = str(URL.build(scheme="http", host=address, port=port, path="/v1"))

    async def aclose(self) -> None:
        try:
            if self._listener:
                await self._listener.aclose()
        finally:
            await self._runner.cleanup()

    @contextmanager
    def admit(self, episode: Answerer) -> Iterator[Endpoint]:
        """An endpoint with a new key, which works until the block ends."""
        roles = episode.roles
        self._episodes[roles.episode] = episode, Retries()
        try:
            yield Endpoint(self._url, roles.keys[MAIN_ROLE], MAIN_ROLE, roles)
        finally:
            del self._episodes[roles.episode]

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        # Anthropic's client adds a /v1 of its own.
        path = http.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        by_header = messages if "anthropic-version" in http.headers else chat_completions
        api = _APIS.get(path) or _COUNTING.get(path) or by_header
        try:
            episode, _, _ = self._sender(http)
            # Only a POST for a turn can fail the episode, which loses nothing by any other.
            if http.method == "POST" and path in _COUNTING:
                request = _request(api, await _read(http), episode)
                return _json(
                    {"object": "response.input_tokens", "input_tokens": episode.count_tokens(request)}
                )
            if http.method == "POST":
                return await self._post(http, episode, path, api)
            if (http.method, path) == ("GET", "/models"):
                card = {"object": "model", "created": 0, "owned_by": "rollgym"}
                return _json(
                    {"object": "list", "data": [{"id": role, **card} for role in episode.roles.trained]}
                )
            raise _no_route(http)
        except RequestRefused as refusal:
            response = _json(api.error(refusal), refusal.problem.status)
            if refusal.problem is RequestProblem.LIMIT:
                response.set_status(refusal.problem.status, LIMIT_WORDS)
            response.headers["X-Should-Retry"] = "false"
            return response

    async def _post(self, http: web.Request, episode: Answerer, path: str, api: Api) -> web.StreamResponse:
        body = b""
        try:
            # An agent that reads its own environment would put the key into the episode's record.
            text = (await _read(http)).decode(errors="surrogateescape")
            body = hide_known(episode.roles.without_keys(text)).encode(errors="surrogateescape")
            if path not in _APIS:
                raise _no_route(http)
            return await self._answer(http, api, body)
        except RequestRefused as refusal:
            if refusal.problem not in (RequestProblem.LIMIT, RequestProblem.KEY, RequestProblem.STOPPED):
                episode.refused(refusal, body)
            raise

    def _sender(self, http: web.Request) -> tuple[Answerer, Retries, str]:
        """The episode of the request's key, and that key's role."""
        bearer = http.headers.get("Authorization", "").removeprefix("Bearer ")
        for key in (bearer, http.headers.get("X-Api-Key", "")):
            if (found := self._episodes.get(episode_of_key(key))) and (role := found[0].roles.of_key(key)):
                return *found, role
        raise RequestRefused(
            "the key is not that of a running episode; use `endpoint.key`", RequestProblem.KEY
        )

    async def _answer(self, http: web.Request, api: Api, body: bytes) -> web.StreamResponse:
        episode, retries, role = self._sender(http)  # the episode may have ended while the body came
        request = replace(_request(api, body, episode), timeout=_stated_timeout(http.headers))
        first_text = request.instructions or next((message.text for message in request.messages), "")
        role = episode.roles.of_request(role, request.model, first_text)
        exchange = retries.exchange(role, body, http.headers, lambda: episode.answer(request, role))
        with exchange.delivering():
            await asyncio.wait([exchange.reply], timeout=KEEP_ALIVE_SECONDS if request.stream else None)
            if not exchange.reply.done():
                return await _slow_stream(http, api, request, exchange.reply)
        reply = _result(exchange.reply)
        if request.stream:
            return web.Response(body=b"".join(api.stream(reply, request)), headers=_STREAM_HEADERS)
        return _json(api.write(reply, request))


def _request(api: Api, body: bytes, episode: Answerer) -> AgentRequest:
    try:
        return without_billing_line(api.read(_decoded(body), episode.recall))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestRefused(f"the body is not a JSON object: {error}") from None


def _stated_timeout(headers: Mapping[str, str]) -> float | None:
    """OpenAI's and Anthropic's clients say how long they will wait."""
    with suppress(ValueError):
        seconds = float(headers.get("X-Stainless-Read-Timeout") or headers.get("X-Stainless-Timeout", ""))
        return seconds if 0 < seconds < math.inf else None
    return None


def _decoded(body: bytes) -> Json:
    try:
        return decode_object(body)
    except msgspec.DecodeError:
        # JavaScript agents cut a tool's output between the halves of an emoji, which the model could exploit.
        return decode_object(_ESCAPE.sub(lambda found: rb"\ufffd" if found["half"] else found[0], body))


def _no_route(http: web.Request) -> RequestRefused:
    served = ", ".join(f"/v1{route}" for route in _APIS)
    return RequestRefused(
        f"this endpoint takes a POST to {served}, not to {http.path!r:.80}", RequestProblem.ROUTE
    )


async def _read(http: web.Request) -> bytes:
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise RequestRefused(
            f"a request may have up to {MAX_REQUEST_BYTES >> 20} MiB", RequestProblem.SIZE
        ) from None


async def _slow_stream(
    http: web.Request, api: Api, request: AgentRequest, reply: asyncio.Task[AgentReply]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(http)
        while not reply.done():
            await response.write(b": keep-alive\n\n")
            await asyncio.wait([reply], timeout=KEEP_ALIVE_SECONDS)
        try:
            events = b"".join(api.stream(_result(reply), request))
        except RequestRefused as refusal:
            events = api.stream_error(refusal)
        await response.write_eof(events)
    return response


def _result(reply: asyncio.Task[AgentReply]) -> AgentReply:
    if reply.cancelled():
        raise RequestRefused("the episode has ended", RequestProblem.STOPPED)
    return reply.result()


def _json(data: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(data), status=status, content_type="application/json")
