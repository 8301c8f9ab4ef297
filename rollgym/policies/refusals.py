"""Tells what a model server's error means, from its status, its codes and its words."""

import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from yarl import URL

from rollgym.errors import Refused
from rollgym.net import HttpClient, HttpReply, Transient, shown


class RefusalCause(Enum):
    #: The API may answer another try.
    OUTAGE = auto()
    CONTEXT_FULL = auto()
    #: The limit on new tokens was spent before the first visible one.
    CUT = auto()
    #: The model wrote a tool call that the API could not read.
    BAD_CALL = auto()
    FILTER = auto()
    QUOTA = auto()
    #: The request is larger than the account or a proxy allows, whatever the model could read.
    TOO_LARGE = auto()
    KEY = auto()
    #: The API does not take a request of this form.
    REQUEST = auto()


_CODES = {
    "tool_use_failed": RefusalCause.BAD_CALL,
    "output_parse_failed": RefusalCause.BAD_CALL,
    "insufficient_quota": RefusalCause.QUOTA,
    "context_length_exceeded": RefusalCause.CONTEXT_FULL,
    "content_filter": RefusalCause.FILTER,
    "content_policy_violation": RefusalCause.FILTER,
}
_WORDS = {
    RefusalCause.BAD_CALL: r"^error parsing tool call",
    RefusalCause.CUT: r"max_tokens or model output limit was reached",
    RefusalCause.CONTEXT_FULL: (
        r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum model length"
        r"|maximum (allowed|input|prompt) length|exceeds the maximum number of tokens|input tokens exceed"
        r"|too many input tokens|current length is \d+ while limit is|`inputs` tokens \+ `max_new_tokens`"
        r"|reduce the length of the (messages|prompt)|model token limit|range of input length"
    ),
    RefusalCause.FILTER: (
        r"(content|management|usage) polic|content_filter|requires moderation|safety system"
        r"|content exists risk|inappropriate content"
    ),
    RefusalCause.QUOTA: r"credit balance is too low",
}
_STATUSES = {
    401: RefusalCause.KEY,
    402: RefusalCause.QUOTA,
    403: RefusalCause.KEY,
    408: RefusalCause.OUTAGE,
    413: RefusalCause.TOO_LARGE,
}
#: The causes that fail one episode, and that no further try would mend.
_REFUSED = {
    RefusalCause.FILTER: "a content filter refused the request",
    RefusalCause.QUOTA: "the account's quota is spent",
    RefusalCause.TOO_LARGE: "the request is larger than the account or a proxy allows",
}


class AccountLimit(Refused):
    """An account or a proxy allows no more, whatever the request says."""


class Refusal(NamedTuple):
    """An error as the API gave it. A router's also holds that of the provider behind it."""

    status: int
    codes: tuple[str, ...]
    message: str
    metadata: dict[str, Any]
    #: What the model wrote, if the API hands back a call that it rejected.
    generation: str

    @classmethod
    def of(cls, status: int, body: bytes) -> "Refusal":
        errors = list(_errors_in(body.decode(errors="replace")))
        first = errors[0]
        if status == 200:  # it was sent before the error came, whose own status is then its code
            code = str(first.get("code"))
            status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502
            if code == "invalid_request_error" or first.get("type") == "invalid_request_error":
                status = 400
        metadata = _metadata(first)
        codes = [
            metadata.get("error_type"),
            *(error.get(key) for error in errors for key in ("code", "type")),
        ]
        return cls(
            status,
            tuple(code for code in codes if isinstance(code, str)),
            ": ".join(str(error["message"]) for error in errors if error.get("message")),
            metadata,
            "".join(str(error.get("failed_generation") or "") for error in errors),
        )

    @property
    def cause(self) -> RefusalCause:
        """Codes count before words, since a message may quote the model."""
        for code in self.codes:
            if code in _CODES:
                return _CODES[code]
        if "flagged_input" in self.metadata:
            return RefusalCause.FILTER
        # A rate limit speaks of tokens and lengths too. With 413, one request is over it, so no wait helps.
        if self.status == 429 or "rate_limit_exceeded" in self.codes:
            return RefusalCause.TOO_LARGE if self.status == 413 else RefusalCause.OUTAGE
        for cause, words in _WORDS.items():
            if self.says(words) and not (cause is RefusalCause.CONTEXT_FULL and self._only_mentions_context):
                return cause
        return _STATUSES.get(self.status, RefusalCause.OUTAGE if self.status >= 500 else RefusalCause.REQUEST)

    @property
    def _only_mentions_context(self) -> bool:
        """An outage or a plan's terms may speak of it. But some servers send a full context as a 500."""
        if self.status in (401, 402, 403, 503):
            return True
        return self.status >= 500 and not self.says("exceed|too long|longer than|too many")

    def says(self, words: str) -> bool:
        """Whether the message matches this regular expression."""
        return re.search(words, self.message, re.I) is not None

    def explain(self, http: HttpClient, url: URL) -> str:
        return f"{shown(url)} answered {self.status}: {http.quote(self.message)}"


async def post(
    http: HttpClient, url: URL, body: object, headers: Mapping[str, str] | None = None
) -> HttpReply:
    """`http.send`, but a filter, a spent quota or a limit on a request's size raises `Refused` at once."""

    def check(reply: HttpReply | None) -> None:
        if reply and reply.status != 200:
            raise_if_refused(Refusal.of(*reply), http, url)

    try:
        reply = await http.send(url, body, headers=headers)
    except Transient as error:
        check(error.reply)
        raise
    check(reply)
    return reply


def raise_if_refused(refusal: Refusal, http: HttpClient, url: URL) -> None:
    if cause := _REFUSED.get(refusal.cause):
        kind = Refused if refusal.cause is RefusalCause.FILTER else AccountLimit
        raise kind(f"{cause}: {refusal.explain(http, url)}") from None


def _errors_in(body: object, depth: int = 3) -> Iterator[dict[str, Any]]:
    """The error object of a body, and then those that routers have wrapped in its `metadata.raw`."""
    try:
        data = json.loads(body) if isinstance(body, str) else body
    except (ValueError, RecursionError):
        data = body
    match data:
        case (
            {"error": dict(error)}
            | [{"error": dict(error)}]
            | {"choices": [{"error": dict(error)}]}
            | ({"message": str()} as error)
        ):
            assert isinstance(error, dict)
            yield error
            if depth and (raw := _metadata(error).get("raw")):
                yield from _errors_in(raw, depth - 1)
        case {"error": str(message)} | {"detail": str(message)}:
            yield {"message": message}
        case {"choices": _}:
            yield {"message": "the reply holds no answer"}
        case _:
            yield {"message": body}


def _metadata(error: dict[str, Any]) -> dict[str, Any]:
    metadata = error.get("metadata")
    return metadata if isinstance(metadata, dict) else {}
