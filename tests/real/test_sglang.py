import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import aclosing

import httpx
import pytest

from rollgym import (
    Engine,
    InputError,
    Limits,
    Rendered,
    Request,
    Run,
    Sampling,
    SGLangPolicy,
    Task,
    ToolEnv,
    Trajectory,
)
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.hf.policy import load_model
from tests.real.processes import ADMIN_KEY, router
from tests.support import CORPUS, QUESTIONS, ROOT, SMOL, TASK, read_run, search_env, shared, write_rows
from tests.support.replay import spell

pytestmark = pytest.mark.real
COUNTING = Task(id="1", prompt=Rendered("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"))
GREEDY = Sampling(temperature=0)


class Free(ToolEnv):
    async def grade(self, answer):
        return 0


@pytest.fixture
def fully_audited(cli):
    def check(folder):
        status, out, _ = cli("audit", folder, "--model", SMOL)
        sampled = sum(sum(episode["loss_mask"]) for episode in read_run(folder))
        assert status == 0 and f"{sampled} recomputed" in out and "unchecked" not in out, out

    return check


def run_command(url, out, *more, tasks=QUESTIONS, corpus=CORPUS):
    options = ["--set", f"retriever={corpus}", "--set", "examples=3", "--temperature", 0.7]
    limits = ["--max-turns", 2, "--max-turn-tokens", 48]
    return list(
        map(
            str,
            ["run", "search-r1", "--tasks", tasks, "--policy", url, "--out", out, *options, *limits, *more],
        )
    )


def test_real_questions_are_searched_and_pass_the_audit(cli, sglang, fully_audited, tmp_path):
    data = {"tasks": shared("data/search/hotpotqa.jsonl"), "corpus": shared("data/search/corpus.jsonl.gz")}
    assert cli(*run_command(sglang.url, tmp_path, "--limit", 4, "-n", 2, "--top-p", 0.9, **data))[0] == 0
    episodes = read_run(tmp_path)
    assert len(episodes) == 8 and any(
        "<information>Doc 1" in s["text"] for e in episodes for s in e["segments"]
    )
    fully_audited(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["precision"] == "float32"


async def test_the_server_is_a_reference_for_the_audit(cli, sglang, tmp_path):
    settings = {"limits": Limits(turn_tokens=16), "sampling": Sampling(temperature=0.7)}
    await Run.play(
        Engine(sglang.url, Free, **settings), [Task(id="1", prompt=Rendered("One day,"))], tmp_path
    )
    [episode] = read_run(tmp_path)
    status, out, _ = cli("audit", tmp_path, "--model", sglang.url)
    assert status == 0 and f"{sum(episode['loss_mask'])} recomputed" in out, out
    episode["segments"][0]["temperature"] = 1.0
    write_rows(tmp_path / "trajectories.jsonl", [episode])
    assert cli("audit", tmp_path, "--model", sglang.url)[0] == 1


@pytest.mark.parametrize(
    "pieces",
    [["he", "llo", "<answer>Corvane</answer", ">.", "junk"], [*"<answer>Corvane</answer>", "junk"]],
    ids=["runs past the tag", "spelled by characters"],
)
async def test_the_server_itself_stops_at_the_tag(sglang, smol, pieces):
    pickled_class = b"cforcing\nForce\n."
    extra = {
        "custom_logit_processor": json.dumps({"callable": pickled_class.hex()}),
        "sampling_params": {"custom_params": {"script": [*spell(smol, pieces), smol.eos_id]}},
    }
    async with Engine(SGLangPolicy(sglang.url, extra=extra), search_env()) as engine:
        episode = await engine.run(TASK)
    assert (episode.response_ids, episode.reward) == (spell(smol, pieces[:-1]), 1)
    assert episode.segments[0].meta["completion_tokens"] == len(episode.response_ids)


async def test_the_context_is_used_up_to_the_servers_margin(sglang):
    task = Task(id="1", prompt=Rendered(" x" * 2041))
    async with Engine(sglang.url, Free, sampling=GREEDY) as engine:
        episode = await engine.run(task)
    assert (episode.reason, len(episode.prompt_ids + episode.response_ids)) == ("context", 2046)


async def test_another_tokenizer_is_refused(sglang):
    with pytest.raises(InputError, match="is not the server's"):
        await Engine(sglang.url, Free, tokenizer="distilbert/distilgpt2").__aenter__()


async def test_the_servers_own_refusals_are_understood(sglang):
    async with aclosing(SGLangPolicy(sglang.url)) as policy:
        await policy.start(None)
        lowered = await policy.generate(Request([5] * 2040, 100, Sampling(extra={"ignore_eos": True})))
        assert (len(lowered.ids), lowered.finish) == (6, "length")
        for length in (2044, 3000):
            refused = await policy.generate(Request([5] * length, 1))
            assert (refused.ids, refused.finish) == ([], "length")


def label_weights(server, version):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    url = f"{server.url}/update_weight_version"
    httpx.post(url, json={"new_version": version}, headers=headers).raise_for_status()


async def running(server):
    async with httpx.AsyncClient() as client:
        loads = (await client.get(f"{server.url}/v1/loads")).json()["loads"]
    return sum(load["num_running_reqs"] for load in loads)


async def abort_in_mid_turn(url, server):
    flag = []
    policy = SGLangPolicy(url, api_key=ADMIN_KEY)
    async with Engine(policy, Free, sampling=GREEDY, limits=Limits(tokens=1500)) as engine:
        playing = asyncio.create_task(engine.run(COUNTING, should_abort=lambda: bool(flag)))
        while not await running(server):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        flag.append(True)
        aborted = await playing
    assert aborted.status == "aborted" and 0 < len(aborted.response_ids) < 1500
    return aborted


async def test_an_aborted_episode_goes_on_under_a_new_weight_version_and_passes_the_audit(sglang, smol):
    saved = (await abort_in_mid_turn(sglang.url, sglang)).to_json()
    count = len(Trajectory.from_json(saved).response_ids)
    label_weights(sglang, "next")
    async with Engine(
        sglang.url, Free, sampling=Sampling(temperature=0.3), limits=Limits(tokens=count + 8)
    ) as engine:
        record = await engine.run(COUNTING, resume=Trajectory.from_json(saved))
    spans = [(span.version, span.start, span.end) for s in record.segments for span in s.weight_versions]
    assert spans == [("default", 0, count), ("next", count, count + 8)]
    audit = Audit(smol, load_model(SMOL))
    assert audit.check(record) is None and audit.result.recomputed == count + 8


async def test_a_run_through_the_router_passes_the_audit_and_can_be_aborted(sglang, fully_audited, tmp_path):
    with router(sglang, tmp_path / "router.log") as front:
        await abort_in_mid_turn(front.url, sglang)
        async with Engine(front.url, Free) as engine:
            assert engine.policy.room(2000) == 46 and await engine.policy.cache_sizes() == [16384]
        command = run_command(front.url, tmp_path / "run", "--limit", 4)
        await asyncio.to_thread(subprocess.run, [sys.executable, "-m", "rollgym", *command], check=True)
    fully_audited(tmp_path / "run")


def test_a_run_outlives_a_server_restart_and_passes_the_audit(sglang, fully_audited, tmp_path):
    label_weights(sglang, "default")
    command = run_command(sglang.url, tmp_path, "--limit", 6, "--concurrency", 2, "--patience", 400)
    lines = tmp_path / "trajectories.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "rollgym", *command], stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None and not (lines.exists() and lines.stat().st_size):
            time.sleep(0.1)
        sglang.kill()
        sglang.start()
        err = run.stderr.read()
    assert run.returncode == 0 and "trying again" in err, err
    assert len(read_run(tmp_path)) == 6
    fully_audited(tmp_path)


def test_the_chat_example_searches_through_the_openai_route(sglang):
    command = [sys.executable, ROOT / "examples/07_chat_api.py", f"{sglang.url}/v1", SMOL]
    out = subprocess.check_output(command, text=True, env=os.environ | {"no_proxy": "127.0.0.1"})
    assert "</search> \n\n<information>Doc 1" in out and "reward:" in out
