"""What every trainer logs of a step's time."""

import json

import pytest

from rollgym.trainers.outcome import statistics_of, step_metrics
from rollgym.trainers.step_time import BottleneckLog
from tests.support.runs import episode, timed, with_cache


def step(*episodes):
    """Through JSON, since the statistics travel between processes."""
    return json.loads(json.dumps([statistics_of(record, "group") for record in episodes]))


def test_the_figures_cover_failed_episodes_and_the_slowest_is_without_its_pauses():
    episodes = step(timed(1, model=2, paused=10), timed(2, None, tools=8, calls={"my tool!": 6}))
    logged = step_metrics([*episodes, {"reward": None}])
    expected = {
        "total/mean": 10,
        "paused/share": 0.5,
        "tools/p50": 4,
        "tools/my_tool_/p90": 5.4,
        "slowest": 8,
    }
    assert {name: logged[f"rollgym/seconds/{name}"] for name in expected} == pytest.approx(expected)
    assert "rollgym/cached_share" not in logged


def test_the_cached_share_is_a_ratio_of_sums():
    short, long = with_cache(episode(1, 1), 0), with_cache(episode(1, 1, "a", "b" * 69, "c"), 10, 80)
    assert step_metrics(step(short, long))["rollgym/cached_share"] == 0.9


def test_what_bounds_a_step_is_logged_only_when_it_changes(caplog):
    bottlenecks = BottleneckLog()
    for phases in ({"grade": 3}, {"grade": 9}, {"scorer": 4}, {"scorer": 2}):
        bottlenecks.note(step(timed(1, model=1, **phases)))
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "This step is bound by the grader",
        "This step is bound by the scorer",
    ]
