"""A context that gives the loop a stored episode's turns, as the environment got them the first time."""

from collections.abc import Sequence

from msgspec.structs import replace

from rollgym.core.records import Action, ContextUse, Finish, Observation
from rollgym.envs.episode.loop import Ending
from rollgym.envs.episode.session import NextTurn
from rollgym.formats.chat_format import ChatFormat
from rollgym.rollout.segments import MID_TURN, EnvSegment, PolicySegment, Segment
from rollgym.rollout.trajectory import Trajectory

# Enough of a prompt's end to see whether its template opened a thought.
_PROMPT_TAIL = 32


class RecordedContext:
    """`chat` is the format of the model that played, or None for a chat API."""

    def __init__(self, episode: Trajectory, chat: ChatFormat | None) -> None:
        self._episode, self._chat = episode, chat
        self._turns, self._observations = _split(episode.segments)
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
        return ContextUse()

    async def generate(self, wanted: NextTurn) -> Action | Ending:
        episode = self._episode
        if self._played == len(self._turns):
            self._asked_beyond_the_end = episode.status == "completed"
            return Ending("truncated", episode.reason)
        pieces = self._turns[self._played]
        action = self._action(pieces, wanted)
        self._played += 1
        is_last = self._played == len(self._turns)
        if is_last and episode.reason in ("tokens", "context") and _was_cut_by_a_limit(pieces, wanted):
            return Ending("truncated", episode.reason, action)
        return action

    def _action(self, pieces: Sequence[PolicySegment], wanted: NextTurn) -> Action:
        last, chat = pieces[-1], self._chat
        finish: Finish = "length" if last.finish in ("abort", "step") else last.finish
        if chat is None:
            return replace(wanted._replace(thinking=False).action(last.text, finish), calls=last.tool_calls)
        tokenizer = chat.template.tokenizer
        text = tokenizer.decode([token for piece in pieces for token in piece.ids])
        text = text[: len(text) - last.trim]
        if self._played:
            before = self._observations[self._played - 1].text
        else:
            before = tokenizer.decode(self._episode.prompt[-_PROMPT_TAIL:])
        wanted = wanted._replace(thinking=wanted.thinking or chat.markers.opens(before))
        calls = chat.parse(text, wanted.thinking).calls if chat.native else ()
        ranked = tuple(text for text, _ in last.ranked)
        return replace(wanted.action(text, finish, chat.markers), calls=calls, ranked=ranked)

    def _is_as_stored(self, observation: Observation) -> bool:
        """True also where that cannot be told, as for an observation that was cut or never shown."""
        texts = [message.content for message in observation.messages or ()]
        if not self._played:
            stored = [message.content for message in self._episode.messages]
            return not stored or stored == (texts or [replace(observation, prefill="").text])
        if self._played > len(self._observations) or (segment := self._observations[self._played - 1]).cut:
            return True
        return (texts or [observation.text]) == ([m.content for m in segment.messages] or [segment.text])


def _split(segments: Sequence[Segment]) -> tuple[list[list[PolicySegment]], list[EnvSegment]]:
    """The turns, each in the pieces that aborts and pauses left, and the observations between them."""
    turns: list[list[PolicySegment]] = []
    observations: list[EnvSegment] = []
    for segment in segments:
        if segment.origin == "env":
            observations.append(segment)
        elif len(turns) > len(observations):
            turns[-1].append(segment)
        else:
            turns.append([segment])
    return turns, observations


def _was_cut_by_a_limit(pieces: Sequence[PolicySegment], wanted: NextTurn) -> bool:
    """Such a turn had no step. One that only used up its own `max_tokens` did."""
    last, own_cap = pieces[-1], wanted.turn.max_tokens
    if last.finish not in ("length", *MID_TURN) or wanted.turn.choices is not None:
        return False
    tokens = last.usage.completion_tokens if last.usage else sum(len(piece.ids) for piece in pieces)
    return tokens != own_cap
