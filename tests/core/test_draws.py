import pytest

from rollgym.core.seeds import draw, in_share

KEYS = [("é", str(number)) for number in range(100)]


def test_a_draw_is_the_subset_that_release_0_1_played():
    assert sorted((name for _, name in draw(KEYS, 5, seed=7)), key=int) == ["3", "23", "47", "51", "90"]


def test_a_smaller_draw_lies_within_a_larger_one_in_any_order():
    assert draw(KEYS, 5) == draw(reversed(KEYS), 50)[:5] != draw(KEYS, 5, seed=1)


def test_a_share_holds_about_that_many_keys():
    counts = [sum(in_share(str(group), share) for group in range(4000)) for share in (0, 0.25, 1)]
    assert counts == [0, pytest.approx(1000, abs=90), 4000]
