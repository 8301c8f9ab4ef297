"""Learns from one server's replies how much room it has for this engine, and how fast it is."""

import math

from rollgym.policies.policy import Generation
from rollgym.rollout.scheduling.demand import CachedContext
from rollgym.rollout.scheduling.pace import Pace
from rollgym.rollout.scheduling.share import CacheReply, CacheShare

_LARGEST_PAGE = 2048


class Traffic:
    """This engine's requests to one server. `clients` is how many engines are known to share it."""

    def __init__(self, capacity: int | None, clients: int) -> None:
        self.share = CacheShare(capacity, clients)
        self.pace = Pace(self.share)
        self.requests = 0
        #: What the engine's episodes hold there, as of the last plan.
        self.held = 0.0
        #: All the tokens that were sent, less those that had room there already.
        self._added = 0
        #: A server keeps contexts in pages, whose size divides every hit. It is 0 until there has been one.
        self._page = 0

    @property
    def budget(self) -> float:
        """How many tokens the engine's episodes may hold there."""
        return math.inf if self.pace.has_time_to_spare else self.share.tokens

    def note_request(self, context: CachedContext, now: float) -> None:
        self.pace.note_request(now, is_alone=not self.requests)
        self.requests += 1
        self._added += context.length - context.expected
        context.sent_at = now

    def note_reply(
        self, context: CachedContext, reply: Generation | None, now: float, *, is_full: bool
    ) -> bool:
        """Returns whether most of the context had been evicted, although it had room.

        `reply` is None if the request failed. `is_full` says that episodes are waiting for room.
        """
        self.requests -= 1
        expected, context.expected, missed = context.expected, 0, 0
        if reply is None or reply.finish == "abort" or not reply.ids:
            return False
        cached = reply.cached_tokens
        # A server that does not say may have had all of a new context from other episodes.
        known = (expected or context.length) if cached is None else cached
        self.pace.note_reply(context.sent_at, now, context.length - known)
        self._page = math.gcd(self._page, cached or 0)
        # New weights empty the cache, so a miss after those is nobody's doing.
        version = reply.weight_versions[-1].version if reply.weight_versions else None
        was_protected = expected and version == context.version and not self.pace.has_time_to_spare
        if was_protected and cached is not None and self._page:
            missed = max(0, expected - cached - min(self._page, _LARGEST_PAGE))
            held = max(context.held, expected)
            self.share.note(CacheReply(now, expected, missed, held, self._added - context.added, is_full))
        context.expected, context.version = context.length, version
        context.held, context.added = self.held, self._added
        return missed > expected / 2
