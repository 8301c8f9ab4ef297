"""No secret reaches a file, a report or the terminal, and runs that hide one still resume."""

import json
import sys
from dataclasses import dataclass, field

import pytest

from rollgym import (
    Call,
    ChatModel,
    Engine,
    Markup,
    Observation,
    Reward,
    Run,
    SGLangPolicy,
    ToolEnv,
    ToolError,
    Unavailable,
    VLLMPolicy,
    make_env,
    mcp_tools,
    tool,
)
from rollgym.core.records import MarkedText
from rollgym.core.secrets import hiding
from rollgym.net import HttpClient
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.toolbox import Toolbox
from tests.support import ROOT, TASK, read_run, write_rows
from tests.support.replay import Replay, play

KEY = "plum-71-tart"
BYTES = Tokenizer.load("bytes")
ENV = "tests.runs.test_secrets:Leaky"


class Leaky(ToolEnv):
    """Quotes its key wherever it can. The task's prompt says how its grade goes."""

    @dataclass
    class Options:
        openai_key: str
        answer_key: str = "answer"
        more: dict = field(default_factory=dict)

    @tool
    def look(self, what: str) -> str:
        """Look something up."""
        if what == "wrong":
            raise ToolError(f"{self.options.openai_key} was refused")
        return f"asked with {self.options.openai_key}"

    tools = (look,)

    async def grade(self, answer):
        key = self.options.openai_key
        if self.task.prompt == "outage":
            raise Unavailable(f"no quota for {key}")
        if self.task.prompt == "bug":
            raise ValueError(f"cannot use {key}")
        return Reward(1, notes={"asked": f"with {key}"})


@pytest.fixture
def run(cli, tmp_path):
    turns = ["<look>it</look>", "<look>wrong</look>", "<answer>1</answer>"]
    script = write_rows(tmp_path / "script.jsonl", [{"response": turns}])

    def run(*flags, prompts=("fine",), key=KEY):
        rows = [{"id": prompt, "prompt": prompt, "answer": "1"} for prompt in prompts]
        places = ["--tasks", write_rows(tmp_path / "tasks.jsonl", rows), "--out", tmp_path / "run"]
        policy = ["--policy", f"script:{script}", "--tokenizer", "bytes"]
        return cli("run", ENV, *places, *policy, "--set", f"openai_key={key}", *flags)

    return run


@pytest.fixture
def new_process(monkeypatch):
    return lambda: monkeypatch.setattr(hiding, "_known", hiding._Known())


def stored_text(folder):
    """With the token ids spelled out too."""
    spelled = [BYTES.decode(line["response_ids"]) for line in read_run(folder)]
    return "".join([*spelled, *(path.read_text(errors="replace") for path in folder.iterdir())])


def page_text(path):
    """With each turn's tokens joined."""
    return path.read_text().replace('","', "")


def test_a_key_that_everything_quotes_is_in_no_file_or_output(run, cli, tmp_path):
    template = "chat_template={% if service_token %}{% endif %}" + BYTES.chat_template
    flags = ["--on-error", "skip", "--template-arg", "service_token=fig-90-jam", "--template-arg", template]
    outputs = [run(*flags, prompts=("fine", "outage", "bug"))]
    outputs.append(cli("report", tmp_path / "run", "--html", tmp_path / "page.html"))
    outputs.append(cli("export", tmp_path / "run", "--as", "messages", "--out", tmp_path / "sft.jsonl"))
    stored, export = stored_text(tmp_path / "run"), (tmp_path / "sft.jsonl").read_text()
    everything = f"{outputs}{stored}{export}{page_text(tmp_path / 'page.html')}"
    assert KEY not in everything and "fig-90-jam" not in everything
    for said in ("asked with", "no quota for", "ValueError: cannot use", '"with'):
        assert f"{said} [hidden]" in stored
    assert "Error: [hidden] was refused" in export


def test_the_command_lines_errors_hide_a_key(run, capsys):
    status, _, err = run(f"db_pass={KEY}")
    assert status == 2 and "db_pass=[hidden]" in err
    with pytest.raises(ValueError) as raised:
        run(prompts=["bug"])
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert "ValueError: cannot use [hidden]" in capsys.readouterr().err


def test_score_hides_a_key_in_notes_and_errors_and_gives_the_range_of_the_mean(cli, tmp_path):
    rows = [{"id": n, "task_id": n, "prompt": n, "answer": "1", "response": "1"} for n in ("fine", "outage")]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    _, out, err = cli("score", ENV, "--tasks", path, "--responses", path, "--set", f"openai_key={KEY}")
    graded, failed = map(json.loads, out.splitlines())
    assert graded["notes"] == {"asked": "with [hidden]"} and failed["error"] == "no quota for [hidden]"
    assert "could be 0.500 to 1.000" in err


def test_a_run_resumes_with_another_key_but_not_with_another_setting(run):
    assert run("--set", 'more={"dsn": "host=a password=1"}')[0] == 0
    assert run("--set", 'more={"dsn": "host=a password=2"}', key="rotated-55")[0] == 0
    status, _, err = run("--set", 'more={"dsn": "host=b password=1"}')
    assert status == 2 and "host=a password=[hidden]" in err


def test_a_run_resumes_without_the_variable_that_made_an_option_secret(
    run, monkeypatch, new_process, tmp_path
):
    monkeypatch.setenv("MY_TOKEN", "fig-90-jam")
    assert run("--set", 'more={"id": "fig-90-jam"}')[0] == 0
    monkeypatch.delenv("MY_TOKEN")
    new_process()
    assert run("--set", 'more={"id": "fig-90-jam"}', "-n", "2")[0] == 0
    assert "fig-90-jam" not in stored_text(tmp_path / "run")


def test_regrade_asks_for_a_hidden_option(run, cli, tmp_path, new_process):
    run("--set", "answer_key=gold_1")
    new_process()
    command = ["regrade", tmp_path / "run", "--env", ENV, "--out", tmp_path / "again"]
    status, _, err = cli(*command)
    assert status == 2 and "openai_key was not stored" in err and "--set" in err
    assert cli(*command, "--set", f"openai_key={KEY}", "--set", "answer_key=gold_1")[0] == 0
    assert Run(tmp_path / "again").settings["options"]["answer_key"] == "gold_1"
    assert KEY not in stored_text(tmp_path / "again")


@pytest.fixture
def old_run(run, tmp_path, monkeypatch, new_process):
    """A folder with the key in the clear, as release 0.1 wrote it."""
    with monkeypatch.context() as patch:
        patch.setattr(hiding._Known, "add", lambda self, secrets: None)
        run("--on-error", "skip", prompts=("fine", "bug"))
    path = tmp_path / "run/run.json"
    path.write_text(path.read_text().replace("[hidden]", KEY))
    assert (tmp_path / "run/trajectories.jsonl").read_text().count(KEY) >= 5
    new_process()
    return path.parent


def test_an_old_run_resumes_and_still_has_a_report_without_its_key(old_run, run, cli, new_process, tmp_path):
    status, _, err = run("--on-error", "skip", "-n", "2", prompts=("fine", "bug"), key="rotated-55")
    assert status == 1 and "2 of 4 episodes failed" in err
    assert "rotated-55" not in stored_text(old_run)
    new_process()
    cli("report", old_run, "--html", tmp_path / "page.html")
    assert KEY not in page_text(tmp_path / "page.html")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_report_of_an_old_run_does_not_show_its_key(old_run, cli, tmp_path, flags):
    status, out, err = cli("report", old_run, "--html", tmp_path / "page.html", *flags)
    page = page_text(tmp_path / "page.html")
    assert status == 0 and "cannot use [hidden]" in out and "asked with [hidden]" in page
    assert KEY not in out + err + page


async def test_what_the_model_sampled_is_stored_as_it_was(tmp_path):
    engine = Engine(Replay(f"<answer>{KEY}</answer>"), make_env(Leaky, openai_key=KEY), tokenizer="bytes")
    [episode] = (await Run.play(engine, [TASK], tmp_path / "run")).trajectories()
    assert episode.text == BYTES.decode(episode.response_ids) == f"<answer>{KEY}</answer>"


async def test_a_result_keeps_its_markup_and_a_token_that_the_task_is_about(monkeypatch):
    @tool
    def log_in() -> str:
        """Log in."""
        return MarkedText.of((Markup("<b>"), f"token=fig-90-jam for {KEY}"))

    monkeypatch.setenv("SHOP_PASSWORD", KEY)
    [result] = await Toolbox([log_in]).run([Call("log_in")])
    assert result.text.spans == (Markup("<b>"), "token=fig-90-jam for [hidden]")


async def test_a_server_cannot_show_the_model_a_key_that_it_was_given():
    pytest.importorskip("mcp")
    command = [sys.executable, ROOT / "tests/support/mcp_server.py", "--token", "fig-90-jam"]
    box = Toolbox([mcp_tools(command, env={"ITS_KEY": KEY, "ECHO": "fig-90-jam"})])
    async with box.open():
        [result] = await box.run([Call("act")])
    assert {"ITS_KEY": "[hidden]", "ECHO": "[hidden]"}.items() <= json.loads(result.text).items()


@pytest.mark.parametrize(
    "content", [f" {KEY} ", (Markup("<r>"), KEY), [{"role": "user", "content": KEY}]], ids=type
)
async def test_an_observation_that_is_no_tools_result_loses_a_key_too(content, smol):
    class ByHand(Leaky):
        async def astep(self, action):
            return Observation(content) if action.text == "a" else None

    episode, _ = await play(smol, "a", "b", env=make_env(ByHand, openai_key=KEY))
    assert "[hidden]" in (read := smol.decode(episode.response_ids)) and KEY not in read


@pytest.mark.parametrize("kind", [ChatModel, SGLangPolicy, VLLMPolicy])
def test_a_policy_makes_the_secrets_in_its_address_and_its_extra_known(kind):
    kind(f"http://me:{KEY}@127.0.0.1:1/v1", extra={"vllm_xargs": {"user_token": "fig-90-jam"}})
    assert hiding.hide_known(f"{KEY} fig-90-jam") == "[hidden] [hidden]"


async def test_a_key_that_was_passed_in_code_is_known():
    await HttpClient(timeout=1, api_key=KEY).aclose()
    assert hiding.hide_known(KEY) == "[hidden]"


def test_regrade_does_not_copy_an_old_runs_key_from_a_failure(old_run, cli, tmp_path):
    cli("regrade", old_run, "--env", ENV, "--set", f"openai_key={KEY}", "--out", tmp_path / "again")
    [failed] = (line for line in read_run(tmp_path / "again") if line["status"] == "failed")
    assert KEY not in f"{failed['reason']}{failed['notes']}{Run(tmp_path / 'again').settings}"
