import pytest

from rollgym.core.ranges import Range, mean_range


@pytest.mark.parametrize(
    ("rewards", "low", "high"),
    [
        ([1, None, None], 1 / 3, 1),
        ([0, None], 0, 0.5),
        ([None, None], 0, 1),
        ([0.25, 0.75], 0.5, 0.5),
        ([-13, -100, None], -71, -112 / 3),
        ([5, None], 2.5, 5),
    ],
)
def test_a_failed_episode_may_have_earned_0_or_1_or_any_reward_seen(rewards, low, high):
    assert mean_range(rewards) == pytest.approx((low, high))


def test_the_bounds_may_come_from_other_episodes():
    assert mean_range([1, None], Range(-3, 3)) == (-1, 2)
