"""A stored run of an installed environment, on tasks from the Hub, must open in every later release."""

import json
from pathlib import Path

from rollgym import Run
from rollgym.runs.description import read_description
from rollgym.runs.folder import read_counts
from tests.support.hub import hub  # noqa: F401

STORED = Path(__file__).parent / "hub"
COMMIT = "5c009d8e1cc3d81680301e0e712bd6285d5bb9a6"


def test_its_wall_time_and_its_entry_point_are_read(cli):
    assert Run(STORED).summary["wall_seconds"] == read_counts(STORED).wall_seconds == 0.006
    assert read_description(STORED).fingerprints["entry_point_code"] == "acme:Shop"
    assert cli("report", STORED)[0] == 0


def test_its_tasks_are_read_at_its_commit(cli, hub, tmp_path):  # noqa: F811
    hub.push("acme/sums", {"test.jsonl": b'{"question": "Another?", "answer": "5"}\n'})
    hub.refs["acme/sums"][COMMIT] = COMMIT
    hub.commits[COMMIT] = {"test.jsonl": b'{"question": "2 + 2?", "answer": "4"}\n'}
    assert cli("export", STORED, "--as", "tasks", "--env", "math", "--out", tmp_path / "some.jsonl")[0] == 0
    assert json.loads((tmp_path / "some.jsonl").read_text())["question"] == "2 + 2?"
