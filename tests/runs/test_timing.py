"""What episodes spent, and what that says bounds them."""

import math

import pytest

from rollgym.runs.bottleneck import bottleneck_of
from rollgym.runs.spending import spending_of
from rollgym.runs.timing import Timing
from tests.support.runs import episode, timed, with_cache


def timing_of(episodes):
    timing = Timing()
    for record in episodes:
        timing.add(spending_of(record))
    return timing


def long_context(*cached, **phases):
    """Its three requests have 10, 4,010 and 4,012 tokens."""
    record = episode(1, 1, "a", "b" * 3999, "c", "d", "e", seconds=phases)
    return with_cache(record, *cached)


@pytest.mark.parametrize(
    "stored, read",
    [
        ({}, {"total": 0.75, "model": 0.5, "tools": 0.25}),
        ({"model": 1, "mine": 2}, {"total": 3, "model": 1, "tools": 0, "mine": 2}),
        ({"total": 5, "model": 1}, {"total": 5, "model": 1, "tools": 0, "other": 4}),
        ({"total": 1, "model": 2, "tools": -1, "grade": 1e300}, {"total": 2, "model": 2, "tools": 0}),
        ({"total": math.nan, "tools": 2, "tools/a": 9}, {"total": 2, "model": 0, "tools": 2, "tools/a": 9}),
    ],
)
def test_the_phases_add_up_whatever_was_stored(stored, read):
    spending = spending_of(episode(1, 1, "a", "b", "c", seconds=stored))
    assert (spending.seconds, spending.is_timed) == (read, bool(stored))


@pytest.mark.parametrize(
    "cached, counts",
    [
        ((0, 4, 4011), (8032, 4015, 4020, 6)),
        ((None, None, 10), (4012, 10, 4010, 4000)),
        ((99, -1, None), (10, 10, 0, 0)),
    ],
)
def test_tokens_are_counted_only_where_the_server_gave_a_count(cached, counts):
    assert spending_of(long_context(*cached))[2:] == counts


def test_an_episode_without_a_phase_counts_as_0_in_its_percentiles():
    spreads = timing_of([timed(0, model=1), timed(1, model=1), timed(2, None, model=2, scorer=4)]).spreads()
    assert spreads["scorer"] == pytest.approx((0.5, 4 / 3, 0, 3.2, 3.92, 4))


def test_of_many_tools_the_slowest_are_listed():
    means = timing_of(timed(n, tools=n, calls={f"t{n}": n}) for n in range(50)).totals.means()
    assert list(means) == ["total", "model", "tools", *(f"tools/t{n}" for n in range(49, 29, -1))]


QUICK = [timed(0, model=2)] * 39


@pytest.mark.parametrize(
    "episodes, scope, cause, words",
    [
        ([timed(0, model=0.18, tools=0.1, grade=70)], "run", "grade", "the grader: 100%"),
        ([timed(0, model=1, containers=3)], "run", "containers", "container starts: 75%"),
        ([timed(0, model=1, tools=9, calls={"a": 2, "b\n": 7})], "run", "tools/b\n", "the tool 'b\\n'"),
        ([timed(0, model=1, tools=9, calls={"a": 2})], "run", "tools", "the environment's steps"),
        ([timed(0, model=3, group=3, grade=4)], "run", "model", "the model server: 60%"),
        ([timed(0, model=1, mine=3)], "run", "mine", "outside the timed phases"),
        ([timed(0, model=2, paused=4, tools=4)], "run", "cache", "room in it for 40%"),
        ([timed(0, model=1, paused=2, grade=7)], "run", "grade", "the grader"),
        ([long_context(0, 10, 10, model=1)], "run", "cache", "prefilled again. Try --schedule cache"),
        ([long_context(0, 0, 0, model=1)], "run", "cache", "turning on"),
        ([long_context(0, 10, 4000, model=1)], "run", "model", "the model server"),
        ([with_cache(episode(0, 1, *"abc", seconds={"model": 1}), 0, 0)], "run", "model", "server"),
        ([*QUICK, timed(1, tools=100)], "run", "tail", "in 'tools'. Try --deadline"),
        ([*QUICK, timed(1, None, grade=100)], "run", "tail", "in 'grade'. Try a faster grader"),
        ([*QUICK, timed(1, model=10)], "run", "model", "This run"),
        ([*QUICK, timed(1, model=10)], "step", "tail", "took 10.0 s and the median 2.0 s"),
        ([*QUICK, timed(1, model=2, paused=10)], "step", "model", "This step"),
    ],
)
def test_what_bounds_some_episodes(episodes, scope, cause, words):
    found = bottleneck_of(timing_of(episodes), scope)
    assert found.cause == cause and words in found.line


@pytest.mark.parametrize("episodes", [[], [episode(0, 1)], [timed(0, model=0)]])
def test_nothing_is_blamed_where_no_time_was_recorded(episodes):
    assert bottleneck_of(timing_of(episodes), "run") is None
