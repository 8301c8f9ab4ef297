"""Weighs keeping a context in a server's cache against computing it again."""

import math

#: The bounds on the time that a server is taken to need for computing its whole cache.
_SHORTEST_REFILL, _LONGEST_REFILL = 0.25, 30.0
_LONGEST_START = 60.0
#: How many replies make up one measurement of the server's speed, and how many waits the mean wait.
_WINDOW = 64
#: Tools count as slow if fewer of their usual waits than this fit into one refill.
_SLOW_TOOLS = 2.5


class Pace:
    """How fast one server computes prompts, and how long its episodes spend in their tools.

    Room that stands unused for as long as the server needs to refill its cache has cost as much as the
    context that it kept. That time bounds how long room is held for a tool, and how early for growth.
    """

    def __init__(self) -> None:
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
        self._waits = min(self._waits + 1, _WINDOW)
        self._tool_seconds += (seconds - self._tool_seconds) / self._waits

    def note_start(self, seconds: float) -> None:
        self._starts = min(self._starts + 1, _WINDOW)
        self.start_seconds += (min(seconds, _LONGEST_START) - self.start_seconds) / self._starts

    def refill_seconds(self, tokens: float) -> float:
        seconds = tokens / self._tokens_per_second if self._tokens_per_second else math.inf
        return min(max(seconds, _SHORTEST_REFILL), _LONGEST_REFILL)

    def horizon(self, tokens: float) -> float:
        """For how many turns ahead room is kept in a cache of this size."""
        return self.refill_seconds(tokens) / self._tool_seconds if self._tool_seconds else math.inf

    def hold_seconds(self, tokens: float) -> float:
        """How long an episode keeps its room while it waits for a tool.

        With slow tools it falls steeply: the server has time to spare, and computing each context again
        is then quicker than running only as many episodes as fit.
        """
        return self.refill_seconds(tokens) * min(1.0, self.horizon(tokens) / _SLOW_TOOLS) ** 4
