"""One settings file serves every command, and a setting that can have no effect is refused."""

import io
import json
import textwrap
from pathlib import Path

import pytest
import yaml

from rollgym import Engine, InputError, Limits, Run, ScriptPolicy
from tests.support import trainer_settings, write_rows

CODE = """
from dataclasses import dataclass
from rollgym import AgentEnv, Env, Observation

class Endless(Env):
    @dataclass
    class Options:
        pay: float = 0.0

    async def areset(self, task, *, seed=None):
        return Observation("Go.")

    async def astep(self, action):
        return Observation("Again.")

    async def agrade(self, actions):
        return self.options.pay * len(actions)

class Agent(AgentEnv):
    async def solve(self, task, endpoint):
        return 1.0

def half(transcript):
    return 0.5
"""
ENDLESS, AGENT = "own.py:Endless", "own.py:Agent"
SETTINGS = {"env": ENDLESS, "options": {"pay": 0.125}, "limits": {"turns": 2}}
IDLE = {"env": AGENT, "overlong": "left"}
LOOP = {"name": "rollgym", "_target_": "rollgym.trainers.verl.AgentLoop"}
FILES = {
    "slime": lambda settings: {"use_tis": True, "rollgym": settings},
    "verl": lambda settings: [{"name": "other", "_target_": "their.Loop"}, LOOP | settings],
}
CLEAN = f"env: {ENDLESS}\noptions:\n  pay: 0.125\nlimits:\n  turns: 2\nmax_turn_tokens: 50\n"
RUN = ("run", "--tasks", "tasks.jsonl", "--policy", "script:replies.jsonl", "--out", "run")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n.\n" * 4))
    Path("own.py").write_text(CODE)
    write_rows(Path("tasks.jsonl"), [{"id": "1", "question": "?", "answer": "7"}])
    write_rows(Path("replies.jsonl"), [{"task_id": "1", "response": ["a"] * 4}])


def save(document):
    Path("settings.yaml").write_text(yaml.safe_dump(document))
    return "settings.yaml"


def problems(cli, document, *flags):
    status, out, _ = cli("check", save(document), *flags)
    assert status == 1
    return [line for line in out.splitlines() if line.startswith("problem: ")]


@pytest.mark.parametrize("trainer", FILES)
@pytest.mark.parametrize(("flags", "reward"), [((), 0.25), (("--max-turns", 3, "--set", "pay=0.25"), 0.75)])
def test_a_trainers_file_serves_every_command_and_flags_override_it(cli, trainer, flags, reward):
    given = ("--config", save(FILES[trainer](SETTINGS)), "--tasks", "tasks.jsonl", *flags)
    assert cli("run", *given, "--policy", "script:replies.jsonl", "--out", "run")[0] == 0
    assert Run("run").summary["reward_mean"] == reward
    assert json.loads(cli("score", *given, "--responses", "replies.jsonl")[1])["reward"] == reward
    assert f"truncated (turns), reward {reward}\n" in cli("play", *given)[1]
    assert "junk earns reward" in cli("probe", *given)[1]
    assert "probe passed" in cli("probe", *given, "--set", "pay=0")[1]


def test_what_only_a_trainer_uses_is_named_and_left_aside(cli):
    status, _, err = cli(*RUN, "--config", save({"rollgym": SETTINGS | {"record": "kept", "patience": 5}}))
    assert status == 0 and not Path("kept").exists()
    assert "no use for the file's record" in err and "no use for the file's patience" in err


@pytest.mark.parametrize("separator", ["\n", r"\n"])
def test_a_step_separator_means_the_same_to_run_and_to_a_trainer(cli, separator):
    settings = SETTINGS | {"scorer": "own.py:half", "step_separator": separator}
    assert cli(*RUN, "--config", save({"rollgym": settings}))[0] == 0
    assert Run("run").settings["step_separator"] == trainer_settings(settings)[1].step_separator


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (f"{ENDLESS} --scorer-weight 1", "`scorer_weight` has no effect without `scorer`"),
        (f"{ENDLESS} --scorer own.py:half --expand 4", "`expand` has no effect without `step_beam`"),
        (f"{ENDLESS} --reduce mean", "no effect without --scorer"),
        (f"{ENDLESS} --device cpu", "--device has no effect"),
        (f"{ENDLESS} --patience 5", "--patience has no effect"),
        (f"{ENDLESS} --overlong left", "`overlong` has no effect"),
        (f"{AGENT} --max-tool-seconds 5", "`tool_seconds` has no effect"),
        (f"{ENDLESS} --scorer= --scorer-weight 0.5", "scorer"),
        ("math --max-tool-seconds 5", "tool_seconds"),
    ],
)
def test_a_flag_that_can_have_no_effect_is_refused(cli, arguments, named):
    status, _, err = cli(*RUN, *arguments.split())
    assert status == 2 and named in err and not Path("run").exists()


def test_a_limit_that_every_route_overrides_is_refused(cli):
    mix = {"env": "mix", "options": {"routes": {"*": SETTINGS}}}
    status, _, err = cli(*RUN, "--config", save({"rollgym": mix}), "--max-turns", 3)
    assert status == 2 and "turns" in err


@pytest.mark.parametrize("flags", ["--tasks tasks.jsonl --answer 8", "--question ? --answer 7 --task 2"])
def test_play_refuses_a_flag_that_does_not_apply_to_its_task(cli, flags):
    status, _, err = cli("play", "--config", save(SETTINGS), *flags.split())
    assert status == 2 and flags.split()[-2] in err


@pytest.mark.parametrize(
    ("env", "keywords", "named"),
    [
        (ENDLESS, {"scorer_weight": 0.5}, "`scorer_weight` has no effect"),
        (ENDLESS, {"scorer": "own.py:half", "expand": 2}, "`expand` has no effect"),
        (ENDLESS, {"limits": Limits(overlong="left")}, "`overlong` has no effect"),
        (ENDLESS, {"record": "kept"}, "`record` is a setting for slime"),
        (AGENT, {"limits": Limits(tool_seconds=5)}, "`tool_seconds` has no effect"),
    ],
)
def test_a_keyword_that_can_have_no_effect_is_refused(env, keywords, named):
    with pytest.raises(InputError, match=named):
        Engine(ScriptPolicy(["a"]), env, **keywords)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (
            {"env": ENDLESS, "options": {"pai": 1}, "limits": {"turns": 0, "token": 5}, "shape": "nope"}
            | {"retrys": 1, "seed": 1, "record_share": 0.5},
            ["'pai'", "turns must be", "'token'", "'nope'", "'retrys'", "`seed`", "`record_share`"],
        ),
        ({"env": "mix", "options": {"routes": {"a": {"env": "x"}, "b": {"env": "y"}}}}, ["'x'", "'y'"]),
        (IDLE | {"max_tool_seconds": 5}, ["`overlong`", "`tool_"]),
    ],
)
def test_check_lists_every_problem_of_a_file(cli, settings, named):
    found = problems(cli, {"rollgym": settings})
    assert [name for name in named if not any(name in problem for problem in found)] == []
    assert len(found) == len(named)


def test_check_holds_rows_to_trls_rules_only_for_trl(cli):
    rows = [{"prompt": "a", "answer": answer} for answer in "112"] + [{"prompt": "b", "images": ["b.png"]}]
    tasks = ("--tasks", write_rows(Path("rows.jsonl"), rows))
    clash, images = problems(cli, SETTINGS, *tasks)
    assert "line 3: two rows differ in their answer" in clash and "line 4: a row has images" in images
    assert cli("check", save({"rollgym": SETTINGS}), *tasks, "--limit", 3)[0] == 0
    assert "no `prompt` column, which TRL needs" in cli("check", save(SETTINGS), "--tasks", "tasks.jsonl")[1]


@pytest.mark.parametrize("text", [CLEAN, "rollgym:\n" + textwrap.indent(CLEAN, "  ")], ids=["plain", "slime"])
@pytest.mark.parametrize(
    ("edits", "encoding"),
    [
        ({"\n": "\r\n"}, "utf-8-sig"),
        ({"\n": "\r\n"}, "utf-16"),
        ({"max_turn_tokens": "max-turn-tokens"}, "utf-8"),
        ({"0.125": "'0.125'", ": 2": ': "2"', "50": "'50'"}, "utf-8"),
        ({": 2": ": 2.0  # at most", "50": "050"}, "utf-8"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_run(cli, text, edits, encoding):
    for old, new in edits.items():
        text = text.replace(old, new)
    Path("saved.yaml").write_bytes(text.encode(encoding))
    assert cli(*RUN, "--config", "saved.yaml")[0] == 0
    assert (Run("run").summary["reward_mean"], Run("run").settings["limits"]["turn_tokens"]) == (0.25, 50)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("turns", "tool-second", "mean tool_seconds?"), ("  t", "\tt", "line 5"), ("50", "1,000", "max_turn_")],
)
def test_a_file_that_cannot_be_read_as_meant_is_refused_with_its_cause(cli, old, new, cause):
    Path("saved.yaml").write_text(CLEAN.replace(old, new))
    for command in ((*RUN, "--config"), ("check",)):
        status, out, err = cli(*command, "saved.yaml")
        assert status != 0 and cause in out + err


def test_another_commands_flag_is_passed_over_and_every_unknown_key_is_named(cli):
    status, _, err = cli("probe", "--tasks", "tasks.jsonl", "--config", save({"env": ENDLESS, "n": 8}))
    assert status == 0 and "probe has no use for the file's n" in err
    status, _, err = cli(*RUN, "--config", save(SETTINGS | {"limts": {}, "sampeling": {}}))
    assert status == 2 and "'limts'" in err and "'sampeling'" in err


def test_a_section_that_is_not_indented_under_rollgym_is_refused(cli):
    status, _, err = cli(*RUN, "--config", save({"rollgym": {"env": ENDLESS}, "limits": {"turns": 1}}))
    assert status == 2 and "`limits` stands beside `rollgym`" in err
