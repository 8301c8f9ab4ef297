"""Keeps the requests that were refused, since an agent may swallow the error and only score badly."""

from collections.abc import Iterator
from contextlib import suppress
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import msgspec

from rollgym.rollout.gateway.neutral import AgentRequest, RequestRefused

#: These words are in the error for a limit, and in its HTTP status line, so a client's exception has them.
LIMIT_WORDS = "the episode has reached its limit"
#: A reply's own keys in the three APIs, which an error lacks.
_REPLY_KEYS = ("choices", "output", "content")
_CONVERSATION_KEYS = ("messages", "input", "prompt")
_TEXT_KEYS = ("content", "text", "output")


class _Refused(NamedTuple):
    cause: str
    #: The request's last text, by which it is known if it comes again.
    words: str


class Refusals:
    """A refusal stands until a request is taken in which the refused one's last text starts a line."""

    def __init__(self) -> None:
        self._standing: dict[_Refused, None] = {}

    @property
    def cause(self) -> str | None:
        """Why the first of those that stand was refused."""
        return next((refused.cause for refused in self._standing), None)

    def add(self, refusal: RequestRefused, body: bytes) -> None:
        self._standing[_Refused(refusal.message, _last_words(body))] = None

    def withdraw(self) -> list[str]:
        """Let none stand, and return their causes."""
        causes, self._standing = [refused.cause for refused in self._standing], {}
        return causes

    def took(self, request: AgentRequest) -> None:
        if self._standing:
            texts = [request.instructions, request.prefill, *(message.text for message in request.messages)]
            lines = "".join(f"\n{text.strip()}" for text in texts)
            self._standing = {
                refused: None for refused in self._standing if f"\n{refused.words}" not in lines
            }


def comes_of_limit(error: BaseException, key: str) -> bool:
    """Whether an agent that has been told of a limit raised this for that reason. `key` starts its keys."""
    if isinstance(error, BaseExceptionGroup):
        return all(comes_of_limit(one, key) for one in error.exceptions)
    if LIMIT_WORDS in str(error):
        return True
    # A program that failed may also be the grader.
    if isinstance(error, CalledProcessError):
        return key in str(error.cmd) or LIMIT_WORDS in f"{error.output!r} {error.stderr!r}"
    if isinstance(error, KeyError) and error.args and error.args[0] in _REPLY_KEYS:
        return True
    return error.__cause__ is not None and comes_of_limit(error.__cause__, key)


def _last_words(body: bytes) -> str:
    """Empty if the body cannot be read, so that any later request makes up for it."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = msgspec.json.decode(body, type=dict)
        conversation = next((fields[key] for key in _CONVERSATION_KEYS if fields.get(key)), None)
        return next(filter(None, _texts_from_the_end(conversation)), "")
    return ""


def _texts_from_the_end(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in reversed(value):
            yield from _texts_from_the_end(item)
    elif isinstance(value, dict):
        for key in _TEXT_KEYS:
            yield from _texts_from_the_end(value.get(key))
