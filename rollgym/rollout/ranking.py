"""Ranks a group's episodes, by asking a chat model which of each two is better."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from msgspec.structs import replace

from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.records import Reward
from rollgym.core.task import Message, shortened
from rollgym.errors import InputError, RollgymError, TooLong
from rollgym.policies.chat.model import ChatModel
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.scorers.verdicts import UNJUDGED, Juror, Question, Verdict, Work, as_data, lowest_score

#: The points of the response that is shown first. The other has the rest of 1.
_POINTS = {"first": 1.0, "second": 0.0, "tie": 0.5}
_REASON_CHARACTERS = 400


class RankingJudge(Juror):
    """A group shape that pays each episode for the share of its comparisons that it wins, from 0 to 1.

    The judge reads each two episodes in both orders, so no position has an advantage. `criterion` says what
    makes one better. The reward is `weight` parts that share, and the rest the reward that it had.
    A tie counts half, and a group of one earns 0.5. `temperature` and `max_tokens` are as for a `Judge`.

    The judge gets a JSON object with the keys `question`, `first` and `second`. Its verdict line is a
    `Judge`'s, with one word: `first`, `second` or `tie`.
    """

    def __init__(
        self,
        model: ChatModel,
        criterion: str,
        *,
        weight: float = 1.0,
        temperature: float | None = 0.0,
        max_tokens: int | None = None,
    ) -> None:
        if not (isinstance(criterion, str) and criterion.strip()):
            raise InputError(f"a criterion is a sentence, not {criterion!r:.60}")
        if not 0 < weight <= 1:
            raise InputError(f"a ranking's weight is above 0 and at most 1, not {weight}")
        self._criterion, self._weight = criterion, weight
        question = Question(
            f"You compare two attempts at a task, and say which is better by this criterion:\n\n{criterion}",
            'the attempts under "first" and "second"',
            "the name of the better attempt, or tie",
            tuple(_POINTS),
        )
        super().__init__(model, question, temperature, max_tokens)

    @property
    def identity(self) -> dict[str, Any]:
        """What decides an open judge's rewards."""
        return self._identity(criterion=self._criterion, weight=self._weight)

    async def __call__(self, episodes: Sequence[Trajectory]) -> list[Reward]:
        """The episodes' rewards. The judge reads what a user would, and so none of the policy's thoughts."""
        transcripts = list(map(transcript_of, episodes))
        question: str | None = None
        works: list[Work] = [(Message("user", one.question), *one.visible) for one in transcripts]
        if len({one.question for one in transcripts}) == 1:  # as it is unless a role answers another
            question, works = transcripts[0].question, [one.visible or "" for one in transcripts]
        # Episodes that read the same are asked about once, and tie with each other.
        distinct = [work for at, work in enumerate(works) if work not in works[:at]]
        kinds = list(map(distinct.index, works))
        async with self:
            ranks = await self._rank(question, distinct, Counter(kinds)) if works else []
        return [
            replace(
                ranks[kind],
                value=self._weight * ranks[kind].value + (1 - self._weight) * (episode.reward or 0),
            )
            for episode, kind in zip(episodes, kinds, strict=True)
        ]

    async def _rank(self, question: str | None, works: Sequence[Work], copies: Counter[int]) -> list[Reward]:
        pairs = list(permutations(range(len(works)), 2))
        asked = (self._compare(question, works[first], works[second]) for first, second in pairs)
        outcomes = dict(zip(pairs, await gather_or_cancel(asked), strict=True))
        suspects = {
            at for pair, outcome in outcomes.items() if not isinstance(outcome, Verdict) for at in pair
        }
        unjudged = await self._unjudgeable(question, {at: works[at] for at in sorted(suspects)})

        points = {at: float(copies[at] - 1) for at in copies}  # two ties with each copy
        reasons: defaultdict[int, list[str]] = defaultdict(list)
        for (first, second), outcome in outcomes.items():
            if first in unjudged or second in unjudged:
                earned = float(first not in unjudged), float(second not in unjudged)
            else:
                earned = _points(outcome, works[first], works[second])
            said = outcome.reasons if isinstance(outcome, Verdict) else str(outcome)
            for place, own, rival, won in (
                ("first", first, second, earned[0]),
                ("second", second, first, earned[1]),
            ):
                points[own] += won * copies[rival]
                reasons[own].append(
                    f"Shown {place}, it earned {won:g}: {shortened(said, _REASON_CHARACTERS)}"
                )
        comparisons = 2 * (copies.total() - 1)
        return [
            lowest_score(unjudged[at])
            if at in unjudged
            else Reward(
                points[at] / comparisons if comparisons else 0.5,
                {UNJUDGED: 0},
                notes={"judge": "\n\n".join(reasons[at]) or "No other episode differs from it."},
            )
            for at in range(len(works))
        ]

    async def _compare(self, question: str | None, first: Work, second: Work) -> Verdict | RollgymError:
        return await self._verdict_on(
            {"question": question, "first": as_data(first), "second": as_data(second)}
        )

    async def _unjudgeable(self, question: str | None, suspects: dict[int, Work]) -> dict[int, RollgymError]:
        """Those that get no verdict even beside an empty attempt, with the cause."""
        outcomes = await gather_or_cancel(self._compare(question, work, "") for work in suspects.values())
        found = {at: one for at, one in zip(suspects, outcomes, strict=True) if not isinstance(one, Verdict)}
        if found:
            await self._require_verdict({"question": question, "first": "", "second": ""})
        return found


def _points(outcome: Verdict | RollgymError, first: Work, second: Work) -> tuple[float, float]:
    """Neither gains by keeping the judge from a verdict. A pair that is too long goes to the shorter."""
    if isinstance(outcome, Verdict):
        return _POINTS[outcome.words[0]], 1 - _POINTS[outcome.words[0]]
    if isinstance(outcome, TooLong):
        one, other = (len(str(as_data(work))) for work in (first, second))
        return float(one < other), float(other < one)
    return 0.0, 0.0
