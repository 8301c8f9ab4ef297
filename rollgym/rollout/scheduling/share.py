"""How much of a server's cache one engine may fill. Others may be using it too, and only misses show that."""

import math
from dataclasses import dataclass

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
#: The fewest replies from which a rate of misses is judged.
_SAMPLE = 64
#: After so many samples, a tolerance that was raised is halved, to see whether it is still needed.
_RETRY_SAMPLES = 64


@dataclass
class _Misses:
    """A count of some replies."""

    share_at_start: float
    replies: int = 0
    expected: int = 0
    missed: int = 0

    @property
    def rate(self) -> float:
        return self.missed / self.expected


class CacheShare:
    """Shrinks when contexts that should have been in the cache were not, and grows back while they are.

    Some misses have another cause, such as a router that sends an episode's turns to different workers, or a
    neighbour that never holds back. Once shrinking has failed to cure them, they are tolerated.
    A cache of unknown `capacity` counts as endless until its first collapse.
    """

    def __init__(self, capacity: int | None, clients: int) -> None:
        self.capacity, self._clients = capacity or math.inf, clients
        self.tokens = self.fair_share
        self._tolerance, self._samples_until_retry = _TOLERANCE, 0
        self._round, self._sample = _Misses(self.tokens), _Misses(self.tokens)
        self._replies = self._clean_rounds = 0
        #: The first of the latest samples that all missed too much.
        self._first_bad: _Misses | None = None

    @property
    def fair_share(self) -> float:
        return self.capacity / self._clients

    def resize(self, capacity: int) -> None:
        if self.capacity < math.inf:
            self.tokens *= capacity / self.capacity
        self.capacity, self.tokens = capacity, min(self.tokens, capacity)
        self._round.share_at_start = self.tokens

    def note(self, expected: int, missed: int, held: float, added: int, *, is_full: bool) -> None:
        """Take in one reply. `is_full` says that episodes are waiting for room.

        After its context's last turn the engine `held` so many tokens there, and it has `added` more since.
        """
        self._replies += 1
        for count in (self._round, self._sample):
            count.replies += 1
            count.expected += expected
            count.missed += missed
        tokens = self.tokens + _GAIN * (self._tolerance * expected - missed)
        # Unless our own tokens pushed it out, the part of the share that stood empty was never ours.
        if missed and held + added <= tokens and self._is_collapse(held):
            tokens = min(tokens, _BELOW_HELD * held)
        self._move_to(tokens, is_full)
        if self._round.expected >= (self.tokens if self.tokens < math.inf else held):
            self._end_round(is_full)

    def _is_collapse(self, held: float) -> bool:
        """At first any miss is taken for one, since nothing has yet shown that the cache is ours."""
        if self._replies < _SAMPLE and self.capacity < math.inf:
            return True
        return self._tolerance < 1 and self._round.missed > (_COLLAPSE + self._tolerance) * held

    def _move_to(self, tokens: float, is_full: bool) -> None:
        if self._round.share_at_start < math.inf:
            # Never more than half in a round, since a flushed cache looks like the worst of neighbours.
            tokens = max(tokens, self._round.share_at_start / 2)
        else:
            self._round.share_at_start = tokens
        self.tokens = min(tokens, self.capacity if is_full else max(self.tokens, self.fair_share))

    def _end_round(self, is_full: bool) -> None:
        self._clean_rounds = 0 if self._round.missed else self._clean_rounds + 1
        if self._clean_rounds:
            # By the geometric mean, so that of two clients the one with the smaller share catches up.
            scale = math.sqrt(self.tokens * self.capacity) if self.capacity < math.inf else self.tokens
            self._move_to(self.tokens + _RECOVERY * self._clean_rounds * scale, is_full)
        if self._sample.replies >= _SAMPLE:
            self._judge(self._sample)
            self._sample = _Misses(self.tokens)
        self._round = _Misses(self.tokens)

    def _judge(self, sample: _Misses) -> None:
        """Tolerate the misses that stay when the share has been halved."""
        self._samples_until_retry -= 1
        if not self._samples_until_retry and self._tolerance > _TOLERANCE:
            self._tolerance, self._samples_until_retry = max(_TOLERANCE, self._tolerance / 2), _RETRY_SAMPLES
        if sample.rate <= self._tolerance:
            self._first_bad = None
            return
        first = self._first_bad = self._first_bad or sample
        # A cache that is too full misses nearly all until it is not, so that may take several halvings.
        shrunk = 2 if sample.rate < 0.5 else 16
        if sample.share_at_start * shrunk < first.share_at_start and sample.rate > first.rate / 2:
            self._tolerance, self._samples_until_retry = 1.5 * sample.rate, _RETRY_SAMPLES
            self.tokens, self._first_bad = first.share_at_start, None
