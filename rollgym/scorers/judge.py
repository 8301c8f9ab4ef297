"""Grades a response against a rubric, by asking a chat model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rollgym.core.records import Reward
from rollgym.core.task import Message
from rollgym.core.transcript import Transcript
from rollgym.errors import InputError
from rollgym.policies.chat.model import ChatModel
from rollgym.scorers.verdicts import (
    UNJUDGED,
    Juror,
    Question,
    Verdict,
    as_data,
    as_work,
    before_the_policy,
    lowest_score,
)


class Judge(Juror):
    """Grades a response against a rubric, by asking a chat model.

    Use it as `async with Judge(ChatModel(url, model), rubric) as judge`, or give it to a `Scorer`.

    `rubric` is a criterion, a list of them, or a mapping from each to its weight. The reward is the weighted
    share that are met. With `temperature=None`, the API chooses; some reasoning models take no other.
    `max_tokens` limits the judge's reply.

    The judge is asked to end with a line such as `VERDICT 3f9a1c0b7d2e4a68: yes, no`, with a word for each
    criterion, and the last such line counts. The code differs for each response, so a fake judge in a test
    must copy it from the last line of the system message.
    """

    def __init__(
        self,
        model: ChatModel,
        rubric: str | Iterable[str] | Mapping[str, float],
        *,
        temperature: float | None = 0.0,
        max_tokens: int | None = None,
    ) -> None:
        self._weights = _weights_of(rubric)
        criteria = "\n".join(f"{number}. {text}" for number, text in enumerate(self._weights, 1))
        question = Question(
            f"You grade an assistant's work against these criteria:\n\n{criteria}",
            'the assistant\'s work under "response" or "conversation"',
            "yes or no for each criterion in order, and commas between them",
            ("yes", "no"),
            len(self._weights),
        )
        super().__init__(model, question, temperature, max_tokens)

    @property
    def identity(self) -> dict[str, Any]:
        """What decides an open judge's grades, for settings and caches."""
        return self._identity(rubric=[[criterion, weight] for criterion, weight in self._weights.items()])

    async def grade(
        self,
        response: str | Iterable[Message | Mapping[str, Any]],
        *,
        question: str | None = None,
        reference: object = None,
    ) -> Reward:
        """Grade a text, or messages with their `tool_calls`. The judge's reasons are the note `judge`.

        A response that the judge cannot grade, as when it is too long or trips a filter, gets 0, with the
        cause in that note. If the judge cannot grade an empty one either, this raises `Refused` or
        `Unavailable`, which fail the episode. So does an outage, or an account's limit.
        """
        work, given = as_work(response), {"question": question, "reference": reference}
        name = "response" if isinstance(work, str) else "conversation"
        verdict = await self._verdict_on(given | {name: as_data(work)})
        if not isinstance(verdict, Verdict):
            await self._require_verdict(given | {name: as_data(before_the_policy(work))})
            return lowest_score(verdict)
        weights = self._weights.values()
        earned = math.fsum(
            weight for weight, word in zip(weights, verdict.words, strict=True) if word == "yes"
        )
        return Reward(earned / math.fsum(weights), {UNJUDGED: 0}, notes={"judge": verdict.reasons})

    async def __call__(self, transcript: Transcript) -> Reward:
        """Grade as a scorer. The policy's thoughts are left out, since no user would read them."""
        return await self.grade(transcript.visible or "", question=transcript.question)


def _weights_of(rubric: str | Iterable[str] | Mapping[str, float]) -> dict[str, float]:
    if isinstance(rubric, Mapping):
        weights = dict(rubric)
    else:
        weights = dict.fromkeys([rubric] if isinstance(rubric, str) else rubric, 1.0)
    if not weights:
        raise InputError("a rubric needs at least one criterion")
    for criterion, weight in weights.items():
        if not (isinstance(criterion, str) and criterion.strip()):
            raise InputError(f"a criterion is a sentence, not {criterion!r:.60}")
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            raise InputError(f"the weight of {criterion!r:.60} must be a positive number, not {weight!r}")
    return weights
