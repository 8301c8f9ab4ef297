"""Plays turns that are given as text, with no model and no tokens."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec.structs import replace

from rollgym.core.records import Action, Call, ContextUse, Observation, Reward
from rollgym.core.settings import Limits
from rollgym.core.task import Task
from rollgym.core.text import stop_end
from rollgym.core.thoughts import THINK_TAGS, ThoughtMarkers
from rollgym.envs.episode.loop import Ending, Graded, Interruption, play
from rollgym.envs.episode.session import NextTurn, Playable, Session
from rollgym.tools.call_formats import NATIVE, TAGS, tag_call
from rollgym.tools.tool import RESERVED_TAGS, Tool


class WrittenFormat(Protocol):
    """How the model that wrote some text spells its turns."""

    @property
    def markers(self) -> ThoughtMarkers: ...
    @property
    def opens_thought(self) -> bool: ...
    def offering(self, tools: Sequence[Tool]) -> "WrittenFormat": ...
    def calls(self, text: str, thinking: bool) -> tuple[Call, ...]: ...
    def turns(self, logged: str) -> list[str]: ...
    def without_end(self, turn: str) -> str: ...


def written_action(
    text: str, wanted: NextTurn, after: Observation | None, log_format: WrittenFormat | None = None
) -> Action:
    """The action that this text makes, up to its first stop tag."""
    markers = log_format.markers if log_format else THINK_TAGS
    if after is not None and markers.opens(after.text):
        wanted = wanted._replace(thinking=True)
    if (
        log_format
        and log_format.opens_thought
        and (wanted.number == 0 or (after and (after.messages or after.restart)))
    ):
        wanted = wanted._replace(thinking=True)
    quoted = 0 if wanted.answers_in_thought else markers.quoted_answers(text, wanted.thinking)
    end = stop_end(text, wanted.turn.stop, quoted)
    action = wanted.action(text[:end], "eos" if end is None else "tag", markers)
    return replace(action, calls=log_format.calls(action.text, action.thinking)) if log_format else action


class WrittenContext:
    """Gives out `texts` as turns. With `split`, what follows a stop tag in a text is the next turn.

    `tools` gives the episode's tools, and `tagged_tools` those whose tags are read as native calls.
    """

    def __init__(
        self,
        texts: Iterable[str],
        *,
        split: bool = False,
        log_format: WrittenFormat | None = None,
        tools: Callable[[], Sequence[Tool]] = tuple,
        tagged_tools: Callable[[], Sequence[Tool]] = tuple,
    ) -> None:
        self._tools, self._tagged_tools = tools, tagged_tools
        self._texts, self._split, self._log_format = texts, split, log_format
        self._waiting: deque[str] | None = None
        #: The prompt, and each observation that was shown.
        self.observations: list[Observation] = []

    def append(self, observation: Observation, calls: int = 0) -> None:
        self.observations.append(observation)

    def use(self) -> ContextUse:
        return ContextUse()

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if self._waiting is None:
            self._waiting = deque(self._texts)
        if not self._waiting:
            return Ending("completed")
        text = self._waiting.popleft()
        if self._log_format:
            self._log_format = self._log_format.offering(self._tools())
            text = self._log_format.without_end(text)
        after = self.observations[-1] if self.observations else None
        action = written_action(text, wanted, after, self._log_format)
        if not action.calls:
            action = self._tag_as_call(text, wanted, after) or action
        if self._split and (rest := text[len(action.text) :]).strip():
            self._waiting.appendleft(rest)
        return action

    def _tag_as_call(self, text: str, wanted: NextTurn, after: Observation | None) -> Action | None:
        """The turn as a native call, if its first stop tag is a tool's."""
        if not (tools := self._tagged_tools()):
            return None
        stop = (*wanted.turn.stop, *TAGS.stops(tools))
        wanted = wanted._replace(turn=replace(wanted.turn, stop=stop))
        action = written_action(text, wanted, after, self._log_format)
        calls = tag_call(action.text, tools)
        return replace(action, calls=calls, finish="eos") if calls else None


async def grade_response(
    env: Playable,
    task: Task,
    response: str | list[str],
    max_turns: int | None = None,
    log_format: WrittenFormat | None = None,
    *,
    tags_too: bool = False,
) -> Reward:
    """The whole reward of `play_response`."""
    return (await play_response(env, task, response, max_turns, log_format, tags_too=tags_too)).reward


async def play_response(
    env: Playable,
    task: Task,
    response: str | list[str],
    max_turns: int | None = None,
    log_format: WrittenFormat | None = None,
    *,
    tags_too: bool = False,
) -> Graded:
    """Play a list of turns, or one logged text that is split at the stop tags, and grade it.

    With `tags_too`, a tool's tag is a call even under native calls. That is for an environment's own
    junk and references, which are written once for all models.
    """

    def tagged_tools() -> Sequence[Tool]:
        tools = env.rollgym_binding.tools
        offered = tools.offered if tags_too and tools.format is NATIVE else ()
        return [tool for tool in offered if tool.name not in RESERVED_TAGS]

    def policy_parts(logged: str) -> Iterable[str]:
        for turn in log_format.turns(logged) if log_format else [logged]:
            yield from env.policy_parts(turn)  # not before the reset, whose state it may read

    logged = isinstance(response, str)
    texts = policy_parts(response) if isinstance(response, str) else response
    context = WrittenContext(
        texts,
        split=logged,
        log_format=log_format,
        tools=lambda: env.rollgym_binding.tools.offered,
        tagged_tools=tagged_tools,
    )
    outcome = await play(Session(env, task, seed=0, limits=Limits(turns=max_turns)), context)
    assert isinstance(outcome, Graded)
    return outcome
