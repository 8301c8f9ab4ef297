"""No command's results take the place of an input, its own or the run's."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import CORPUS, QUESTIONS, write_rows
from tests.support.runs import episode, write_run

WRITERS = {
    "export": ["export", "RUN", "--out"],
    "tasks": ["export", "RUN", "--as", "tasks", "--out"],
    "report": ["report", "RUN", "--html"],
    "winners": ["best-of", "RUN", "--rule", "majority", "--winners"],
    "plot": ["best-of", "RUN", "--plot"],
}


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """A run that was given relative paths, seen from another folder."""
    project = tmp_path / "project"
    (project / "corpus").mkdir(parents=True)
    monkeypatch.chdir(project)
    shutil.copy(CORPUS, "corpus/passages.jsonl")
    shutil.copy(QUESTIONS, "tasks.jsonl")
    write_rows(Path("script.jsonl"), [{"response": "<answer>Corvane</answer>"}])
    Path("shapes.py").write_text("def same(episode): return episode.reward\n")
    Path("run.yaml").write_text("{n: 2, limit: 2, shape: 'shapes.py:same', set: {retriever: corpus}}")
    places = ["--tasks", "tasks.jsonl", "--policy", "script:script.jsonl", "--out", "run"]
    assert cli("run", "search-r1", *places, "--config", "run.yaml")[0] == 0
    (project / "run/scores").mkdir()
    write_rows(project / "run/scores/0.jsonl", [{}])
    monkeypatch.chdir(tmp_path)
    return project


def write(cli, writer, run, out):
    return cli(*(run if word == "RUN" else word for word in WRITERS[writer]), out)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_file_of_a_run_or_its_inputs_is_overwritten(cli, project, writer):
    before, run = contents(project), project / "run"
    Path("linked").symlink_to(project)
    for path in before:
        for out in (path, "linked" / path.relative_to(project), path.parent / "new" / ".." / path.name):
            assert write(cli, writer, run, out)[0] == 2, out
    link = Path("link" + {"report": ".html", "plot": ".svg"}.get(writer, ".jsonl"))
    for name in ("tasks.jsonl", "script.jsonl", "corpus/passages.jsonl", "shapes.py"):
        for make in (link.symlink_to, link.hardlink_to):
            make(project / name)
            assert "is an input of the run" in write(cli, writer, run, link)[2]
            link.unlink()
    assert contents(project) == before


@pytest.mark.parametrize("writer", ["export", "tasks", "winners"])
def test_the_inputs_of_a_project_that_was_copied_are_safe(cli, project, writer):
    copy = shutil.copytree(project, project.with_name("copy"))
    status, _, complaint = write(cli, writer, copy / "run", copy / "tasks.jsonl")
    assert status == 2 and "may be an input" in complaint
    assert (copy / "tasks.jsonl").read_bytes() == QUESTIONS.read_bytes()


def test_episodes_replace_no_other_runs_tasks(cli, project):
    other = shutil.copy(QUESTIONS, project / "other.jsonl")
    assert write(cli, "export", project / "run", other)[0] == 2


def test_an_earlier_result_is_replaced(cli, project):
    for writer, name in (("export", "a.jsonl"), ("tasks", "a.jsonl"), ("report", "run/a.html")):
        (project / name).write_text("earlier")
        assert write(cli, writer, project / "run", project / name)[0] == 0
        assert (project / name).read_text() != "earlier"


def test_the_commands_own_inputs_are_safe_too(cli, project):
    other = shutil.copy(QUESTIONS, "tasks.jsonl")
    command = ["export", project / "run", "--as", "tasks", "--out", other]
    Path("routes.json").write_text(json.dumps({"*": {"env": "search-r1", "options": {"retriever": other}}}))
    for flags in (["--tasks", other], ["--set", f"retriever={other}"]):
        assert "is an input" in cli(*command, *flags)[2]
    probe = ["probe", "mix", "--tasks", QUESTIONS, "--set", "routes=routes.json"]
    assert "is an input" in cli(*probe, "--clean", other)[2]
    assert Path(other).read_bytes() == QUESTIONS.read_bytes()


def test_a_record_that_does_not_list_its_inputs_replaces_only_an_earlier_export(cli, tmp_path):
    record = write_run(tmp_path / "record", [episode(1, 1, split="train", step=1)])
    tasks = shutil.copy(QUESTIONS, tmp_path / "train.jsonl")
    assert "may be an input" in write(cli, "export", record, tasks)[2]
    for name in ("a.jsonl", "a.parquet", "a.jsonl.gz") * 2:
        assert write(cli, "export", record, tmp_path / name)[0] == 0
