import pytest

from rollgym.cli.terminal import print_summary
from rollgym.runs.summary import Summary
from tests.support.runs import episode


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
