import json
import re
from itertools import combinations
from statistics import fmean

import pytest

from rollgym.analysis.report.statistics import pass_at
from rollgym.envs.code.grader import VERDICTS
from tests.support.runs import episode, write_run


@pytest.fixture
def report(cli, tmp_path):
    def report(*runs, flags=()):
        folders = [write_run(tmp_path / f"run{n}", run) for n, run in enumerate(runs)]
        status, out, err = cli("report", *folders, *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out

    return report


def sections(report, run):
    return report(run, flags=["--json"])["runs"][0]["sections"]


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(passed):
    for k in range(1, 7):
        assert pass_at(k, 6, passed) == pytest.approx(
            fmean(min(some) < passed for some in combinations(range(6), k))
        )


def test_failed_episodes_are_beside_the_means_and_never_inside_them(report):
    rewards = {1: [1, 0], 2: [1, None], 3: [None, None], 4: [0, 0]}
    run = [
        episode(task, r, "ab", "cde", "f", sample=n)
        for task, some in rewards.items()
        for n, r in enumerate(some)
    ]
    [found] = sections(report, run).values()
    assert [found["counts"][name] for name in ("tasks", "episodes", "failed")] == [4, 8, 3]
    assert {name: mean["mean"] for name, mean in found["means"].items()} == {
        "reward": 0.5,
        "pass@1": 0.5,
        "pass@2": 0.5,
    }
    assert list(found["usage"].values()) == [2, 3, 3, 0.5, 0.25]


def played(**rewards):
    return [episode(task, r, sample=n) for task, some in rewards.items() for n, r in enumerate(some)]


def test_a_mean_has_the_range_that_failed_episodes_leave_it(report, tmp_path):
    run = played(a=[1, None, None])
    assert sections(report, run)["qa"]["ranges"]["reward"] == pytest.approx({"low": 1 / 3, "high": 1})
    out = report(run, flags=["--html", tmp_path / "page.html"])
    for shown in (out, (tmp_path / "page.html").read_text()):
        assert "(could be 0.333 to 1.000)" in shown and "could have earned from 0 to 1." in shown
    assert "none (could be 0.000 to 1.000)" in report(played(a=[None]))
    assert "could be" not in report(played(a=[1, 0]))


def test_a_range_runs_from_the_worst_to_the_best_way_to_grade_the_failed(report):
    def run(reward):
        return played(a=[5, reward, -2], b=[reward] * 3, c=[0, 0, 1], d=[0, 0, reward], e=[0, 0, 0])

    ranges = sections(report, run(None))["qa"]["ranges"]
    worst, best = (sections(report, run(reward))["qa"]["means"] for reward in (-2, 5))
    assert list(ranges) == ["reward", "pass@1", "pass@2", "pass@3"]
    for name, possible in ranges.items():
        assert possible == pytest.approx({"low": worst[name]["mean"], "high": best[name]["mean"]})


def test_a_metric_gets_no_range_from_the_failures_of_a_source_that_lacks_it(report):
    run = [episode(1, 1, metrics={"f1": 0.5}), episode(1, 1, source="sums"), episode(2, None, source="sums")]
    assert "f1" not in sections(report, run)["all"]["ranges"]
    assert sections(report, [*run, episode(2, None)])["all"]["ranges"]["f1"] == {"low": 0.25, "high": 0.75}
    assert re.search(r"mean of sources +1.000 \(could be 0.750 to 1.000\)", report(run))


def test_a_difference_between_runs_has_a_range_too(report):
    before, after = played(a=[1, 0], b=[1, 1], c=[None, 0]), played(a=[1, None], b=[None, None], c=[0, 0])
    [found] = report(before, after, flags=["--json"])["comparisons"]
    assert found["differences"]["qa"]["mean"] == 0.25
    assert found["ranges"]["qa"] == pytest.approx({"low": -1 / 2, "high": 1 / 6})
    assert "-0.500" in report(before, after)


def test_copies_of_an_episode_do_not_narrow_the_interval(report):
    once, often = (
        [episode(task, task % 2, sample=k) for task in range(30) for k in range(n)] for n in (1, 8)
    )
    interval = sections(report, once)["qa"]["means"]["reward"]
    assert (
        interval == sections(report, often)["qa"]["means"]["reward"]
        and 0.3 < interval["high"] - interval["low"] < 0.4
    )


def test_verdicts_are_counted(report):
    run = [
        episode(n, 0, metrics={v: v == verdict for v in VERDICTS})
        for n, verdict in enumerate(["timeout"] * 2 + ["memory"])
    ]
    counts = sections(report, run)["qa"]["counts"]
    assert (counts["timeout"], counts["memory"], counts["accepted"]) == (2, 1, 0)


def test_one_command_gives_a_metric_for_each_source_and_their_mean(report):
    sets = {"nq": [1, 1, 1, 0], "bamboogle\x1b[2J": [0, 0]}
    run = [
        episode(n, 0, source=name, metrics={"exact_match": m})
        for name, some in sets.items()
        for n, m in enumerate(some)
    ]
    out = report(run, flags=["--metric", "exact_match"])
    rows = {line.split()[0]: line for line in out.splitlines() if line.strip()}
    assert (
        "0.750 [" in rows["nq"] and "0.500 [" in rows["all"] and "0.375" in rows["mean"] and "\x1b" not in out
    )


def test_runs_are_compared_in_pairs_on_the_tasks_they_share(report):
    before = [episode(n, n / 50) for n in range(40)]
    after = [episode(n, n / 50 + 0.05 * (n % 2) - 0.5 * (n == 30)) for n in range(10, 45)]
    [found] = report(before, after, flags=["--json"])["comparisons"]
    difference = found["differences"]["qa"]
    assert (found["tasks"], difference["mean"]) == ({"qa": 30}, pytest.approx(0.25 / 30))
    assert difference["high"] - difference["low"] < 0.08
    assert (len(found["changed"]), found["changed"][0]["task_id"]) == (16, "30")
    assert "15 tasks rose and 1 fell" in report(before, after)


def test_what_cannot_be_reported_is_said_and_a_live_run_can(cli, tmp_path):
    run = write_run(tmp_path / "a", [episode(1, 1)])
    other = write_run(tmp_path / "b", [episode(1, 1, question="another")])
    assert "cannot be paired" in cli("report", run, other)[2]
    assert "no episode has the metric" in cli("report", run, "--metric", "em")[2]
    assert "not a run folder" in cli("report", tmp_path)[2]
    assert cli("report", write_run(tmp_path / "c", [episode(1, None)]), "--html", tmp_path / "c.html")[0] == 0
    with (run / "trajectories.jsonl").open("a") as file:
        file.write('{"task_id": "2", "sou')
    assert "No finding" in cli("report", run)[1]


def test_failures_come_first_with_their_causes(report):
    run = [episode(n, None, reason=f"port {n} refused", source="web") for n in range(68)]
    run += [episode(n, 1) for n in range(32)]
    out = report(run)
    assert out.startswith("68 of 100 episodes failed") and "68 of 68 in web" in out
    assert "None of the known faults" not in out and "Over the 32 graded episodes of 100" in out
    [cause] = report(run, flags=["--json"])["runs"][0]["failures"]["causes"]
    assert cause == {"episodes": 68, "reason": "port 67 refused", "example": "web/67, sample 0"}


def test_large_gains_hide_no_loss_and_no_source_hides_another(report):
    def run(**rewards):
        return [episode(n, reward, source=source) for source, reward in rewards.items() for n in range(20)]

    out = report(run(a=0, b=1, c=1), run(a=1, b=0.5, c=0.9))
    changes = [line.split("/")[0].strip() for line in out.splitlines() if re.search(r"\d to \d", line)]
    assert changes == ["b", "c"] * 5 + ["a"] * 10


def test_a_training_run_is_given_and_compared_at_its_last_step(report):
    def run(*rewards):
        steps = enumerate(rewards)
        return [episode(n, r, step=step, split="validation") for step, r in steps for n in range(3)]

    found = report(run(0.7, 0.1), run(0, 0, 0.3), flags=["--json"])
    last = found["runs"][0]["last_steps"]["validation: qa"]
    assert (last["step"], last["figures"]["means"]["reward"]["mean"]) == (1, pytest.approx(0.1))
    assert found["comparisons"][0]["differences"]["validation: qa"]["mean"] == pytest.approx(0.2)
    out = report(run(0.7, 0.1))
    assert "reward at the last step" in out and "all steps pooled" in out
    assert "none at step 1, on 0 of 3 tasks" in report(run(0.7, None))


def test_a_metric_that_only_some_sources_have_says_how_many_tasks_it_covers(report):
    run = [episode(n, 0, source="qa", metrics={"f1": 0.5}) for n in range(2)] + [episode(0, 0, source="code")]
    rows = [line for line in report(run).splitlines() if line.split()[:1] == ["f1"]]
    assert [row.split("]")[1].strip() for row in rows] == ["", "on 2 of 3 tasks"]


def test_a_ranked_lists_own_pass_rates_are_not_mixed_with_estimates(report):
    ranked = {"pass@1": 0, "pass@4": 1}
    run = [episode(1, reward, sample=n, metrics=ranked) for n, reward in enumerate([0, 0, 0, 1])]
    [found] = sections(report, run).values()
    assert {name: mean["mean"] for name, mean in found["means"].items()} == {"reward": 0.25, **ranked}
