import json
from pathlib import Path

import pytest

from rollgym import Task, make_env
from rollgym.cli.demo import DATA

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS, QUESTIONS = DATA / "corpus.jsonl", DATA / "questions.jsonl"
TASK = Task(id="1", source="demo", prompt="What is the capital of Vessany?", answer=["Corvane"])


def shared(name):
    """A file of the reference data that may lie beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def search_env(**options):
    return make_env("search-r1", **{"retriever": CORPUS, **options})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_run(folder):
    return [json.loads(line) for line in (folder / "trajectories.jsonl").read_text().splitlines()]


def trainer_settings(given, trainer="slime"):
    from rollgym.trainers.player import read_trainer_settings

    return read_trainer_settings(given, trainer)
