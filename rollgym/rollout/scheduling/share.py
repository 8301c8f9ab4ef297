"""How much of a server's cache one engine may fill. Others may be using it too, and only misses show that."""

import math

#: A round is about one turn of every running episode. It is clean if less than this part of it was missed.
_CLEAN = 0.02
#: What a missed token takes from the part of the share that was in use, and from the part that was not.
_CUT, _CUT_UNUSED = 0.15, 16
#: A miss is seen a turn after the cache overflowed, so the share goes somewhat below what was held then.
_BELOW_HELD = 0.8
#: What a clean round adds to the share, times the number of clean rounds in a row.
_GAIN = 0.01
#: After so many rounds in a row with misses, holding back evidently does not cure them.
_HOPELESS_ROUNDS = 8
_FIRST_RESPITE = 64


class CacheShare:
    """Shrinks when contexts that should have been in the cache were not, and grows back while they are.

    Some misses have another cause, such as a router that sends an episode's turns to different workers, or a
    neighbour that never holds back. Then it returns to its first size, and ignores them for a while.
    A cache of unknown `capacity` counts as endless until the first miss.
    """

    def __init__(self, capacity: int | None, clients: int) -> None:
        self.capacity, self._clients = capacity or math.inf, clients
        self.tokens = self._at_round_start = self.capacity / clients
        #: The tokens that this round expected in the cache, and those of them that were missing.
        self._expected = self._missed = 0
        self._clean_rounds = self._bad_rounds = 0
        self._ignored_rounds, self._next_respite = 0, _FIRST_RESPITE

    def resize(self, capacity: int) -> None:
        if self.capacity < math.inf:
            self.tokens *= capacity / self.capacity
            self._at_round_start *= capacity / self.capacity
        self.capacity = capacity
        self.tokens = min(self.tokens, capacity)

    def note(self, expected: int, missed: int, held: float, added: int, *, is_full: bool) -> None:
        """Take in one reply. `is_full` says that episodes are waiting for room.

        After its context's last turn the engine `held` so many tokens there, and it has `added` more since.
        """
        self._expected += expected
        self._missed += missed
        if missed and not self._ignored_rounds:
            self._cut(missed, held, added)
        if self._expected >= (self.tokens if self.tokens < math.inf else held):
            self._end_round(is_full)

    def _cut(self, missed: int, held: float, added: int) -> None:
        if self.tokens == math.inf:
            self.tokens = self._at_round_start = held + added
        cut = _CUT * missed
        if held + added <= self.tokens:
            # Our own tokens cannot have pushed it out, so the part of the share that stood empty is not ours.
            cut += min(self.tokens - _BELOW_HELD * held, _CUT_UNUSED * missed)
        # Never more than half in a round, since a flushed cache looks like the worst of neighbours.
        self.tokens = max(self.tokens - cut, self._at_round_start / 2)

    def _end_round(self, is_full: bool) -> None:
        if self._ignored_rounds:
            self._ignored_rounds -= 1
        elif self._missed <= _CLEAN * self._expected:
            self._clean_rounds, self._bad_rounds = self._clean_rounds + 1, 0
            if is_full:
                self._grow()
        else:
            self._clean_rounds, self._bad_rounds = 0, self._bad_rounds + 1
            if self._bad_rounds == _HOPELESS_ROUNDS:
                self.tokens, self._bad_rounds = self.capacity / self._clients, 0
                self._ignored_rounds, self._next_respite = self._next_respite, 2 * self._next_respite
        self._expected, self._missed, self._at_round_start = 0, 0, self.tokens

    def _grow(self) -> None:
        # By the geometric mean, so that of two clients the one with the smaller share catches up.
        scale = math.sqrt(self.tokens * self.capacity) if self.capacity < math.inf else self.tokens
        self.tokens = min(self.capacity, self.tokens + _GAIN * self._clean_rounds * scale)
