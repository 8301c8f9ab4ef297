"""Asks a server about itself. A route that it lacks is no error."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, TypedDict

import msgspec
from yarl import URL

from rollgym.core.secrets.hiding import hidden_digests
from rollgym.data.paths import weights_digest
from rollgym.errors import InputError, Unavailable
from rollgym.net import HttpClient, HttpReply, Retrier

_TIMEOUT = 20.0
_VARIABLE = "ROLLGYM_API_KEY"


class Key(TypedDict, total=False):
    """Arguments for an `HttpClient`."""

    api_key: str
    key_name: str


def policy_key(given: str | None) -> Key:
    """The policy's API key, which no other service may be sent.

    It is the one that was given, where "" is none, or else the environment's.
    """
    if given is None:
        return Key(api_key=os.environ.get(_VARIABLE, "").strip(), key_name=_VARIABLE)
    return Key(api_key=given)


def route(base: URL, path: str) -> URL:
    return base.with_path(f"{base.path.rstrip('/').removesuffix('/generate')}/{path}", keep_query=True)


async def ask(http: HttpClient, base: URL, *paths: str, body: object = None) -> dict[str, Any]:
    """The JSON object at the first of `paths` that this server has, else an empty one."""
    _, found = await first_answer(http, [route(base, path) for path in paths], body)
    return found


async def first_answer(
    http: HttpClient, urls: list[URL], body: object = None, kind: str = "model"
) -> tuple[URL, dict[str, Any]]:
    """The first of `urls` that answers with a JSON object, and that object. `kind` is for the error."""
    refusal = None
    for url in urls:
        try:
            reply = await Retrier(0, quiet=True).run(partial(http.send, url, body, timeout=_TIMEOUT))
        except Unavailable as error:
            raise InputError(f"cannot reach the {kind} server: {error}") from None
        if found := json_object(reply):
            return url, found
        if reply.status in (401, 403):
            refusal = http.explain(url, reply)  # a gateway may let only the other name through
    if refusal:
        raise InputError(f"{refusal}. Put the server's API key in {http.key_name}.")
    return urls[-1], {}


def json_object(reply: HttpReply) -> dict[str, Any]:
    """What a successful reply holds, else an empty object."""
    try:
        return msgspec.json.decode(reply.body, type=dict) if reply.status == 200 else {}
    except (msgspec.DecodeError, UnicodeError):
        return {}


def served_identity(urls: Sequence[URL], weights: str | None) -> dict[str, Any]:
    """What a policy depends on at some addresses. Their hosts may change, but a query may choose a model."""
    queries = sorted({f"http://server?{url.query_string}" for url in urls})
    return {"query": hidden_digests(queries).ordinary, "weights": weights_digest(weights)}
