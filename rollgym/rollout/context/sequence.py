"""The ledger of one token sequence. Ids are only ever added to its end."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from rollgym.rollout.context.framing import TokenisedPrompt
from rollgym.rollout.segments import MID_TURN, EnvSegment, EpisodeSequence, PolicySegment, Segment, checksum


class TokenSequence:
    def __init__(self, prompt: TokenisedPrompt) -> None:
        self.prompt = prompt
        self.segments: list[Segment] = []
        #: The episode's finished sequences, and how many response tokens came before this one's segments.
        self.earlier: tuple[EpisodeSequence, ...] = ()
        self.earlier_tokens = 0
        #: What this sequence was before its first turn.
        self.start = EpisodeSequence(prompt=prompt.ids, messages=prompt.messages, tools=prompt.tools)
        #: An observation joins the segments only with the tokens that answer it.
        self.pending: EnvSegment | None = None
        #: The first `_length` are the prompt's and the segments'. Those of `pending` may follow.
        self._ids = list(prompt.ids)
        self._length = len(self._ids)
        self._crc = prompt.crc

    @classmethod
    def restore(cls, sequences: Sequence[EpisodeSequence], pending: EnvSegment | None, cut: int = 0) -> Self:
        """The ledger of the last of an episode's sequences. `cut` is what the limit took from its task."""
        *earlier, last = sequences
        crc = checksum(last.prompt)
        sequence = cls(TokenisedPrompt(last.prompt, crc, last.thinking, cut, last.messages, last.tools))
        sequence.earlier, sequence.start, sequence.pending = (
            tuple(earlier),
            replace(last, segments=()),
            pending,
        )
        sequence.earlier_tokens = sum(one.response_tokens for one in (*earlier, sequence.start))
        for segment in last.segments:
            sequence.segments.append(segment)
            sequence._ids += segment.ids
            crc = checksum(segment.ids, crc)
        sequence._length, sequence._crc = len(sequence._ids), crc
        return sequence

    def followed_by(self, start: EpisodeSequence) -> Self:
        """The episode's next sequence."""
        following = self.restore([start], None, self.prompt.cut)
        following.earlier = self.sequences()
        following.earlier_tokens += self.earlier_tokens + self._length - len(self.prompt.ids)
        return following

    def sequences(self) -> tuple[EpisodeSequence, ...]:
        """The episode's sequences so far, this one last."""
        return (*self.earlier, replace(self.start, segments=tuple(self.segments)))

    @property
    def response_tokens(self) -> int:
        """The length of the responses of all the episode's sequences."""
        return self.earlier_tokens + len(self) - len(self.prompt.ids)

    @property
    def in_first_turn(self) -> bool:
        return self.pending is None and all(
            segment.origin == "policy" and segment.finish in MID_TURN for segment in self.segments
        )

    def restarted(self, prompt: TokenisedPrompt, seconds: float, calls: int) -> Self:
        """The sequence that follows when the environment replaces the context with `prompt`."""
        said = [m for segment in self.segments if segment.origin == "env" for m in segment.messages]
        known = {(message.role, message.content) for message in (*self.start.messages, *said)}
        # What is new in the prompt stands for the observation, wherever the episode is read as one story.
        news = tuple(m for m in prompt.messages if m.role != "assistant" and (m.role, m.content) not in known)
        answer = EnvSegment(text="", seconds=seconds, messages=news, calls=calls)
        start = EpisodeSequence(
            prompt=prompt.ids,
            messages=prompt.messages,
            tools=prompt.tools,
            cause="restart",
            observation=answer.placed_at(len(prompt.ids)),
            thinking=prompt.opens_thought,
        )
        return self.followed_by(start)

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
            self.segments.append(segment.placed_at(len(self._ids) - len(self.prompt.ids)))
            self._ids += segment.ids
        self.pending, self._length, self._crc = None, len(self._ids), sampled.crc
