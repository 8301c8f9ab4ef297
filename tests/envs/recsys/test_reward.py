import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import InputError, make_env
from rollgym.trainers import onerec, verl
from tests.support.recsys import sid

GOLD = sid(1, 2, 3, marked=True)
THOUGHT = "<think>the user likes cooking</think>"


def score(response, gold=GOLD, **options):
    return verl.compute_score("video", response, gold, env="recsys", **options)


@pytest.mark.parametrize("thought", ["", THOUGHT, "reasoning</think>"])
@pytest.mark.parametrize("think", [True, False])
def test_credit_grows_with_the_matching_prefix(thought, think):
    guesses = [(1, 2, 3), (1, 2, 9), (1, 9, 9), (9, 9, 9), (9, 2, 3)]
    rewards = [score(thought + sid(*guess), think=think)["score"] for guess in guesses]
    assert rewards == pytest.approx([1, 0.6, 0.2, 0, 0])


def test_four_levels_earn_odd_sevenths():
    gold = "<a_1><b_2><c_3><d_4>"
    guesses = ["<a_1><b_0><c_3><d_4>", "<a_1><b_2><c_0><d_4>", "<a_1><b_2><c_3><d_0>", gold, gold[:-5]]
    assert [7 * score(guess, gold)["score"] for guess in guesses] == pytest.approx([1, 3, 5, 7, 0])


@pytest.mark.parametrize(
    "response",
    [
        f"<think>{GOLD}</think>",
        f"<think>{GOLD}</think>{sid(9, 9, 9)}",
        f"<think>{GOLD}",
        f"{THOUGHT}<think>{GOLD}",
    ],
)
@pytest.mark.parametrize("think", [True, False])
def test_the_target_inside_a_thought_earns_nothing(response, think):
    scores = score(response, think=think)
    assert (scores["score"], scores["target_in_thought"], scores["pass_rate"]) == (0, 1, 1)


@pytest.mark.parametrize("guess", [(1, 2, 7), (1, 2, "04"), (1, 2, "9" * 5000), (1, 2, "٤")])
def test_with_a_catalogue_a_sid_that_names_no_item_earns_nothing(catalog, guess):
    assert score(sid(*guess))["score"] == pytest.approx(0.6)
    scores = score(sid(*guess), catalog=str(catalog))
    assert (scores["score"], scores["valid"]) == (0, 0)


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=12))
def test_a_list_earns_the_mean_of_its_distinct_sids(guesses):
    alone = [score(sid(*guess))["score"] for guess in set(guesses)]
    assert score("".join(sid(*guess) for guess in guesses))["score"] == pytest.approx(sum(alone) / len(alone))


LIST = sid(1, 2, 9) + GOLD + GOLD + sid(4, 9, 9)


@pytest.mark.parametrize(
    ("response", "upstream", "variant"),
    [
        # format_reward, partial_hit_reward, hit_reward, pass_rate, pass_at_1
        (THOUGHT + GOLD, (1, 100, 1, 1, 1), (1, 5, 1, 1, 1)),
        (GOLD, (0, 100, 0, 1, 0), (0, 5, 1, 1, 1)),
        (THOUGHT + LIST, (1, 211 / 4, 1 / 4, 1, 0), (1, 14 / 4, 1 / 4, 1, 0)),
        (f"<think>{GOLD}</think>{sid(1, 9, 9)}", (1, 50.5, 0, 1, 0), (1, 3, 0, 1, 0)),
        ("<think>1234 5678\n90</think>", (0, 0, 0, 0, 0), (0, 0, 0, 0, 0)),
    ],
)
def test_the_presets_give_their_sources_values(response, upstream, variant):
    gold = GOLD + sid(4, 5, 6, marked=True)
    names = ("format_reward", "partial_hit_reward", "hit_reward", "pass_rate", "pass_at_1")
    assert onerec.compute_score("video", response, gold, {}) == dict(
        zip(names, upstream, strict=True), score=upstream[4]
    )
    ours = onerec.compute_score("video", response, gold, {}, preset="openonerec-135")
    assert ours == dict(zip(names, variant, strict=True), score=variant[1])


def test_any_metric_can_be_the_reward():
    rewards = [
        score(sid(1, 2, 9), reward=name)["score"] for name in ("exact", "level_2", "partial_hit_reward")
    ]
    assert rewards == [0, 1, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "recall"}, "`reward` is a metric"),
        ({"constrained": True}, "needs the option `catalog`"),
        ({"preset": "openonerec", "force_prefix": True}, "gives 0 to every response"),
        ({"switch": "think", "think": False}, "need a thought"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        make_env("recsys", **options)


def test_history_quoted_in_the_ground_truths_thought_is_no_target():
    gold, response = f"<think>{sid(2, 9, 4)}</think>{GOLD}", THOUGHT + sid(2, 9, 4)
    assert (score(response, gold)["score"], score(GOLD, gold)["score"]) == (0, 1)
    assert onerec.compute_score("video", response, gold)["score"] == 1


@pytest.mark.parametrize("gold", ["<s_a_1> <s_b_2> <s_c_3>", sid(1, 2) + GOLD])
def test_a_broken_target_is_not_taken_for_a_shorter_sid(gold):
    with pytest.raises(InputError, match="broken SID"):
        score(sid(1, 2, 9), gold)


def test_a_written_response_cannot_earn_a_beams_metric(catalog):
    with pytest.raises(InputError, match="has no beam"):
        score(GOLD, catalog=str(catalog), beam=4, reward="recall@4")
