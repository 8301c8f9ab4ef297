import json
import runpy

import pytest
from aiohttp import web

from rollgym import Unavailable
from tests.support import ROOT, read_run, write_rows
from tests.support.chat import FakeChat, verdict
from tests.support.serving import serve


@pytest.fixture
def run(monkeypatch, capsys):
    def run(number, *arguments):
        [path] = (ROOT / "examples").glob(f"{number:02}_*.py")
        monkeypatch.setattr("sys.argv", ["", *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


def script(folder, *turns):
    return f"script:{write_rows(folder / 's.jsonl', [{'response': turns}])}"


@pytest.mark.parametrize(
    ("number", "ending"), [(1, "'letter']} 3"), (2, "reward: 1.0"), (4, "tries: 3 reward: 1.0")]
)
def test_an_example_that_needs_no_model(run, number, ending):
    assert run(number).rstrip().endswith(ending)


def test_the_weather_example_calls_its_tool(run, tmp_path):
    out = run(
        3, script(tmp_path, "<weather>Oslo</weather>", "<weather>Skerrin</weather>", "<answer>Foggy</answer>")
    )
    assert out.count("reward 1.0") == 2 and "no station in Oslo" in out and "<result>foggy</result>" in out


def test_the_native_calls_example(run, qwen, tmp_path):
    qwen.source.save_pretrained(tmp_path / "qwen")
    call = '<tool_call>\n{"name": "multiply", "arguments": {"a": 4817, "b": 3209}}\n</tool_call>'
    out = run(5, script(tmp_path, call, "15,457,753"), tmp_path / "qwen")
    assert "<tool_response>\n15457753\n" in out and out.endswith("reward: 1.0\n")


@pytest.mark.real  # OpenAI's client takes seconds to import
def test_the_agent_example(run, qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    qwen.source.save_pretrained(tmp_path / "qwen")
    call = '<tool_call>\n{"name": "order_status", "arguments": {"order": "B42"}}\n</tool_call>'
    out = run(14, script(tmp_path, call, "Delayed."), tmp_path / "qwen")
    assert "<tool_response>\ndelayed\n" in out and out.endswith("sequences: 1 reward: 1.0\n")


def test_the_web_search_example_reads_results_and_fails_in_an_outage(run, monkeypatch):
    class Api:
        status = 200

        async def handle(self, request):
            hits = [{"title": request.query["q"], "content": "Lima"}, {"title": "No snippet"}]
            return web.json_response({"results": hits}, status=self.status)

    with serve(Api()) as api:
        monkeypatch.setenv("SEARCH_URL", api.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "<result>capital of Peru: Lima\nNo snippet" in run(6)
        api.status = 429
        with pytest.raises(Unavailable):
            run(6)


def test_the_chat_example_searches_and_answers(run):
    def say(body):
        searched = "<information>" in body["messages"][-1]["content"]
        return "<answer>Sable River</answer>" if searched else "<search>Vessany</search> and so on"

    with serve(FakeChat(say)) as api:
        out = run(7, api.base)
    assert "</search> \n\n<information>Doc 1" in out and out.endswith("reward: 1.0\n")


def test_the_help_desk_has_a_simulated_user_tools_and_a_judge(cli, tmp_path):
    def say(body):
        system, *talk = (message["content"] for message in body["messages"])
        if "VERDICT" in system:
            refunded = json.loads(talk[0])["reference"]["refunded"] == ["A7"]
            return f"As I see it.\n{verdict(body, 'yes, yes' if refunded else 'yes, no')}"
        return "It is A7." if talk[-1] == "Which order?" else "DONE"

    tasks = write_rows(tmp_path / "t.jsonl", [{"prompt": "Where is my kettle?", "goal": "Your order is A7."}])

    def play(name, *turns):
        env, out = f"{ROOT}/examples/13_simulated_user.py:HelpDesk", tmp_path / name
        policy = script(tmp_path, "<answer>Which order?</answer>", "<look_up>A7</look_up>", *turns)
        cli("run", env, "--tasks", tasks, "--policy", policy, "--out", out, "--set", f"chat={api.base}")
        [episode] = read_run(out)
        return episode

    with serve(FakeChat(say)) as api:
        good, bad = play("good", "<refund>A7</refund>", "Refunded."), play("bad", "I have refunded it.")
        api.say = lambda body: "DONE"
        unjudged = play("unjudged", "Bye.")
    assert (good["reward"], bad["reward"], unjudged["status"]) == (1, 0.25, "failed")
    assert good["notes"]["judge"].startswith("As I see it.") and "It is A7." in good["segments"][1]["text"]
