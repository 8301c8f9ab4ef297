"""Results for a paper: tables, pass@k as the metric, checkpoints, and what differs between two runs."""

import csv
import json
import random
from math import sqrt

import pytest
from markdown_it import MarkdownIt

from rollgym.analysis.figures import estimate_of_sources
from tests.support import write_rows
from tests.support.runs import episode, training, write_run


def groups(source, *rewards):
    return [
        episode(task, reward, source=source, sample=sample)
        for task, group in enumerate(rewards)
        for sample, reward in enumerate(group)
    ]


RUN = groups("nq", [1, 0, 0, 0], [0, 0, 0, 0]) + groups("hotpot", [1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0])


@pytest.fixture
def table(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def table(name, runs, *flags):
        for folder, run in runs.items():
            write_run(tmp_path / folder, run)
        status, _, err = cli("report", *runs, "--table", name, *flags)
        assert status == 0, err
        text = (tmp_path / name).read_text()
        return list(csv.DictReader(text.splitlines())) if name.endswith(".csv") else text

    return table


@pytest.mark.parametrize(
    ("metric", "means"), [("reward", [1 / 2, 1 / 8]), ("pass@3", [2 / 3, 3 / 8]), ("pass@4", [2 / 3, 1 / 2])]
)
def test_each_source_and_their_plain_mean_have_an_interval(table, metric, means):
    rows = table("t.csv", {"a": RUN}, "--metric", metric)
    assert [row["source"] for row in rows] == ["hotpot", "nq", "mean of sources"]
    assert [float(row["mean"]) for row in rows] == pytest.approx([*means, sum(means) / 2], abs=1e-6)
    assert all(float(row["low"]) < float(row["mean"]) < float(row["high"]) for row in rows)


@pytest.mark.parametrize("sizes", [(50, 400), (50, 2500), (2100, 2500)])
def test_the_mean_of_sources_has_the_interval_of_independent_means(sizes):
    draws = random.Random(0)
    mean, low, high = estimate_of_sources([[draws.random() < 0.5 for _ in range(size)] for size in sizes])
    assert (high - low) / 2 == pytest.approx(1.96 * sqrt(sum(0.25 / size for size in sizes)) / 2, rel=0.1)
    assert mean == pytest.approx((low + high) / 2, abs=0.01)


def test_a_run_that_lacks_a_source_has_no_mean_and_failures_are_marked(table):
    fewer = groups("nq", [1, None], [None, None]) + groups("extra", [1], [0])
    text = table("t.md", {"a": RUN, "b": fewer})
    assert "mean of sources" not in text and r"| 1.000\* |" in text
    assert (
        "b, nq: on 1 of 2 tasks, without 3 failed episodes of 4, with which it could be 0.250 to 1.000"
        in text
    )


def test_the_terminal_too_gives_no_mean_of_fewer_sources(cli, tmp_path):
    runs = write_run(tmp_path / "a", RUN + groups("extra", [1], [0])), write_run(tmp_path / "b", RUN)
    whole, fewer = json.loads(cli("report", *runs, "--json")[1])["runs"]
    assert list(whole["means_of_sources"]) == ["mean of sources"] and fewer["means_of_sources"] == {}


def test_a_training_run_is_tabulated_at_its_last_steps(table):
    rows = table("t.csv", {"a": list(training(lambda progress: progress, steps=3, prompts=2))})
    assert [(row["split"], row["step"], row["mean"]) for row in rows] == [("train", "2", "1.0")]


def test_names_stay_text(table):
    name = r"=1+1|<b>x</b>_[a](b) 5% \input{x}&$"
    runs = {"a": groups(name, [1], [0])}
    assert table("t.csv", runs)[0]["source"] == f"'{name}"
    tokens = MarkdownIt().enable("table").parse(table("t.md", runs))
    assert ["".join(part.content for part in one.children) for one in tokens if one.children][1] == name
    assert r"\_[a](b) 5\% \textbackslash{}input\{x\}\&\$ \\" in table("t.tex", runs)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--table", "t.xlsx"), ".csv, .md or .tex"),
        (("--metric", "pass@5"), "has 4"),
        (("--metric", "pass@0"), "pass@k"),
    ],
)
def test_what_cannot_be_tabulated_is_refused(cli, tmp_path, flags, words):
    status, _, err = cli("report", write_run(tmp_path, RUN), *flags)
    assert status == 2 and words in err


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["base", "global_step_200", "global_step_100"], ["0", "200", "100"]),
        (["100", "200"], ["100", "200"]),
        (["seed-1", "seed-2"], ["", ""]),
        (["ppo-step-9", "grpo-step-9"], ["", ""]),
    ],
)
def test_checkpoints_are_known_by_their_names(table, names, steps):
    assert [row["step"] for row in table("t.csv", dict.fromkeys(names, groups("nq", [1])))] == steps


def test_a_comparison_names_the_shape_and_compares_without_it(cli, tmp_path):
    tasks = write_rows(tmp_path / "t.jsonl", [{"id": n, "question": "1+1?", "answer": "2"} for n in "ab"])
    script = write_rows(tmp_path / "s.jsonl", [{"task_id": n, "response": [r"\boxed{2}"]} for n in "ab"])
    (tmp_path / "shapes.py").write_text("def half(episode):\n    return episode.reward / 2")
    command = ("run", "math", "--tasks", tasks, "--policy", f"script:{script}", "--out")
    assert cli(*command, tmp_path / "plain")[0] == 0
    assert (
        cli(*command, tmp_path / "shaped", "--shape", f"{tmp_path}/shapes.py:half", "--max-turns", 3)[0] == 0
    )
    [found] = json.loads(cli("report", tmp_path / "plain", tmp_path / "shaped", "--json")[1])["comparisons"]
    assert [change.split()[0] for change in found["settings"]] == ["limits.turns", "shape"]
    assert (found["differences"]["t"]["mean"], found["env_differences"]["t"]["mean"]) == (-0.5, 0)
    assert "half" in cli("report", tmp_path / "plain", tmp_path / "shaped", "--table", tmp_path / "t.md")[1]
    assert (tmp_path / "t.md").read_text().count("a shape has a part") == 1
    assert "has the same settings" in cli("report", tmp_path / "plain", tmp_path / "plain")[1]
