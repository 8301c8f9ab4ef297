"""What a policy was asked and what it did, whether that comes from a record or from a trainer's log."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollgym.core.records import Action
from rollgym.core.text import closing_body
from rollgym.envs.math.answers import last_answer
from rollgym.rollout.trajectory import Trajectory

_RESULT = "(?:result|information|tool_response)"


class Conduct(NamedTuple):
    question: str
    #: The accepted answers, as text. Empty if they are not known.
    golds: list[str]
    #: The answer that was graded, if that is known. It may have been normalised.
    answer: str | None
    actions: tuple[Action, ...]
    #: What answered each of the actions.
    observations: tuple[str, ...] = ()

    @classmethod
    def of(cls, episode: Trajectory) -> "Conduct":
        gold = episode.notes.get("gold", episode.gold) or ""
        # The gold may be a worked solution, as in GSM8K and MATH.
        gold = last_answer(gold, "####") or gold
        shown = (segment for segment in episode.all_segments if segment.origin == "env")
        observations = tuple(
            one.text or "".join(message.content for message in one.messages) for one in shown
        )
        return cls(episode.question or "", gold.splitlines(), episode.answer, episode.actions, observations)

    @classmethod
    def logged(cls, prompt: str, response: str, truth: object) -> "Conduct":
        """In a log, the turns and the tools' results are one text."""
        *earlier, last = re.split(f"</{_RESULT}>", response)
        pairs = [(*re.split(f"<{_RESULT}>", one, maxsplit=1), "") for one in earlier]
        turns = [text[: text.rfind(">") + 1] for text, *_ in pairs]
        shown = tuple(pair[1] for pair in pairs)
        return cls(prompt, list(_texts_in(truth)), None, tuple(map(Action, (*turns, last))), shown)

    @property
    def reply(self) -> str:
        """The last turn, without its thought. Search-R1's answers may stand in one that was never closed."""
        if not self.actions:
            return ""
        last = self.actions[-1]
        return last.reply or (last.text if closing_body(last.text, "answer") else "")


def _texts_in(truth: object) -> Iterator[str]:
    if isinstance(truth, dict):
        truth = truth.get("target", truth.get("ground_truth"))
    for item in truth if isinstance(truth, list) else [truth]:
        if isinstance(item, str | int | float):
            yield str(item)
