"""A context that gives the loop a stored episode's turns, as the environment got them the first time."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.core.records import Action, ContextUse, Observation
from rollgym.envs.episode.loop import Ending
from rollgym.envs.episode.session import NextTurn
from rollgym.errors import InputError
from rollgym.rollout.segments import MID_TURN, EnvSegment, EpisodeSequence, PolicySegment
from rollgym.rollout.trajectory import Trajectory


class _Turn(NamedTuple):
    """A turn in the pieces that aborts and pauses left, with the observation before it, if there is one."""

    pieces: list[PolicySegment]
    observation: EnvSegment | None
    sequence: EpisodeSequence
    #: How many tokens of its sequence stand before it.
    start: int


class RecordedContext:
    """Hands out `actions`, which are the episode's. `limit` is that of the model's context."""

    def __init__(self, episode: Trajectory, actions: Sequence[Action], limit: int | None = None) -> None:
        self._episode, self._actions, self._limit = episode, actions, limit
        self._turns = _turns_of(episode)
        if len(actions) != len(self._turns):
            raise InputError(
                f"{episode.label} has {len(actions)} actions, but the tokens of {len(self._turns)}"
            )
        self._played = 0
        #: Where the environment first said something else than it had, if it did.
        self.difference: str | None = None
        self._asked_beyond_the_end = False

    @property
    def mismatch(self) -> str | None:
        """Why the stored tokens no longer fit the episode, once it is over."""
        if self._played < len(self._turns):
            return f"the environment now ends the episode after turn {self._played} of {len(self._turns)}"
        if self._asked_beyond_the_end:
            return f"the environment now goes on after turn {self._played}, which was the last"
        return None

    def append(self, observation: Observation, calls: int = 0) -> None:
        if self.difference is None and not self._is_as_stored(observation):
            self.difference = f"the answer to turn {self._played}" if self._played else "the prompt"

    def use(self) -> ContextUse:
        turn = self._turns[self._played - 1]
        if usage := turn.pieces[-1].usage:
            return ContextUse(usage.prompt_tokens + usage.completion_tokens)
        return ContextUse(turn.start + sum(len(piece.ids) for piece in turn.pieces), self._limit)

    async def generate(self, wanted: NextTurn) -> Action | Ending:
        episode = self._episode
        if self._played == len(self._turns):
            self._asked_beyond_the_end = episode.status == "completed"
            return Ending("truncated", episode.reason)
        pieces = self._turns[self._played].pieces
        action = replace(self._actions[self._played], last=wanted.last)
        self._played += 1
        is_last = self._played == len(self._turns)
        if is_last and episode.reason in ("tokens", "context") and _was_cut_by_a_limit(pieces, wanted):
            return Ending("truncated", episode.reason, action)
        return action

    def _is_as_stored(self, observation: Observation) -> bool:
        """True also where that cannot be told, as for an observation that was cut or never shown."""
        texts = [message.content for message in observation.messages or ()]
        if self._played and self._played == len(self._turns):
            return True
        turn = self._turns[self._played] if self._turns else None
        is_prompt = turn is None or not self._played or _follows_a_restart(turn)
        if self._played and observation.restart != is_prompt:
            return False
        if is_prompt:
            stored = [message.content for message in (turn.sequence if turn else self._episode).messages]
            return not stored or stored == (texts or [replace(observation, prefill="").text])
        if turn is None or (segment := turn.observation) is None or segment.cut:
            return True
        said = segment.text[: len(segment.text) - segment.trim]
        return (texts or [observation.text]) == ([m.content for m in segment.messages] or [said])


def _turns_of(episode: Trajectory) -> list[_Turn]:
    """Those that the environment got, so no summaries."""
    turns: list[_Turn] = []
    observation: EnvSegment | None = None
    for sequence in episode.sequences:
        observation, length = sequence.observation or observation, len(sequence.prompt)
        for segment in sequence.segments:
            if segment.origin == "env":
                observation = segment
            elif segment.summary:
                pass
            elif observation is None and turns:
                turns[-1].pieces.append(segment)
            else:
                turns.append(_Turn([segment], observation, sequence, length))
                observation = None
            length += len(segment.ids)
    return turns


def _follows_a_restart(turn: _Turn) -> bool:
    """Whether the environment wrote the turn's whole context."""
    return turn.sequence.cause == "restart" and turn.start == len(turn.sequence.prompt)


def _was_cut_by_a_limit(pieces: Sequence[PolicySegment], wanted: NextTurn) -> bool:
    """Such a turn had no step. One that only used up its own `max_tokens` did."""
    last, own_cap = pieces[-1], wanted.turn.max_tokens
    if last.finish not in ("length", *MID_TURN) or wanted.turn.choices is not None:
        return False
    tokens = last.usage.completion_tokens if last.usage else sum(len(piece.ids) for piece in pieces)
    return tokens != own_cap
