"""Plays turns that are given as text, with no model and no tokens."""

from collections import deque
from collections.abc import Iterable

from rollgym.core.records import Action, Observation, Reward
from rollgym.core.tags import opens_thought, stop_end
from rollgym.core.task import Task
from rollgym.envs.loop import Ending, Graded, Interruption, play
from rollgym.envs.session import NextTurn, Playable, Session


def written_action(text: str, wanted: NextTurn, after: Observation | None) -> Action:
    """The action that this text makes, up to its first stop tag."""
    if after is not None and opens_thought(after.text):
        wanted = wanted._replace(thinking=True)
    end = stop_end(text, wanted.turn.stop)
    return wanted.action(text[:end], "eos" if end is None else "tag")


class WrittenContext:
    """Gives out `texts` as turns. With `split`, what follows a stop tag in a text is the next turn."""

    def __init__(self, texts: Iterable[str], *, split: bool = False) -> None:
        self._texts, self._split = texts, split
        self._waiting: deque[str] | None = None
        #: The prompt, and each observation that was shown.
        self.observations: list[Observation] = []

    def append(self, observation: Observation, calls: int = 0) -> None:
        self.observations.append(observation)

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if self._waiting is None:
            self._waiting = deque(self._texts)
        if not self._waiting:
            return Ending("completed")
        text = self._waiting.popleft()
        action = written_action(text, wanted, self.observations[-1] if self.observations else None)
        if self._split and (rest := text[len(action.text) :]).strip():
            self._waiting.appendleft(rest)
        return action


async def grade_response(
    env: Playable, task: Task, response: str | list[str], max_turns: int | None = None
) -> Reward:
    """The whole reward of `play_response`."""
    return (await play_response(env, task, response, max_turns)).reward


async def play_response(
    env: Playable, task: Task, response: str | list[str], max_turns: int | None = None
) -> Graded:
    """Play a list of turns, or one logged text that is split at the stop tags, and grade it."""

    def policy_parts(logged: str) -> Iterable[str]:
        yield from env.policy_parts(logged)  # not before the reset, whose state it may read

    logged = isinstance(response, str)
    context = WrittenContext(policy_parts(response) if isinstance(response, str) else response, split=logged)
    outcome = await play(Session(env, task, seed=0, max_turns=max_turns), context)
    assert isinstance(outcome, Graded)
    return outcome
