"""Tasks at hf:// addresses. The real client is used, against a stand-in for the Hub."""

import gzip
import io
import json
import shutil
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from rollgym import Engine, InputError, Math, Run, ScriptPolicy, make_env
from tests.support import read_run, write_rows
from tests.support.hub import hub  # noqa: F401

pytestmark = pytest.mark.usefixtures("hub")
SUMS = "hf://datasets/acme/sums"
PLAY = ["--policy", "script:script.jsonl", "--out", "run"]


def rows(*questions):
    return "".join(json.dumps({"question": one, "answer": "4"}) + "\n" for one in questions).encode()


def parquet(question):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"question": [question], "answer": ["4"]}), file)
    return file.getvalue()


def read(*addresses):
    return [(task.source, task.prompt) for task in make_env("math").read_tasks(addresses)]


@pytest.fixture
def stand_in(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("script.jsonl"), [{"response": "<answer>4</answer>"}])
    return request.getfixturevalue("hub")


FILES = {
    "README.md": b"# Sums",
    "test.jsonl": rows("top"),
    "data/a.JSONL.gz": gzip.compress(rows("a")),
    "data/b.parquet": parquet("b"),
    "data/notes.txt": b"no rows",
    "data/deep/c.jsonl": rows("c"),
    "data/deep/at@1.jsonl": rows("at"),
}


@pytest.mark.parametrize(
    ("path", "questions"),
    [
        ("/test.jsonl", "top"),
        ("@main/data/b.parquet", "b"),
        ("/data/deep/at@1.jsonl", "at"),
        ("/data/", "a b at c"),
        ("", "a b at c top"),
        ("/*.jsonl", "top"),
        ("/data/*/[bc].json?", "c"),
        ("/**/*.jsonl", "at c top"),
    ],
)
def test_a_file_a_folder_or_a_glob_is_read_and_nothing_else_is_downloaded(stand_in, path, questions):
    stand_in.push("acme/sums", FILES)
    assert [question for _, question in read(SUMS + path)] == questions.split()
    assert len(stand_in.downloads) == len(questions.split())


@pytest.mark.parametrize(
    ("written", "revision"),
    [
        ("v1.0", "v1.0"),
        ("~parquet", "refs/convert/parquet"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs%2Fconvert%2Fparquet", "refs/convert/parquet"),
        ("refs/pr/12", "refs/pr/12"),
        ("feature%2Fx", "feature/x"),
    ],
)
def test_a_revision_is_spelled_as_for_pandas_and_duckdb(stand_in, written, revision):
    stand_in.push("acme/sums", {"default/test.jsonl": rows("main")})
    commit = stand_in.push("acme/sums", {"default/test.jsonl": rows("other")}, revision)
    assert read(f"{SUMS}@{written}/default/test.jsonl") == read(f"{SUMS}@{commit}") == [("test", "other")]


def test_a_name_that_says_nothing_or_is_shared_gives_way_to_the_whole_address(stand_in):
    stand_in.push("acme/sums", {"test.jsonl": rows("a"), "dev.jsonl": rows("b"), "x/0000.jsonl": rows("c")})
    stand_in.push("acme/more", {"test.jsonl": rows("d")})
    sources = [source for source, _ in read(SUMS, "hf://datasets/acme/more/test.jsonl")]
    assert sources == ["dev", "acme/sums/test", "acme/sums/x/0000", "acme/more/test"]


def test_a_saved_data_set_is_one_source_with_the_data_sets_name(stand_in, tmp_path):
    from datasets import Dataset

    saved = tmp_path / "saved"
    Dataset.from_dict({"question": ["a", "b"], "answer": ["4", "4"]}).save_to_disk(saved, num_shards=2)
    stand_in.push("acme/sums", {file.name: file.read_bytes() for file in saved.iterdir()})
    assert [task.key for task in make_env("math").read_tasks(SUMS)] == [("sums", "0"), ("sums", "1")]


def test_a_branch_is_resolved_once_for_all_its_files_and_passes(stand_in):
    stand_in.push("acme/sums", {"a.jsonl": rows("a"), "b.jsonl": rows("b")})
    tasks = make_env("math").read_tasks([f"{SUMS}/a.jsonl", Path(f"{SUMS}@main/b.jsonl")])
    first = list(tasks)
    stand_in.push("acme/sums", {"a.jsonl": rows("new"), "b.jsonl": rows("new")})
    assert list(tasks) == first and stand_in.lookups.count("main") == 1


def test_a_run_records_the_commit_and_keeps_to_it_after_main_has_moved(cli, stand_in):
    address = f"{SUMS}/test.jsonl"
    commit = stand_in.push("acme/sums", {"test.jsonl": rows("one", "two")})
    assert cli("run", "math", "--tasks", address, "--limit", 1, *PLAY)[0] == 0
    stand_in.push("acme/sums", {"renamed.jsonl": rows("two", "one")})
    shutil.rmtree(stand_in.cache)  # as on another machine
    status, _, err = cli("run", "math", "--tasks", address, *PLAY)
    assert status == 0 and f"reading acme/sums@main at the run's commit, {commit}" in err
    assert cli("regrade", "run", "--out", "again")[0] == 0
    for folder in map(Path, ("run", "again")):
        origin = json.loads((folder / "run.json").read_text())["origin"]
        assert (origin["task_files"], origin["task_commits"]) == ([address], {"acme/sums@main": commit})
        assert [line["question"] for line in read_run(folder)] == ["one", "two"]
        assert not any(b"snapshots" in file.read_bytes() for file in folder.iterdir())
    for flags in ([], ["--tasks", address]):
        assert cli("export", "run", "--as", "tasks", "--out", "some.jsonl", *flags)[0] == 0
        assert read("some.jsonl") == [("test", "one"), ("test", "two")]


async def test_a_resume_from_python_goes_back_to_its_commit_and_a_new_run_does_not(stand_in):
    spec, address = make_env("math"), f"{SUMS}/test.jsonl"
    stand_in.push("acme/sums", {"test.jsonl": rows("old")})
    await Run.play(Engine(ScriptPolicy(["4"]), spec), address, "run")
    stand_in.push("acme/sums", {"test.jsonl": rows("new")})
    tasks = spec.read_tasks(address)
    assert [task.prompt for task in tasks] == ["new"]
    for folder, question in (("run", "old"), ("other", "new")):
        run = await Run.play(Engine(ScriptPolicy(["4"]), spec), tasks, folder, n=2)
        assert [episode.question for episode in run.trajectories()] == [question] * 2


def test_every_reader_of_tasks_takes_an_address(cli, stand_in, monkeypatch):
    address = f"{SUMS}/test.jsonl"
    stand_in.push("acme/sums", {"test.jsonl": rows("2 + 2?")})
    Path("settings.yaml").write_text(f"env: math\ntasks: {address}")
    assert cli("run", "--config", "settings.yaml", *PLAY)[0] == 0
    assert cli("probe", "math", "--tasks", address, "--clean", "clean.jsonl")[0] == 0
    assert read("clean.jsonl") == [("test", "2 + 2?")]
    write_rows(Path("responses.jsonl"), [{"task_id": 0, "response": "<answer>4</answer>"}])
    assert '"reward": 1' in cli("score", "math", "--tasks", address, "--responses", "responses.jsonl")[1]
    monkeypatch.setattr(sys, "stdin", io.StringIO("<answer>4</answer>\n"))
    assert "reward 1" in cli("play", "math", "--tasks", address)[1]
    assert f"{address} has no task" in cli("play", "math", "--tasks", address, "--task", 9)[2]
    with Math(tasks=address) as env:
        assert "2 + 2?" in env.reset()[0]


def test_offline_only_what_is_in_the_cache_is_read(stand_in, monkeypatch):
    stand_in.push("acme/sums", {"a.jsonl": rows("a"), "b.jsonl": rows("b")})
    online = read(f"{SUMS}/a.jsonl")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(f"{SUMS}/a.jsonl") == online and len(stand_in.lookups) == 1
    for address in (f"{SUMS}/b.jsonl", SUMS, "hf://datasets/acme/more"):
        with pytest.raises(InputError, match=r"in the cache.* HF_HUB_OFFLINE is set"):
            read(address)
    monkeypatch.setattr("huggingface_hub.__version__", "1.3.0")
    assert read(f"{SUMS}/a.jsonl") == online
    with pytest.raises(InputError, match="cannot tell whether"):
        read(SUMS)


@pytest.mark.parametrize(("kind", "cause"), [("gated", "is gated"), ("private", "If it is private")])
def test_a_gated_or_private_data_set_needs_the_token(stand_in, monkeypatch, kind, cause):
    stand_in.push("acme/sums", {"a.jsonl": rows("a")})
    getattr(stand_in, kind).add("acme/sums")
    with pytest.raises(InputError, match=f"{cause}.*HF_TOKEN"):
        read(SUMS)
    monkeypatch.setenv("HF_TOKEN", stand_in.TOKEN)
    assert read(SUMS) == [("a", "a")]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://datasets/acme/none/a.jsonl", "the Hub has no data set acme/none"),
        (f"{SUMS}@v9/a.jsonl", "has no revision v9"),
        (f"{SUMS}/b.jsonl", "has no such file"),
        (f"{SUMS}/*.csv", "has no file that matches"),
        (f"{SUMS}/saved", f"name one, as in {SUMS}/saved/train"),
        (f"{SUMS}/tasks", "hf download acme/sums --repo-type dataset --revision"),
        (f"{SUMS}/tasks/one", "holds Harbor tasks"),
        ("hf://datasets/acme/a b", "cannot be downloaded: Repo id must"),
        ("hf://acme/sums/a.jsonl", "write hf://datasets/OWNER/NAME/PATH"),
        ("hf://datasets/sums", "is no address of a data set"),
        (f"{SUMS}/../a.jsonl", "is no address of a data set"),
    ],
)
def test_a_wrong_address_is_refused_with_its_cause(cli, stand_in, address, cause):
    splits = {"saved/dataset_dict.json": b'{"splits": ["train", "test"]}'}
    stand_in.push("acme/sums", {"a.jsonl": rows("a"), "tasks/one/task.toml": b"version = '1.0'"} | splits)
    status, _, err = cli("run", "math", "--tasks", address, *PLAY)
    assert status == 2 and f"error: {address}" in err and cause in err and not Path("run").exists()


def test_a_hub_that_cannot_be_reached_is_named_as_the_cause(stand_in):
    stand_in.die()
    with pytest.raises(InputError, match=r"cannot be downloaded: .*refused"):
        read(SUMS)


def test_check_reads_a_trainers_rows_from_the_hub(cli, stand_in):
    stand_in.push("acme/sums", {"test.jsonl": rows("2 + 2?")})
    Path("slime.yaml").write_text("rollgym: {env: math}")
    assert "check passed" in cli("check", "slime.yaml", "--tasks", f"{SUMS}/test.jsonl")[1]
