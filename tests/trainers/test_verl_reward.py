import numpy as np
import pytest

from rollgym import Env, InputError, Observation
from rollgym.errors import Refused, TooLong, Unavailable
from rollgym.trainers.verl import compute_score


@pytest.mark.parametrize("truth", ["Paris", ["Rome", "Paris"], {"target": np.array(["Paris"])}])
def test_a_response_is_scored_without_verl(truth):
    right = compute_score("nq", "<answer>Paris</answer>", truth, {"index": 3}, env="search-r1")
    wrong = compute_score("nq", "<answer>Oslo</answer>", truth, None, env="search-r1", answer_reward=0.1)
    assert (right["score"], right["exact_match"], wrong["score"]) == (
        1,
        1,
        0.1,
    ) and right.keys() == wrong.keys()


def judged(error, asked):
    class Judged(Env):
        async def areset(self, task, *, seed=None):
            return Observation(task.prompt)

        async def astep(self, action):
            return None

        async def agrade(self, actions):
            asked.append(actions)
            raise error("the judge gave no verdict")

    return Judged


@pytest.mark.parametrize("error, tries", [(Unavailable, 3), (Refused, 1)])
def test_a_failure_is_raised_and_only_an_outage_is_tried_again(error, tries):
    asked = []
    with pytest.raises(error, match="no verdict"):
        compute_score("nq", "Paris", "Paris", env=judged(error, asked))
    assert len(asked) == tries


def test_a_response_that_is_too_long_for_its_judge_is_graded():
    assert compute_score("nq", "Paris", "Paris", env=judged(TooLong, []))["score"] == 0


def test_an_unknown_option_is_named():
    with pytest.raises(InputError, match="no option 'format_score'"):
        compute_score("nq", "", "Paris", {}, env="search-r1", format_score=0.2)
