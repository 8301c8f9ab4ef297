import pytest

from rollgym.cli.terminal import print_summary
from rollgym.runs.summary import Summary
from tests.support.runs import episode, timed, with_cache


def summary_of(*episodes):
    summary = Summary()
    for record in episodes:
        summary.add(record)
    return summary


def test_the_mean_of_the_run_and_of_each_source_and_route_has_its_range(capsys):
    failing = (episode(task, reward, environment="search") for task, reward in enumerate([1, None, None]))
    found = summary_of(*failing, episode(1, 0, source="sums", environment="math")).to_dict()
    assert found["reward_range"] == {"low": 0.25, "high": 0.75}
    for part in (found["sources"]["qa"], found["environments"]["search"]):
        assert part["reward_mean"] == 1 and part["reward_range"] == pytest.approx({"low": 1 / 3, "high": 1})
    assert found["sources"]["sums"]["reward_range"] is None
    print_summary(found)
    out = capsys.readouterr().out
    assert "0.333 to 1.000" in out and "could have earned from 0 to 1." in out


def test_a_source_whose_episodes_all_failed_takes_its_bounds_from_the_others():
    found = summary_of(episode(1, -13), episode(1, None, source="hard")).to_dict()
    assert found["sources"]["hard"]["reward_range"] == found["reward_bounds"] == {"low": -13, "high": 1}


def test_the_range_goes_once_the_failed_episode_is_graded():
    summary = summary_of(episode(1, None))
    summary.forget(episode(1, None))
    summary.add(episode(1, 1))
    assert summary.to_dict()["reward_range"] is summary.to_dict()["reward_bounds"] is None


def test_the_seconds_cover_failed_episodes_and_no_older_records(capsys):
    graded = with_cache(timed(1, model=1, tools=2, grade=7, calls={"search": 2}), 4)
    found = summary_of(graded, timed(2, None, reset=20), episode(3, None)).to_dict()
    expected = {"total": 15, "reset": 10, "model": 0.5, "tools": 1, "grade": 3.5, "tools/search": 1}
    assert found["seconds"] == found["sources"]["qa"]["seconds"] == expected and found["cached_share"] == 0.4
    assert (found["per_episode"]["model_seconds"], found["per_episode"]["tool_seconds"]) == (1, 2)
    print_summary(found)
    out = " ".join(capsys.readouterr().out.split())
    assert "mean seconds: grade 3.500 cached_share 0.400" in out


def test_a_replaced_episode_takes_its_time_with_it():
    failed = with_cache(timed(1, None, containers=60), 4)
    summary = summary_of(failed, timed(1, model=2))
    summary.forget(failed)
    found = summary.to_dict()
    assert (found["seconds"], found["cached_share"]) == ({"total": 2, "model": 2, "tools": 0}, None)
