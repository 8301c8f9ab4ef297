"""Answers a retried request from its first try, so that nothing is sampled twice."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from rollgym.rollout.gateway.neutral import AgentReply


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
    """The same body may also be a wish for a second sample, so a retry must show that it is one."""

    def __init__(self) -> None:
        self._exchanges: defaultdict[tuple[int, int, str | None], list[Exchange]] = defaultdict(list)

    def exchange(
        self, body: bytes, headers: Mapping[str, str], begin: Callable[[], asyncio.Task[AgentReply]]
    ) -> Exchange:
        """The exchange that this request repeats, or else a new one."""
        key = headers.get("Idempotency-Key")
        earlier = self._exchanges[len(body), hash(body), key]
        if abandoned := next((exchange for exchange in earlier if exchange.abandoned), None):
            return abandoned
        # OpenAI's and Anthropic's clients count their tries in this header.
        is_retry = key is not None or headers.get("X-Stainless-Retry-Count", "0") != "0"
        if not (earlier and is_retry):
            earlier.append(Exchange(begin()))
        return earlier[-1]
