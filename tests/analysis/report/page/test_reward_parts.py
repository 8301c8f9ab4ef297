import pytest

from rollgym.analysis.report.page.reward_parts import terms_of
from rollgym.rollout.trajectory import RewardParts


@pytest.mark.parametrize(
    "reward, parts, amounts",
    [
        (1, {}, {}),
        (0.3, {"grade": 0.07, "environment": 0.3}, {"grade": 0.07, "turns": 0.23}),
        (0.8, {"score": 0.2, "scorer_weight": 0.25}, {"grade": 0.75, "scorer": 0.05}),
        (1, {"shaped": True}, {}),
        (0.5, {"shaped": True, "before_group": 1}, {"grade": 1, "group shapes": -0.5}),
        (
            -1,
            {"environment": 2, "score": 4, "scorer_weight": 0.5, "shaped": True, "before_group": 2.5},
            {"grade": 0.5, "turns": 0.5, "scorer": 2, "shapes": -0.5, "group shapes": -3.5},
        ),
    ],
)
def test_the_terms_add_up_to_the_reward(reward, parts, amounts):
    terms = terms_of(reward, RewardParts(**{"grade": 1, "environment": 1} | parts))
    found = {term.name: term.weight * term.value for term in terms}
    assert found == pytest.approx(amounts)
    assert not terms or sum(found.values()) == pytest.approx(reward)
