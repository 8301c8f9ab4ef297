import numpy as np
import pytest

from rollgym import InputError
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


def test_an_unknown_option_is_named():
    with pytest.raises(InputError, match="no option 'format_score'"):
        compute_score("nq", "", "Paris", {}, env="search-r1", format_score=0.2)
