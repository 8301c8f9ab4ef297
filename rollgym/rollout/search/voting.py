"""Picks one of several samples. Every tie goes to the earliest."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, get_args

from rollgym.errors import InputError

Rule = Literal["best", "majority", "weighted"]
RULES: tuple[Rule, ...] = get_args(Rule)
#: Samples with equivalent answers have the same number. One without an answer has None, and no vote.
Classes = Sequence[int | None]


def check_rule(rule: str, *, scored: bool) -> None:
    if rule not in RULES:
        raise InputError(f"the rule is one of {', '.join(RULES)}, not {rule!r}")
    if rule != "majority" and not scored:
        raise InputError(f"the rule {rule!r} needs a scorer")


async def classify(answers: Sequence[str | None], same: Callable[[str, str], Awaitable[bool]]) -> Classes:
    """Each answer joins the first earlier one that it is equivalent to."""
    leaders: list[str] = []
    classes: dict[str | None, int | None] = {None: None}
    for answer in answers:
        if answer is not None and answer not in classes:
            for number, leader in enumerate(leaders):
                if await same(leader, answer):
                    classes[answer] = number
                    break
            else:
                classes[answer] = len(leaders)
                leaders.append(answer)
    return [classes[answer] for answer in answers]


def vote_weights(scores: Sequence[float]) -> Sequence[float]:
    """Raw scores go through the logistic function if any is negative, or support would count against."""
    return [(1 + math.tanh(score / 2)) / 2 for score in scores] if min(scores) < 0 else scores


def pick(
    rule: Rule, among: Sequence[int], scores: Sequence[float], weights: Sequence[float], classes: Classes
) -> int:
    """Pick one sample by a rule. `among` lists places in the other three, in ascending order."""
    camps: defaultdict[int, list[int]] = defaultdict(list)
    for at in among if rule != "best" else ():
        if (number := classes[at]) is not None:
            camps[number].append(at)
    if rule == "majority":
        return max(camps.values(), key=len, default=among)[0]
    winners = max(camps.values(), key=lambda camp: math.fsum(weights[at] for at in camp), default=among)
    return max(winners, key=scores.__getitem__)
