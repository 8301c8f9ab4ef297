"""What release 0.1 stored must open in every later one. Never change the files in 1/; add a migration."""

import json
import shutil
from pathlib import Path

import pytest

from rollgym import Trajectory
from rollgym.policies.tokenizer import Tokenizer
from rollgym.retrieval.index import Index
from tests.support import read_run, search_env, write_rows
from tests.support.replay import play


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "1", tmp_path / "1")
    monkeypatch.chdir(tmp_path / "1")
    return tmp_path / "1"


def test_a_run_folder_is_audited_reported_and_exported(cli, stored):
    assert "audit passed: 6 episodes" in cli("audit", "run")[1]
    [run] = json.loads(cli("report", "run", "--json", "--html", "page.html")[1])["runs"]
    assert run["sections"]["demo"]["means"]["reward"]["mean"] == pytest.approx(1 / 3)
    assert "wrote 6 episodes" in cli("export", "run", "--out", "all.parquet", "--as", "messages")[1]
    for line, episode in zip(
        Path("run/trajectories.jsonl").read_text().splitlines(), read_run(stored / "run"), strict=True
    ):
        assert Trajectory.from_json(line).loss_mask == episode["loss_mask"]


def test_a_run_folder_resumes(cli, stored):
    episodes = read_run(stored / "run")
    write_rows(stored / "run/trajectories.jsonl", episodes[:-1])
    command = "run search-r1 --tasks tasks.jsonl --policy script:script.jsonl -n 2 --seed 0 --out run"
    status, _, err = cli(*command.split(), "--set", "retriever=bm25", "--set", "top_k=1")
    assert status == 0, err
    assert [e["response_ids"] for e in read_run(stored / "run")] == [e["response_ids"] for e in episodes]


def test_cached_scores_are_found_again(cli, stored):
    Path("scorer.py.txt").rename("scorer.py")
    # Of the six, one has a tool's result, which that release counted among the steps.
    assert (
        "scored 1 transcripts" in cli("best-of", "run", "--scorer", "scorer.py:length", "--reuse-scores")[2]
    )


@pytest.mark.parametrize(("name", "query"), [("bm25", "blue cheeses"), ("dense", "dairy product")])
def test_an_index_is_searched(stored, name, query):
    [[hit]] = Index(stored / name).find([query], 1)
    assert "blue cheese" in hit.document.contents


async def test_an_aborted_episode_goes_on(stored):
    saved = Trajectory.from_json(Path("aborted.json").read_text())
    episode, _ = await play(Tokenizer.load("bytes"), "vane</answer>", env=search_env(top_k=1), resume=saved)
    assert episode.reward == 1 and episode.response_ids[: len(saved.response_ids)] == saved.response_ids


@pytest.mark.parametrize(
    "env, flags",
    [("code", "--set multi_turn=true"), ("math", "--set python=true"), ("recsys", "--tokenizer sids")],
)
def test_a_run_of_each_other_built_in_resumes(cli, stored, monkeypatch, env, flags):
    monkeypatch.chdir(stored / "built-ins")
    cli("add-sids", "bytes", "--catalog", "index.json", "--out", "sids")
    episodes = read_run(Path(env))
    write_rows(Path(env, "trajectories.jsonl"), episodes[:1])
    command = f"run {env} --tasks {env}.jsonl --policy script:{env}.script.jsonl -n 2 --out {env} {flags}"
    status, _, err = cli(*command.split())
    assert status == 0, err
    for old, new in zip(episodes, read_run(Path(env)), strict=True):
        assert (old["prompt_ids"], old["response_ids"], 1) == (
            new["prompt_ids"],
            new["response_ids"],
            new["reward"],
        )
