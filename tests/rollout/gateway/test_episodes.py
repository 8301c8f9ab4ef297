"""An agent's episode as any other: limits, faults, aborts, keys, and the commands."""

import asyncio
import json
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import pytest

from rollgym import (
    AgentEnv,
    Engine,
    Faults,
    Generation,
    InputError,
    Limits,
    Reward,
    Scorer,
    ScriptPolicy,
    Task,
    Unavailable,
    check_env,
    make_env,
)
from rollgym.rollout.context import tokens
from tests.support import read_run, write_rows
from tests.support.agents import (
    ASK,
    QUESTION,
    Puppet,
    Refused,
    causes,
    chat,
    counting,
    env_of,
    play,
    results,
    tokenizer_of,
)
from tests.support.serving import until

# An agent in another process. It prints the reply.
PROGRAM = """
import json, sys, urllib.request
url, key = sys.argv[1:]
body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
request = urllib.request.Request(f"{url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(json.load(direct.open(request))["choices"][0]["message"]["content"])
"""


async def until_done(endpoint):
    messages = [ASK]
    while (message := await chat(endpoint, messages)).get("tool_calls"):
        messages += [message, *results(message)]


def engine_for(agent, policy=None, attributes=None, **settings):
    env = env_of(agent, **attributes or {})
    return Engine(policy or Puppet(counting("qwen3")), env, tokenizer=tokenizer_of("qwen3"), **settings)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(turns=2), "turns"),
        (Limits(tokens=300), "tokens"),
        (Limits(turn_tokens=5), "tokens"),
        (Limits(context=500), "context"),
        (Limits(context=5), "context"),
    ],
)
async def test_a_limit_is_a_context_length_error_and_truncates_the_episode(limits, reason):
    async def careful(endpoint):
        with pytest.raises(Refused) as refused:
            await until_done(endpoint)
        assert (refused.value.status, refused.value.error["code"]) == (400, "context_length_exceeded")
        return 0.5

    for agent, reward in ((careful, 0.5), (until_done, 0)):
        episode, _ = await play(agent, counting("qwen3"), limits=limits)
        assert (episode.status, episode.reason, episode.reward) == ("truncated", reason, reward)
        assert episode.prompt and len(episode.response_ids) <= (limits.tokens or 500)
    assert episode.notes["agent_error"].startswith("Refused: 400")


async def test_the_limit_on_tokens_covers_all_sequences():
    async def agent(endpoint):
        while True:
            await chat(endpoint, [ASK])

    episode, _ = await play(agent, ["Ten tokens"], limits=Limits(tokens=25))
    assert [len(sequence.response_ids) for sequence in episode.sequences] == [11, 11, 3]


@pytest.mark.parametrize("max_tokens", [None, 30])
async def test_the_limit_on_tokens_covers_requests_that_overlap(max_tokens):
    async def agent(endpoint):
        asks = (chat(endpoint, [ASK], max_tokens=max_tokens) for _ in range(30))
        await asyncio.gather(*asks, return_exceptions=True)

    async def overlap(request, generation):
        running.append(request)
        await asyncio.sleep(0.02)
        at_once.append(len(running))
        running.remove(request)

    running, at_once, policy = [], [], Puppet(["Ten tokens"])
    policy.before_reply = overlap
    episode, _ = await play(agent, policy, limits=Limits(tokens=100))
    assert [sequence.response_tokens for sequence in episode.sequences] == [11] * 9 + [1]
    assert episode.reason == "tokens" and max(at_once) <= (3 if max_tokens else 1)


async def test_an_agent_may_go_on_with_less_once_a_result_did_not_fit():
    async def agent(endpoint):
        first = await chat(endpoint, [ASK])
        with pytest.raises(Refused):
            await chat(endpoint, [ASK, first, results(first)[0] | {"content": "long " * 2000}])
        await chat(endpoint, [ASK, first, *results(first)])

    episode, _ = await play(agent, counting("qwen3"), limits=Limits(context=1000))
    assert (episode.status, episode.reward, causes(episode)) == ("truncated", 1, [])
    assert "long" not in episode.text


async def test_results_and_the_first_prompt_have_their_usual_limits():
    episode, _ = await play(until_done, counting("qwen3", 2), limits=Limits(observation_tokens=16))
    assert [len(s.ids) <= 16 < len(s.ids) + s.cut for s in episode.segments if s.origin == "env"] == [True]
    async with engine_for(until_done, limits=Limits(prompt_tokens=9, overlong="filter")) as engine:
        assert [episode async for episode in engine.stream([QUESTION])] == []
        assert engine.filtered == {QUESTION.key}


async def test_a_pause_of_the_server_is_hidden(monkeypatch):
    async def pause(request, generation):
        count = next(kept, None)
        return None if count is None else Generation(generation.ids[:count], [-0.5] * count, "abort")

    monkeypatch.setattr(tokens, "ABORT_POLL_SECONDS", 0)
    kept, policy = iter([4, 0, 0, 7]), Puppet(counting("qwen3", 2))
    policy.before_reply = pause
    episode, _ = await play(until_done, policy)
    assert [s.finish for s in episode.segments if s.origin == "policy"] == ["abort", "abort", "eos", "eos"]

    kept = iter([0] * (tokens._MOST_STALLS + 1))
    async with engine_for(until_done, policy) as engine:
        assert (await engine.run(QUESTION)).reason == "the server kept aborting it"


async def test_an_outage_fails_the_episode_though_the_agent_swallows_it():
    async def stubborn(endpoint):
        while True:
            with suppress(Refused):
                await until_done(endpoint)

    async def fail_later(request, generation):
        if request.turn:
            raise Unavailable("the server is out")

    policy = Puppet(counting("qwen3"))
    policy.before_reply = fail_later
    episode, _ = await play(stubborn, policy)
    assert (episode.status, episode.reason, episode.reward) == ("failed", "the server is out", None)
    assert len(episode.segments) == 1


async def test_a_crash_follows_on_error_and_a_hang_has_its_limit():
    async def crashing(endpoint):
        await chat(endpoint, [ASK])
        raise KeyError("oops")

    async def hanging(endpoint):
        await asyncio.Future()

    with pytest.raises(KeyError):
        await play(crashing, ["Yes."])
    episode, _ = await play(crashing, ["Yes."], faults=Faults("skip"))
    assert (episode.status, episode.reason) == ("failed", "KeyError: 'oops'")
    episode, _ = await play(hanging, ["Yes."], faults=Faults(episode_seconds=0.05))
    assert "waiting for Agent.solve" in episode.reason and "in hanging" in episode.notes["traceback"]


async def test_an_abort_cancels_the_agent_and_its_turn_and_it_then_starts_over():
    async def stall_once(request, generation):
        if request.turn == 1 and not events:
            try:
                events.append("stalled")
                await asyncio.Future()
            finally:
                events.append("cancelled")

    async def aend(self):
        events.append("ended")

    events, policy = [], Puppet(counting("qwen3", 3))
    policy.before_reply = stall_once
    async with engine_for(until_done, policy, {"aend": aend}) as engine:
        aborted = await engine.run(QUESTION, should_abort=lambda: bool(events))
        assert (aborted.status, aborted.checkpoint, len(aborted.segments)) == ("aborted", None, 1)
        assert events == ["stalled", "cancelled", "ended"]
        episode = await engine.run(QUESTION, resume=aborted)
    assert episode.reward == 1 and [request.turn for request in policy.requests] == [0, 1, 0, 1, 2]


async def test_an_abort_that_is_withdrawn_at_once_leaves_no_turn_waiting():
    answers = iter([True, True])

    def should_abort():
        return bool(policy.requests) and next(answers, False)

    policy = Puppet(counting("qwen3", 2))
    async with engine_for(until_done, policy, faults=Faults(episode_seconds=30)) as engine:
        assert (await engine.run(QUESTION, should_abort=should_abort)).status != "failed"


async def test_an_agent_that_is_being_cancelled_gets_no_more_turns():
    async def agent(endpoint):
        try:
            await asyncio.Future()
        finally:
            with pytest.raises(Refused, match="has ended"):
                await chat(endpoint, [ASK])
            refused.append(True)

    refused = []
    _, policy = await play(agent, ["Yes."], faults=Faults(episode_seconds=0.02))
    assert refused and not policy.requests


async def test_a_shape_and_a_scorer_get_the_whole_episode():
    async def agent(endpoint):
        for question in ("One?", "Two?"):
            await chat(endpoint, [{"role": "user", "content": question}])

    def both_replies(transcript):
        return float([message.content for message in transcript.turns] == ["First.", "Two?", "Second."])

    settings = {
        "scorer": Scorer(both_replies),
        "shape": lambda episode: episode.reward + len(episode.sequences),
    }
    episode, _ = await play(agent, ["First.", "Second."], **settings)
    assert (episode.metrics["scorer"], episode.reward) == (1, 3)


async def test_a_turn_that_nobody_waits_for_ends_with_the_episode():
    async def agent(endpoint):
        left.append(asyncio.create_task(chat(endpoint, [ASK])))
        await until(lambda: policy.requests)

    left, policy = [], Puppet(["Yes."])
    policy.before_reply = lambda *_: asyncio.Future()
    async with engine_for(agent, policy) as engine:
        assert (await engine.run(QUESTION)).segments == ()
        with pytest.raises(Refused, match="503"):
            await left[0]


async def test_a_key_reaches_only_its_episode_and_dies_with_it():
    async def agent(endpoint):
        endpoints.append(endpoint)
        name = f"episode {len(endpoints)}"
        await until(lambda: len(endpoints) == 3)
        await chat(endpoint, [{"role": "user", "content": name}])
        return Reward(1, answer=name)

    endpoints = []
    async with engine_for(agent) as engine:
        group = await engine.group(QUESTION, 3)
        with pytest.raises(Refused, match="invalid_api_key"):
            await chat(endpoints[0], [ASK])
    assert all(e.messages[0].content == e.answer and not e.later_sequences for e in group)
    assert len({endpoint.key for endpoint in endpoints}) == 3
    assert endpoints[0].url.startswith("http://127.0.0.1:") and endpoints[0].url.endswith("/v1")


@pytest.mark.parametrize("crashes", [False, True])
async def test_a_key_goes_into_no_record(crashes):
    async def careless(endpoint):
        keys.append(endpoint.key)
        await chat(endpoint, [{"role": "user", "content": f"API_KEY={endpoint.key} {endpoint}"}])
        if crashes:
            raise subprocess.CalledProcessError(1, ["agent", "--key", endpoint.key])
        return Reward(1, answer=endpoint.key, notes={"log": endpoint.key})

    keys = []
    episode, policy = await play(careless, ["Yes."], faults=Faults("skip"))
    assert keys[0] not in episode.to_json() + policy.tokenizer.decode(episode.prompt)
    assert "[hidden]" in (episode.reason if crashes else episode.notes["log"])


async def test_the_endpoint_listens_where_it_is_told():
    async def agent(endpoint):
        assert endpoint.url.startswith("http://127.0.0.2:")
        await chat(endpoint, [ASK])

    await play(agent, ["Yes."], attributes={"host": "127.0.0.2"})
    with pytest.raises(InputError, match="one address"):
        await play(agent, ["Yes."], attributes={"host": "0.0.0.0"})


@dataclass
class Options:
    wanted: str = "Yes."


class Threaded(AgentEnv[Options, float]):
    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        yield 2.0

    def solve(self, task, endpoint):
        body = json.dumps({"input": task.prompt}).encode()
        request = urllib.request.Request(f"{endpoint.url}/responses", body, {"X-Api-Key": endpoint.key})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            text = json.load(response)["output"][0]["content"][0]["text"]
        metrics = {"draw": self.np_random.random()}
        return Reward(self.resources * (text == self.options.wanted), metrics)


class Spawning(AgentEnv):
    async def solve(self, task, endpoint):
        command = [sys.executable, "-I", "-S", "-c", PROGRAM, endpoint.url, endpoint.key]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        return float(await process.communicate() == (b"Yes.\n", None))


async def test_an_agent_may_be_a_thread_or_a_subprocess():
    async with Engine(ScriptPolicy(["No."]), make_env(Threaded, wanted="No.")) as engine:
        first, second = await engine.group(QUESTION, 2)
        assert engine.may_restart
    assert first.reward == 2 and first.metrics["draw"] == second.metrics["draw"]
    async with Engine(ScriptPolicy(["Yes."]), Spawning) as engine:
        assert (await engine.run(QUESTION)).reward == 1


async def test_an_agent_is_one_route_of_a_mix():
    routes = {"talk": {"env": Threaded}, "sums": {"env": "math"}}
    async with Engine(ScriptPolicy(["Yes."]), make_env("mix", routes=routes)) as engine:
        episodes = [await engine.run(Task(id="1", source=name, prompt="1+1?", answer="2")) for name in routes]
        assert engine.may_restart
    assert [(e.reward, "forks_new" in e.metrics) for e in episodes] == [(2, True), (0, False)]


def test_run_records_an_agent_and_what_needs_written_turns_refuses_it(cli, tmp_path):
    env, out = f"{__file__}:Threaded", tmp_path / "run"
    tasks = [
        "--tasks",
        write_rows(tmp_path / "tasks.jsonl", [{"id": "1", "question": "Well?", "answer": "a"}]),
    ]
    script = write_rows(tmp_path / "script.jsonl", [{"task_id": "1", "response": ["Yes."]}])
    assert cli("run", env, *tasks, "--policy", f"script:{script}", "-n", 2, "--out", out)[0] == 0
    assert [episode["reward"] for episode in read_run(out)] == [2, 2]
    assert cli("audit", out)[0] == 0 and cli("report", out)[0] == 0
    (tmp_path / "settings.json").write_text(json.dumps({"env": env}))
    status, said, _ = cli("check", tmp_path / "settings.json", *tasks, "--tokenizer", "bytes")
    assert status == 0 and "so it was not started" in said
    for command in (
        ["score", env, *tasks, "--responses", script],
        ["probe", env, *tasks],
        ["regrade", out, "--out", tmp_path / "again", "--env", env],
        ["play", env, *tasks],
    ):
        status, _, complaint = cli(*command)
        assert status != 0 and "Threaded is an AgentEnv" in complaint, command
    assert not (tmp_path / "again").exists()


async def test_what_cannot_work_with_an_agent_is_refused_at_the_start():
    with pytest.raises(InputError, match="a chat API gives none"):
        await Engine("openai:http://127.0.0.1:9/v1", Threaded).__aenter__()
    with pytest.raises(InputError, match="when_full=summarize cannot apply"):
        await play(until_done, ["Yes."], limits=Limits(context=999, when_full="summarize"))
    with pytest.raises(InputError, match="is an AgentEnv"):
        check_env(Threaded, [QUESTION])
    with pytest.raises(InputError, match="its agrade would never be called"):
        env_of(until_done, agrade=until_done)
    with (
        Threaded(tasks=[{"question": "Well?", "answer": "a"}]) as env,
        pytest.raises(InputError, match="AgentEnv"),
    ):
        env.reset()
