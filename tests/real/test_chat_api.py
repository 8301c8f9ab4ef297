import json
import subprocess
import sys
import time

import pytest

from rollgym import ChatModel, Engine, InputError, Limits, Message, Task
from rollgym.errors import Refused, TooLong
from tests.support import CORPUS, QUESTIONS, read_run, search_env, write_rows

pytestmark = pytest.mark.real


def test_search_r1_survives_a_kill_and_writes_what_a_token_run_does(cli, sglang, tmp_path):
    common = ["run", "search-r1", "--tasks", QUESTIONS, "--set", f"retriever={CORPUS}", "--set", "examples=3"]
    common += ["--limit", 4, "--temperature", 0, "--max-turns", 2, "--max-turn-tokens", 32]
    chat, tokens = tmp_path / "chat", tmp_path / "tokens"
    command = [*common, "--policy", f"openai:{sglang.url}/v1", "--out", chat, "--concurrency", 1]
    lines = chat / "trajectories.jsonl"
    with subprocess.Popen([sys.executable, "-m", "rollgym", *map(str, command)]) as run:
        while run.poll() is None and not (lines.exists() and lines.stat().st_size):
            time.sleep(0.1)
        run.kill()
    before = read_run(chat)
    assert 0 < len(before) < 4 and cli(*command)[0] == 0
    episodes = read_run(chat)
    assert episodes[: len(before)] == before and len({episode["task_id"] for episode in episodes}) == 4
    assert any("<information>Doc 1" in s["text"] for episode in episodes for s in episode["segments"])

    # Later turns differ, since a result comes as a user's message here.
    assert cli(*common, "--policy", sglang.url, "--out", tokens)[0] == 0
    exact = {episode["task_id"]: episode for episode in read_run(tokens)}
    for episode in episodes:
        turn, twin = episode["segments"][0], exact[episode["task_id"]]
        first = twin["segments"][0]
        assert turn["text"] == first["text"][: len(first["text"]) - first.get("trim", 0)]
        assert turn["usage"] == {"prompt_tokens": len(twin["prompt_ids"]), "completion_tokens": first["end"]}
    status, out, _ = cli("report", tokens, chat)
    assert status == 0 and "paired" in out


def test_math_grades_a_whole_turn_and_truncates_a_cut_one(cli, sglang, tmp_path):
    # So small a model writes no box by itself, so the server's grammar makes it.
    extra = {"regex": r"\\boxed\{4\}"}
    source = f"import rollgym\nboxed = rollgym.ChatModel('{sglang.url}/v1', extra={extra!r})"
    (tmp_path / "models.py").write_text(source)
    tasks = write_rows(tmp_path / "t.jsonl", [{"prompt": "2 + 2?", "answer": gold} for gold in "45"])

    def outcomes(policy, out, tokens):
        command = ["run", "math", "--tasks", tasks, "--policy", policy, "--out", tmp_path / out]
        assert cli(*command, "--temperature", 0, "--max-turn-tokens", tokens)[0] == 0
        episodes = sorted(read_run(tmp_path / out), key=lambda episode: episode["task_id"])
        return [(episode["reward"], episode["reason"]) for episode in episodes]

    assert outcomes(f"{tmp_path}/models.py:boxed", "whole", 16) == [(1, None), (0, None)]
    assert outcomes(f"openai:{sglang.url}/v1", "cut", 3) == [(0, "tokens")] * 2
    assert json.loads((tmp_path / "cut/summary.json").read_text())["per_episode"]["sampled_tokens"] == 3


async def test_the_real_servers_refusals_are_understood(sglang):
    url = f"{sglang.url}/v1"
    with pytest.raises(InputError, match="not another"):
        await Engine(ChatModel(url, "another"), search_env()).__aenter__()
    with pytest.raises(InputError, match="--tool-call-parser"):
        await Engine(ChatModel(url), search_env(), calls="auto").__aenter__()
    async with Engine(ChatModel(url), search_env(), limits=Limits(turn_tokens=8)) as engine:
        episode = await engine.run(Task(id="1", prompt=" x" * 2100, answer="x"))
    assert (episode.status, episode.reason) == ("truncated", "context")


async def test_a_conversation_too_long_for_a_judge_is_blamed_on_whoever_wrote_it(sglang):
    async with ChatModel(f"{sglang.url}/v1") as chat:
        with pytest.raises(TooLong):
            await chat.reply(
                [Message("system", "Grade it."), Message("user", "word " * 20_000)], max_tokens=8
            )
        with pytest.raises(Refused, match="system prompt"):
            await chat.reply([Message("system", "word " * 20_000), Message("user", "Hello")])
