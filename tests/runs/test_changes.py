"""A resume is refused whenever new episodes could not be compared with the stored ones."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from rollgym import Engine, InputError, Sampling, Scorer, Task, ToolEnv, make_env
from rollgym.plugins import helper_files, load, users_files
from rollgym.policies.tokenizer import Tokenizer
from rollgym.runs.runner import run_to_folder
from tests.support import read_run, write_rows
from tests.support.models import save_head
from tests.support.replay import Replay


class Terse(ToolEnv):
    class Options(msgspec.Struct, omit_defaults=True):
        bonus: int | None = 1

    async def grade(self, answer):
        return 1


class Echo(ToolEnv):
    class Options(msgspec.Struct):
        bonus: int = 1

    async def grade(self, answer):
        return 1


@pytest.fixture
def play(tmp_path):
    def play(env=Echo, **settings):
        engine = Engine(Replay("done"), env, tokenizer=Tokenizer.load("bytes"), **settings)
        asyncio.run(run_to_folder(engine, [Task(id="1", source="qa", prompt="?")], 1, tmp_path / "run"))

    return play


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    return "hf:" + save_head(folder, Tokenizer.load("bytes").source, "SequenceClassification")


def half(transcript):
    return 0.5


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("function", "model", "the scorer was the function half and is now the model"),
        ("model", "function", "the scorer was the model .* and is now the function half"),
        ("model", "other format", "scorer.format.template was"),
        ("none", "function", "scorer was null"),
        ("function", "none", "scorer was .* and is now null"),
    ],
)
def test_another_kind_of_scorer_is_refused(play, head, first, second, message):
    scorers = {
        "none": None,
        "function": Scorer(half),
        "model": Scorer(head, "response"),
        "other format": Scorer(head, {"template": "{question} {response}"}),
    }
    play(scorer=scorers[first])
    with pytest.raises(InputError, match=message):
        play(scorer=scorers[second])
    play(scorer=scorers[first])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (({}, {"sampling": Sampling(extra={"min_p": 0.1})}), "sampling.extra was"),
        (({}, {"template_args": {"chat_template": None}}), "template_args was"),
        (({"env": Terse}, {"env": make_env(Terse, bonus=2)}), "options.bonus was"),
        (({"env": Terse}, {"env": make_env(Terse, bonus=None)}), "options.bonus was"),
    ],
)
def test_a_key_that_only_one_side_has_is_a_change(play, pair, message, order):
    first, second = pair[::order]
    play(**first)
    with pytest.raises(InputError, match=message):
        play(**second)


def test_a_setting_from_a_later_release_must_stay_at_its_default(play, tmp_path):
    play()
    stored = json.loads((path := tmp_path / "run/run.json").read_text())
    settings = stored["settings"]
    del stored["default_options"], settings["step_beam"], settings["seed"]
    del settings["options"]["bonus"], settings["sampling"]["top_p"]
    path.write_text(json.dumps(stored))
    play()
    with pytest.raises(InputError, match=r"options.bonus was unset and is now 2"):
        play(make_env(Echo, bonus=2))
    with pytest.raises(InputError, match=r"sampling.top_p was 1.0 and is now 0.5"):
        play(sampling=Sampling(top_p=0.5))
    with pytest.raises(InputError, match="seed was null and is now 3"):
        play(seed=3)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A run and a score cache that release 0.1 stored for a scorer with a helper module."""
    shutil.copytree(Path(__file__).parent / "scorer_with_helper", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("judge.py", "judge_scale.py"):
        Path(f"{name}.txt").rename(name)
    yield
    sys.modules.pop("judge_scale", None)


def test_a_released_run_resumes_and_from_then_on_notices_an_edited_helper(cli, released):
    command = "run math --tasks tasks.jsonl --policy script:script.jsonl -n 2 --seed 0 --out run"
    command += " --scorer judge.py:length"
    episodes = read_run(Path("run"))
    write_rows(Path("run/trajectories.jsonl"), episodes[:-1])
    status, _, err = cli(*command.split())
    assert status == 0, err
    assert [e["reward"] for e in read_run(Path("run"))] == [e["reward"] for e in episodes]
    Path("judge_scale.py").write_text("SCALE = 2\n")
    status, _, err = cli(*command.split())
    assert status == 2 and "the scorer helper code changed" in err


def test_a_released_cache_does_not_answer_for_an_edited_helper(cli, released):
    Path("judge_scale.py").write_text("SCALE = 2\n")
    assert "scored 1 " in cli("best-of", "run", "--scorer", "judge.py:length")[2]


def test_helpers_are_found_however_they_are_imported_and_libraries_are_not(tmp_path):
    files = {
        "main.py": "import json, numpy, rollgym\ndef score(t):\n    from kit.text import clean",
        "kit/__init__.py": "",
        "kit/text.py": "from . import table\nfrom .deep.rules import RULES\nimport main, sibling",
        "kit/table.py": "",
        "kit/deep/rules.py": "from kit import units\nfrom ..table import *",
        "kit/units.py": "not python at all",
        "sibling.py": "",
    }
    for name, code in (files | {"unused.py": "", "kit/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    main, *helpers = (tmp_path / name for name in files)
    assert sorted(helper_files([main])) == sorted(helpers)
    assert helper_files([Path(json.__file__), Path(pytest.__file__)]) == []
    # A Ray worker is sent them all, so that it finds the same fingerprint.
    assert sorted(users_files([load(f"{main}:score", "function")], main)) == sorted([main, *helpers])


COSTLY = """
from rollgym import ToolEnv

class Costly(ToolEnv):
    async def grade(self, answer):
        return -1
"""


def test_a_run_that_paid_for_giving_up_resumes_only_once_that_is_mended(cli, tmp_path):
    (code := tmp_path / "costly.py").write_text(COSTLY)
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"id": n, "question": "q"} for n in "ab"])
    script = [{"task_id": "a", "response": "<answer></answer>"}, {"task_id": "b", "response": "x"}]
    policy = f"script:{write_rows(tmp_path / 'script.jsonl', script)}"
    command = ["run", f"{code}:Costly", "--tasks", tasks, "--policy", policy, "--out", tmp_path / "run"]
    for _ in range(2):
        status, _, complaint = cli(*command, "--concurrency", 1)
        assert status == 2 and "forfeit_reward" in complaint
    code.write_text(f"{COSTLY}    forfeit_reward = -1\n")
    assert [cli(*command, *more)[0] for more in ([], ["--code-changed"], [])] == [2, 0, 0]
