"""Weighs keeping a context in a server's cache against computing it again."""

import math

from rollgym.rollout.scheduling.share import CacheShare

#: The bounds on the time that a server is taken to need for computing its whole cache.
_SHORTEST_REFILL, _LONGEST_REFILL = 0.25, 30.0
_LONGEST_START = 60.0
#: How many replies make up one measurement of the server's speed, and how many waits the mean wait.
_WINDOW = 64
#: Scheduling pays if this many usual tool waits fit into one refill. Over 1, as no cache is packed full.
_BREAK_EVEN = 1.5


class Pace:
    """How fast one server computes prompts, and how long its episodes spend in their tools.

    Room that stands unused for as long as the server needs to refill its cache has cost as much as the
    context that it kept. That time bounds how long room is held for a tool, and how early for growth.
    """

    def __init__(self, share: CacheShare) -> None:
        self._share = share
        #: The best rate seen, which includes decoding, and so is too low if anything.
        self._tokens_per_second = 0.0
        self._window_start, self._window_tokens, self._window_replies = math.inf, 0, 0
        self._tool_seconds, self._waits = 0.0, 0
        #: How long agents usually take from their admission to their first request.
        self.start_seconds, self._starts = 0.0, 0

    def note_request(self, now: float, *, is_alone: bool) -> None:
        if is_alone or self._window_replies >= _WINDOW:
            self._window_start, self._window_tokens, self._window_replies = now, 0, 0

    def note_reply(self, sent_at: float, now: float, computed: int) -> None:
        if self._window_start <= sent_at < now:
            self._window_tokens += computed
            self._window_replies += 1
            rate = self._window_tokens / (now - self._window_start)
            self._tokens_per_second = max(self._tokens_per_second, rate)

    def note_tool_wait(self, seconds: float) -> None:
        # A long wait loses its room anyway, so a rare timeout must not make all tools look slow.
        seconds = min(seconds, 2 * self.refill_seconds)
        self._waits = min(self._waits + 1, _WINDOW)
        self._tool_seconds += (seconds - self._tool_seconds) / self._waits

    def note_start(self, seconds: float) -> None:
        self._starts = min(self._starts + 1, _WINDOW)
        self.start_seconds += (min(seconds, _LONGEST_START) - self.start_seconds) / self._starts

    @property
    def refill_seconds(self) -> float:
        """How long the server needs to compute as many tokens as this engine's part of its cache holds."""
        tokens = self._share.tokens if self._share.fair_share == math.inf else self._share.fair_share
        seconds = tokens / self._tokens_per_second if self._tokens_per_second else math.inf
        return min(max(seconds, _SHORTEST_REFILL), _LONGEST_REFILL)

    @property
    def horizon(self) -> float:
        """For how many turns ahead room is kept."""
        return self.refill_seconds / self._tool_seconds if self._tool_seconds else math.inf

    @property
    def has_time_to_spare(self) -> bool:
        """Whether tools are so slow that computing every context again is quicker than taking turns."""
        return self.horizon < _BREAK_EVEN
