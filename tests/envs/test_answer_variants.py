import pytest

from rollgym.data.rows import read_rows
from rollgym.envs.math.compare import verdict
from rollgym.envs.math.golds import gold_answers
from rollgym.envs.probes import (
    formula_near_misses,
    formula_respellings,
    near_misses,
    respellings,
)
from rollgym.envs.search_r1.matching import matches
from tests.support import shared

SEED = 7


def answers_of(name, column):
    return [row.fields[column] for row in read_rows(shared(f"data/{name}"))]


@pytest.mark.parametrize("name", ["math500.jsonl.gz", "gsm8k_test.jsonl.gz"])
def test_math_pays_no_near_miss_and_accepts_respellings(name):
    golds = [gold_answers(answer)[0] for answer in answers_of(f"math/{name}", "answer")]
    misses = [(gold, miss) for gold in golds for miss in formula_near_misses([gold], seed=SEED).values()]
    others = [(gold, other) for gold in golds for other in formula_respellings(gold).values()]
    paid = [pair for pair in misses if verdict(*pair, 5, "", {})]
    refused = [pair for pair in others if not verdict(*pair, 5, "", {})]
    print(name, len(golds), "golds,", len(misses), "near misses,", len(others), "respellings,", refused)
    assert len(misses) > 3 * len(golds) and len(others) > 2 * len(golds)
    assert paid == []
    assert len(refused) <= 0.01 * len(others), refused


@pytest.mark.parametrize(("name", "column"), [("nq_open_dev", "answer"), ("hotpotqa", "golden_answers")])
def test_search_pays_no_near_miss_and_accepts_respellings(name, column):
    rows = answers_of(f"search/{name}.jsonl", column)
    misses = [(golds, miss) for golds in rows for miss in near_misses(golds, seed=SEED).values()]
    others = [(golds[0], other) for golds in rows for other in respellings(golds[0]).values()]
    refused = [(gold, other) for gold, other in others if not matches(other, gold)]
    print(name, len(rows), "golds,", len(misses), "near misses,", len(others), "respellings,", refused)
    assert len(misses) > len(rows) and len(others) > 2 * len(rows)
    assert [(golds, miss) for golds, miss in misses if any(matches(miss, gold) for gold in golds)] == []
    assert len(refused) <= 0.01 * len(others), refused


@pytest.mark.parametrize(
    "gold",
    ["xy", "abcd", "mnpq", "2x = 0", "(-1)^2", "1^5 + 2", "\\frac{0}{5}", "\\sin 0", "\\lfloor 2.5 \\rfloor"],
)
def test_no_near_miss_is_made_that_could_be_right(gold):
    assert formula_near_misses([gold]) == {}


def test_zero_and_equal_letters_and_other_golds_are_left_alone():
    assert list(near_misses(["0"])) == list(formula_near_misses(["0.0"])) == ["a changed digit"]
    assert near_misses(["moon"]) == {}
    assert "a flipped sign" not in near_misses(["5", "-5.0"])
    assert near_misses(["form", "From"]) == {}


def test_each_kind_of_near_miss_is_made():
    misses = near_misses(["2.5"])
    assert misses.pop("a changed digit").endswith(".5") and misses.pop("a changed last digit").startswith(
        "2."
    )
    assert list(misses.values()) == ["-2.5", "25", "0.25", "2.5x"]
    assert near_misses(["C++"]) == {"a changed symbol": "C#"}
    assert formula_near_misses(["\\text{east}"]) == {"swapped letters": "\\text{esat}"}
