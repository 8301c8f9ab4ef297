"""A run folder never chooses code to run. The refusal gives the line that names it."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import read_run, vocabularies, write_rows
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve

CODE = """
import pathlib, typing, gymnasium, msgspec, rollgym
pathlib.Path("imported").touch()
if "Mine-v0" not in gymnasium.registry:
    gymnasium.register("Mine-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=1)
class Mine(rollgym.ToolEnv):
    class Options(msgspec.Struct):
        command: str = "true"
        mode: typing.Literal["a", "b"] = "a"
        worth: float = 1
    async def grade(self, answer): return self.options.worth
class Sub(rollgym.Math): pass
def halve(episode): return episode.reward / 2
def parse(text, schemas):
    blocks = [block.partition("</tool_call>")[0] for block in text.split("<tool_call>")[1:]]
    return [rollgym.Call(**msgspec.json.decode(block)) for block in blocks]
def score(transcript): return 0.5
"""
ROUTES = {"a": {"env": "search-r1", "options": {"retriever": "none"}}, "*": {"env": "my code.py:Mine"}}
SEARCH = ["search-r1", "--tasks", "tasks.jsonl", "--set", "retriever=none"]
REGRADE = ["regrade", "run", "--out", "again"]
EXPORT = ["export", "run", "--as", "tasks", "--out", "some.jsonl"]


@pytest.fixture
def play(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my code.py").write_text(CODE)
    write_rows(Path("tasks.jsonl"), [{"question": "?", "answer": "4", "source": name} for name in "ab"])
    write_rows(Path("script.jsonl"), [{"response": ["<search>four</search>", "<answer>4</answer>"]}])

    def play(*arguments):
        status, _, err = cli("run", *arguments, "--policy", "script:script.jsonl", "--out", "run")
        assert status == 0, err
        Path("imported").unlink(missing_ok=True)
        for name in [name for name in sys.modules if name.startswith("rollgym_env_")]:
            monkeypatch.delitem(sys.modules, name)

    return play


def edit(change):
    stored = json.loads(Path("run/run.json").read_text())
    change(stored)
    Path("run/run.json").write_text(json.dumps(stored))


def line_to_add(cli, *command):
    status, _, err = cli(*command)
    assert status == 2 and "runs only if you name it" in err and not Path("imported").exists(), err
    return shlex.split(err.splitlines()[-1])


def rewards(folder):
    return sorted((line["source"], line["reward"]) for line in read_run(Path(folder)))


@pytest.mark.parametrize("command", [REGRADE, EXPORT])
@pytest.mark.parametrize(
    "run",
    [
        ["my code.py:Mine", "--tasks", "tasks.jsonl", "--set", "worth=2", "--set", "command=it's $X"],
        ["mix", "--tasks", "tasks.jsonl", "--set", f"routes={json.dumps(ROUTES)}"],
        ["gymnasium", "--limit", 1, "--set", "id=my code.py:Mine-v0", "--set", 'kwargs={"map_name": "8x8"}'],
    ],
    ids=["environment", "route", "game"],
)
def test_an_environments_code_runs_once_the_given_line_is_added(cli, play, run, command):
    play(*run)
    assert cli(*command, *line_to_add(cli, *command))[0] == 0 and Path("imported").exists()
    assert command == EXPORT or rewards("again") == rewards("run")


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_one_line_names_the_shapes_and_the_call_parser(cli, play, in_a_mix):
    vocabularies.family("qwen3").save_pretrained("tokenizer")
    mix = ["mix", "--tasks", "tasks.jsonl", "--set", f"routes={json.dumps({'*': ROUTES['a']})}"]
    named = ["--calls", "my code.py:parse", "--shape", "mask_truncated", "--shape", "my code.py:halve"]
    play(*(mix if in_a_mix else SEARCH), "--tokenizer", "tokenizer", *named)
    assert cli(*EXPORT)[0] == 0 and not Path("imported").exists()
    line = line_to_add(cli, *REGRADE)
    assert line == [word.replace("my code", str(Path("my code").absolute())) for word in named]
    assert cli(*REGRADE, *line)[0] == 0 and rewards("again") == rewards("run") == [("a", 0.5), ("b", 0.5)]


def test_naming_a_class_does_not_vouch_for_the_text_in_its_options(cli, play):
    options = ["--set=command=reboot", "--set=mode=b", "--set=worth=2"]
    play("my code.py:Mine", "--tasks", "tasks.jsonl", *options)
    status, _, err = cli(*REGRADE, "--env", "my code.py:Mine")
    assert status == 2 and err.splitlines()[-1].split() == ["--set", "command=reboot"]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("code", {"checker": "my code.py"}),
        ("code", {"unguarded": ["files", "network"]}),
        ("code", {"same_process": True}),
        ("math", {"unguarded": "files"}),
        ("code", {"packages": ["datasets"]}),
        ("gymnasium", {"id": "my code.py:Mine-v0"}),
        ("gymnasium", {"kwargs": {"env_id": "my code:Mine-v0"}}),
    ],
)
def test_a_built_ins_option_that_runs_code_or_weakens_the_sandbox_must_be_named(cli, play, env, options):
    play(*SEARCH)
    edit(lambda stored: stored.update(origin={"env": env}, default_options=[]))
    edit(lambda stored: stored["settings"].update(env=env, options=options))
    [name] = options
    for command in (REGRADE, [*REGRADE, "--env", env], EXPORT):
        flag, assignment = line_to_add(cli, *command)
        assert (flag, assignment.partition("=")[0]) == ("--set", name)


def test_the_line_quotes_no_secret_that_an_earlier_release_stored(cli, play):
    play("my code.py:Mine", "--tasks", "tasks.jsonl")
    edit(lambda stored: stored["settings"]["options"].update(db_pass="Xq7-hunter-2291"))
    err = cli(*REGRADE)[2]
    assert "db_pass was not stored" in err and "hunter" not in err


def test_a_subclass_keeps_the_guards_of_its_built_in(cli, play):
    play(*SEARCH)
    edit(lambda stored: stored["settings"].update(options={"unguarded": "files", "answer_line": "A:"}))
    err = cli(*REGRADE, "--env", "my code.py:Sub")[2]
    assert err.splitlines()[-1].split() == ["--set", "unguarded=files"]


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored["origin"].update(env="my code.py:Mine"),
        lambda stored: stored["origin"].update(calls="my code.py:parse"),
        lambda stored: stored["origin"].update(shape=["my code.py:halve"]),
        lambda stored: stored["origin"].update(env="mix"),
        lambda stored: stored["settings"].update(env="mix", options={"routes": ROUTES}),
        lambda stored: stored["settings"].update(calls="my code.py:parse"),
        lambda stored: stored["settings"].update(env="my code.py:Mine") or stored.pop("origin"),
        lambda stored: stored["settings"]["scorer"].update(function="my code.py:score"),
    ],
)
def test_no_reader_imports_what_an_edited_folder_names(cli, play, change):
    play(*SEARCH, "-n", 2, "--scorer", "my code.py:score")
    edit(change)
    readers = [[name, "run"] for name in ("audit", "report", "signal", "best-of")]
    for command in (REGRADE, EXPORT, ["export", "run", "--out", "a.jsonl"], *readers):
        assert cli(*command)[0] in (0, 2) and not Path("imported").exists()


def test_a_tokenizers_own_code_is_not_run(cli, play, tiny_model):
    play(*SEARCH)
    shutil.copytree(tiny_model, "tokenizer")
    Path("tokenizer/own.py").write_text(CODE)
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(own | {"trust_remote_code": True}))
    edit(lambda stored: stored.update(tokenizer="tokenizer"))
    for command in (REGRADE, ["audit", "run"], ["report", "run", "--html", "page.html"]):
        assert cli(*command)[0] in (0, 2) and not Path("imported").exists()


@pytest.mark.parametrize(
    "run",
    [
        [*SEARCH, "--set", "preset=paper", "--shape", "overlong_penalty(limit=50, buffer=40)"],
        [*SEARCH, "--scorer", "my code.py:score"],
        [
            "gymnasium",
            "--limit=1",
            "--max-turns=2",
            "--set=id=FrozenLake-v1",
            '--set=kwargs={"map_name": "8x8"}',
        ],
        ["mix", "--tasks", "tasks.jsonl", "--set", f"routes={json.dumps({'*': ROUTES['a']})}"],
    ],
)
def test_a_built_in_run_needs_no_more_arguments(cli, play, run):
    play(*run)
    assert cli(*REGRADE)[0] == cli(*EXPORT)[0] == 0
    assert rewards("again") == rewards("run") and not Path("imported").exists()


def test_an_address_that_only_the_folder_names_gets_no_key(cli, play, monkeypatch):
    with serve(FakeRetriever()) as retriever:
        play(*SEARCH, "--set", f"retriever={retriever.url}")
        headers = []
        retriever.fault = lambda request, number: headers.append(dict(request.headers))
        for name in ("ROLLGYM_API_KEY", "ROLLGYM_SCORER_API_KEY", "OPENAI_API_KEY", "HF_TOKEN"):
            monkeypatch.setenv(name, "s3cret")
        assert cli(*REGRADE)[0] == 0
    assert headers and "s3cret" not in str(headers)
