"""The report's section on time, in the terminal and as JSON."""

import json

from tests.support.runs import episode, timed, with_cache, write_run


def test_it_gives_the_phases_the_slowest_episodes_the_cache_and_the_bound(cli, tmp_path):
    episodes = [
        with_cache(timed(1, model=1, paused=9), 5),
        timed(2, model=1, tools=3, calls={"[red]\x1b": 3}),
        timed(3, None, model=1, grade=25),
        episode(4, 1),
    ]
    run = write_run(tmp_path / "run", episodes)
    [found] = (part["time"] for part in json.loads(cli("report", run, "--json")[1])["runs"])
    assert found["seconds"]["grade"] == {
        **{"share": 0.625, "mean": 8.333333},
        **{"p50": 0, "p90": 20, "p99": 24.5, "most": 25},
    }
    assert [tuple(slow.values()) for slow in found["slowest"]] == [
        ("qa/3, sample 0", 26, "grade", 25),
        ("qa/2, sample 0", 4, "tools", 3),
        ("qa/1, sample 0", 1, "model", 1),
    ]
    assert (found["episodes"], found["cached_share"], found["bottleneck"]["cause"]) == (3, 0.5, "grade")

    out = " ".join(cli("report", run)[1].split())
    assert "tools/[red]\\x1b 7.5% 1.000 0.000 2.400 2.940 3.000" in out
    assert "1 older records have no phases" in out and "50.0% of the prompt tokens" in out
    assert "qa/3, sample 0: 26.0 s, with 25.0 s of grade" in out and found["bottleneck"]["line"] in out


def test_older_records_show_their_segments_time_and_blame_nothing(cli, tmp_path):
    out = " ".join(cli("report", write_run(tmp_path / "run", [episode(1, 1, *"abc")]))[1].split())
    assert "model 66.7% 0.500" in out and "qa/1, sample 0: 0.750 s" in out
    assert "The server did not say" in out and "cannot be told" in out and "is bound by" not in out


def test_nothing_is_blamed_where_most_episodes_failed(cli, tmp_path):
    episodes = [timed(1, None, model=60), timed(2, None, model=60), timed(3, model=1)]
    out = " ".join(cli("report", write_run(tmp_path / "run", episodes))[1].split())
    assert "failed ones included" in out and "is bound by" not in out
