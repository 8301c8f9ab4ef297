"""The ledger of one token sequence. Ids are only ever added to its end."""

from typing import Self

from rollgym.rollout.context.framing import TokenisedPrompt
from rollgym.rollout.segments import MID_TURN, EnvSegment, PolicySegment, Segment, checksum


class TokenSequence:
    def __init__(self, prompt: TokenisedPrompt) -> None:
        self.prompt = prompt
        self.segments: list[Segment] = []
        #: An observation joins the segments only with the tokens that answer it.
        self.pending: EnvSegment | None = None
        #: The first `_length` are the prompt's and the segments'. Those of `pending` may follow.
        self._ids = list(prompt.ids)
        self._length = len(self._ids)
        self._crc = prompt.crc

    @classmethod
    def restore(cls, prompt: TokenisedPrompt, segments: list[Segment], pending: EnvSegment | None) -> Self:
        sequence = cls(prompt)
        sequence.pending = pending
        for segment in segments:
            sequence.segments.append(segment)
            sequence._ids += segment.ids
        sequence._length, sequence._crc = len(sequence._ids), checksum(sequence._ids)
        return sequence

    def __len__(self) -> int:
        return self._length + (len(self.pending.ids) if self.pending else 0)

    def ids(self, *, copy: bool = True) -> list[int]:
        """What the next request starts with. Without `copy`, it is the list that this sequence adds to."""
        self._ids[self._length :] = self.pending.ids if self.pending else ()
        return list(self._ids) if copy else self._ids

    def unfinished_turn(self) -> list[int]:
        """The ids of a turn that was aborted or paused part of the way through."""
        ids: list[int] = []
        for segment in reversed(self.segments):
            if self.pending or segment.origin == "env" or segment.finish not in MID_TURN:
                break
            ids[:0] = segment.ids
        return ids

    def checksum_with(self, sampled: list[int]) -> int:
        """The checksum of the whole sequence, once these ids are added."""
        before = checksum(self.pending.ids, self._crc) if self.pending else self._crc
        return checksum(sampled, before)

    def add(self, sampled: PolicySegment) -> None:
        del self._ids[self._length :]
        for segment in (self.pending, sampled) if self.pending else (sampled,):
            self.segments.append(segment)
            self._ids += segment.ids
        self.pending, self._length, self._crc = None, len(self._ids), sampled.crc
