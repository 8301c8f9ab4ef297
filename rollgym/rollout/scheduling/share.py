"""How much of a server's cache one engine may fill. Others may be using it too, and only misses show that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

#: The share settles where this part of the tokens that should be in the cache is missing.
_TOLERANCE = 0.04
#: What each missed token beyond that takes from the share, and what each one short of it adds.
_GAIN = 0.25
#: A round is about one turn of every running episode. To miss this much more in one is a collapse.
_COLLAPSE = 0.15
#: A collapse is seen a turn after the cache overflowed, so the share goes below what was held then.
_BELOW_HELD = 0.8
#: What a round without misses adds, times the number of such rounds in a row.
_RECOVERY = 0.01
#: A sample is whole rounds with at least so many replies.
_SAMPLE = 32
#: For so many samples, one is remembered as the best, and a tolerance that was raised stays.
_MEMORY = 64
#: Shrinking has failed if the share and the throughput have both fallen to this part of the best sample's.
_WORSE = 0.6


class CacheReply(NamedTuple):
    """What one reply showed of the cache."""

    at: float
    #: The tokens that should have been there, and those of them that were not.
    expected: int
    missed: int
    #: What the engine held there after this context's last turn, and what it has added since.
    held: float
    added: int
    #: Whether episodes are waiting for room.
    is_full: bool


@dataclass
class _Replies:
    """Some replies in a row."""

    share_at_start: float
    started: float = math.inf
    ended: float = math.inf
    replies: int = 0
    expected: int = 0
    missed: int = 0
    was_full: bool = True

    def add(self, reply: CacheReply) -> None:
        self.started, self.ended = min(self.started, reply.at), reply.at
        self.replies += 1
        self.expected += reply.expected
        self.missed += reply.missed
        self.was_full &= reply.is_full

    @property
    def miss_rate(self) -> float:
        return self.missed / self.expected

    @property
    def throughput(self) -> float:
        """Turns a second, each weighed by its context."""
        return self.expected / (self.ended - self.started) if self.ended > self.started else 0.0


class CacheShare:
    """Shrinks when contexts that should have been in the cache were not, and grows back while they are.

    Some misses have another cause, such as a router that sends an episode's turns to different workers, or a
    neighbour that never holds back. Shrinking then only slows the run, and is undone.
    A cache of unknown `capacity` counts as endless until its first collapse.
    """

    def __init__(self, capacity: int | None, clients: int) -> None:
        self.capacity, self._clients = capacity or math.inf, clients
        self.tokens = self.fair_share
        self._tolerance = _TOLERANCE
        self._round, self._sample = _Replies(self.tokens), _Replies(self.tokens)
        self._replies = self._clean_rounds = 0
        #: The quickest of the recent samples that missed too much, and how many have come since.
        self._best: _Replies | None = None
        self._age = 0

    @property
    def fair_share(self) -> float:
        return self.capacity / self._clients

    def resize(self, capacity: int) -> None:
        if self.capacity < math.inf:
            self.tokens *= capacity / self.capacity
        self.capacity, self.tokens = capacity, min(self.tokens, capacity)
        self._round.share_at_start = self.tokens

    def note(self, reply: CacheReply) -> None:
        self._replies += 1
        self._round.add(reply)
        self._sample.add(reply)
        tokens = self.tokens + _GAIN * (self._tolerance * reply.expected - reply.missed)
        if reply.missed and self._is_collapse(reply):
            tokens = min(tokens, _BELOW_HELD * reply.held)
            if self.capacity == math.inf:  # then nothing says how far over the cache we are
                tokens = min(tokens, max(reply.held - self._round.missed, reply.held / 2))
        self._move_to(tokens, reply.is_full)
        if self._round.expected >= (self.tokens if self.tokens < math.inf else reply.held):
            self._end_round(reply.is_full)

    def _is_collapse(self, reply: CacheReply) -> bool:
        """Whether so much is missing that the part of the share which stood empty was never ours."""
        if self.capacity < math.inf:
            if reply.held + reply.added > self.tokens:
                return False  # our own tokens may have pushed it out
            if self._replies < 2 * _SAMPLE:
                return True  # nothing has yet shown that the cache is ours
        return self._tolerance < 1 and self._round.missed > (_COLLAPSE + self._tolerance) * reply.held

    def _move_to(self, tokens: float, is_full: bool) -> None:
        if self._round.share_at_start == math.inf:
            self._round.share_at_start = tokens
        # Never more than half in a round, since a flushed cache looks like the worst of neighbours.
        tokens = max(tokens, self._round.share_at_start / 2)
        self.tokens = min(tokens, self.capacity if is_full else max(self.tokens, self.fair_share))

    def _end_round(self, is_full: bool) -> None:
        self._clean_rounds = 0 if self._round.missed else self._clean_rounds + 1
        if self._clean_rounds:
            # By the geometric mean, so that of two clients the one with the smaller share catches up.
            scale = math.sqrt(self.tokens * self.capacity) if self.capacity < math.inf else self.tokens
            self._move_to(self.tokens + _RECOVERY * self._clean_rounds * scale, is_full)
        if self._sample.replies >= _SAMPLE:
            self._judge(self._sample)
            self._sample = _Replies(self.tokens, started=self._sample.ended)
        self._round = _Replies(self.tokens)

    def _judge(self, sample: _Replies) -> None:
        """Go back to a larger share if it was much quicker, for all its misses."""
        self._age += 1
        if self._age == _MEMORY:
            self._tolerance, self._best, self._age = max(_TOLERANCE, self._tolerance / 2), None, 0
        best = self._best
        if not sample.was_full:
            return  # there was too little work to tell
        if best is None or sample.throughput > best.throughput:
            self._best = sample if sample.miss_rate > self._tolerance else None
        elif self.tokens < _WORSE * best.share_at_start and sample.throughput < _WORSE * best.throughput:
            self.tokens, self._tolerance = min(best.share_at_start, self.capacity), 1.5 * best.miss_rate
            self._best, self._age = None, 0
