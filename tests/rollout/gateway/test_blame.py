"""An agent may swallow any error, so its episode is judged by what the endpoint saw."""

import asyncio
import json
import subprocess
import urllib.request
from contextlib import suppress

import aiohttp
import anthropic
import openai
import pytest

from rollgym import Engine, Faults, InputError, Limits, Unavailable
from rollgym.concurrency import deadlines
from rollgym.rollout.gateway import server
from tests.support.agents import (
    ADD,
    ASK,
    QUESTION,
    Puppet,
    Refused,
    call,
    chat,
    env_of,
    play,
    post,
    tokenizer_of,
)

ONE_TURN = Limits(turns=1)
OTHER = {"role": "user", "content": "Name this conversation."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PICTURE = {"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE]}


def swallowing(*requests):
    async def agent(endpoint):
        for request in requests:
            with suppress(Refused):
                await request(endpoint)
        return 0.0

    return agent


def asking(*messages, **fields):
    return lambda endpoint: chat(endpoint, list(messages), **fields)


def about(topic):
    return {"role": "user", "content": f"{'A long preamble. ' * 50}Write about {topic}."}


def posting(body, route):
    return lambda endpoint: post(endpoint, body, route)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([asking(ASK), asking(PICTURE)], "image_url"),
        ([asking(ASK, n=2), asking(OTHER)], "`n`"),
        ([asking(ASK), asking(ASK, n=2)], "`n`"),
        ([asking(ASK), posting({"input": "a text"}, "embeddings")], "/v1/embeddings"),
        ([asking(ASK), asking(ASK, tools=[], tool_choice="required")], "no tools"),
        ([asking(about("this"), n=2), asking(about("that"))], "`n`"),
        (
            [asking(ASK, n=2), asking({"role": "user", "content": f"Give a title to: {ASK['content']}"})],
            "`n`",
        ),
        ([], "before the model had written anything"),
    ],
)
async def test_an_agent_that_was_refused_or_asked_nothing_fails(requests, cause):
    episode, _ = await play(swallowing(*requests), ["Yes."])
    assert (episode.status, episode.fault, episode.reward) == ("failed", "setup", None)
    assert cause in episode.reason


async def test_a_refusal_that_the_agent_raises_fails_only_its_episode():
    episode, _ = await play(asking(PICTURE), ["Yes."])
    assert (episode.status, episode.fault) == ("failed", "setup") and "image_url" in episode.reason


@pytest.mark.parametrize(
    "requests",
    [
        [asking(ASK, n=2), asking(OTHER), asking(ASK)],
        [asking(PICTURE), asking({"role": "user", "content": "What is this? (an image was left out)"})],
        [posting({"prompt": ASK["content"]}, "completions"), asking(ASK)],
        [asking(ASK), posting({"messages": [OTHER]}, "messages/count_tokens")],
        [posting(b"{not JSON", "responses"), asking(ASK)],
    ],
)
async def test_a_request_that_is_sent_again_in_another_form_makes_up_for_its_refusal(requests):
    episode, _ = await play(swallowing(*requests), ["Yes."])
    assert (episode.status, episode.reward) == ("completed", 0)


async def test_a_look_at_another_route_is_no_refused_request():
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        async with aiohttp.request(
            "GET", f"{endpoint.url}/health", headers={"X-Api-Key": endpoint.key}
        ) as got:
            return got.status

    assert (await play(agent, ["Yes."]))[0].reward == 404


async def with_openai(endpoint):
    async with openai.AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key) as client:
        await client.responses.create(model="any", input="More.")


async def with_anthropic(endpoint):
    async with anthropic.AsyncAnthropic(base_url=endpoint.url, api_key=endpoint.key) as client:
        await client.messages.create(model="any", max_tokens=9, messages=[ASK])


async def with_urllib(endpoint):
    body = json.dumps({"input": "More."}).encode()
    request = urllib.request.Request(f"{endpoint.url}/responses", body, {"X-Api-Key": endpoint.key})
    await asyncio.to_thread(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, request)


async def without_a_look_at_the_status(endpoint):
    sent = {"json": {"messages": [ASK]}, "headers": {"X-Api-Key": endpoint.key}}
    async with aiohttp.request("POST", f"{endpoint.url}/chat/completions", **sent) as response:
        return (await response.json())["choices"]


async def wrapped_in_a_group(endpoint):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(chat(endpoint, [ASK]))
    except ExceptionGroup as errors:
        raise RuntimeError("a step failed") from errors


async def as_a_program(endpoint):
    await swallowing(asking(ASK))(endpoint)
    raise subprocess.CalledProcessError(1, ["agent", endpoint.key])


async def as_a_program_whose_output_is_kept(endpoint):
    with pytest.raises(Refused) as refused:
        await chat(endpoint, [ASK])
    raise subprocess.CalledProcessError(1, "agent", stderr=str(refused.value).encode())


@pytest.mark.parametrize(
    "go_on",
    [
        with_openai,
        with_anthropic,
        with_urllib,
        without_a_look_at_the_status,
        wrapped_in_a_group,
        as_a_program,
        as_a_program_whose_output_is_kept,
    ],
)
async def test_an_agent_that_a_limit_ends_forfeits(go_on):
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        await go_on(endpoint)

    episode, _ = await play(agent, ["Yes."], attributes={"forfeit_reward": -9}, limits=ONE_TURN)
    assert (episode.status, episode.reason, episode.reward) == ("truncated", "turns", -9)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionError("the grader is gone"),
        KeyError("score"),
        subprocess.CalledProcessError(7, "grader"),
        Unavailable("out"),
    ],
)
async def test_another_error_after_a_limit_is_not_the_models(error):
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        try:
            await chat(endpoint, [ASK])
        except Refused:
            raise error  # noqa: B904

    episode, _ = await play(agent, ["Yes."], limits=ONE_TURN, faults=Faults("skip"))
    assert (episode.status, episode.reward) == ("failed", None) and str(error) in episode.reason


@pytest.mark.parametrize("turns", [(1, 2), (2, 1)])
async def test_a_forfeit_of_0_beside_a_negative_reward_stops_the_run(turns):
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        await chat(endpoint, [OTHER])
        return -1.0

    settings = {"tokenizer": tokenizer_of("qwen3"), "faults": Faults("skip")}
    async with Engine(Puppet(["Yes."]), env_of(agent), **settings) as engine:
        await engine.run(QUESTION, limits=Limits(turns=turns[0]))
        with pytest.raises(InputError, match=r"graded an episode -1.*forfeit_reward"):
            await engine.run(QUESTION, limits=Limits(turns=turns[1]))


def nested(levels, key):
    value = {"type": "string"}
    for _ in range(levels):
        value = {key: value}
    return value


async def test_a_schema_that_is_nested_too_deeply_is_refused():
    async def agent(endpoint):
        deep = {"type": "function", "function": {"name": "deep", "parameters": nested(300, "items")}}
        with pytest.raises(Refused, match=r"400.*levels deep"):
            await chat(endpoint, [ASK], tools=[deep])
        await chat(endpoint, [ASK], tools=[ADD])

    assert (await play(agent, ["Yes."]))[0].reward == 1


async def test_a_model_cannot_have_its_agent_refused_by_a_deeply_nested_call():
    async def agent(endpoint):
        reply = await chat(endpoint, [ASK])
        await chat(endpoint, [OTHER, reply, OTHER])

    episode, _ = await play(agent, [call(a=nested(400, "a")), "Yes."])
    assert episode.status == "completed"


HUGE = "many words, " * 100_000
BIG_TOOL = {"type": "function", "function": {"name": "big", "description": HUGE}}


@pytest.mark.parametrize(
    "huge",
    [
        lambda reply: {"messages": [{"role": "user", "content": HUGE}]},
        lambda reply: {"messages": [{"role": "system", "content": "a" * len(HUGE)}, ASK]},
        lambda reply: {"messages": [ASK], "tools": [BIG_TOOL]},
        lambda reply: {"messages": [ASK, reply, *[{"role": "user", "content": HUGE[:1000]}] * 1000]},
    ],
)
async def test_a_huge_request_reaches_the_limit_without_being_tokenised(huge, monkeypatch):
    async def agent(endpoint):
        reply = await chat(endpoint, [ASK], tools=[])
        for name in ("encode", "encode_text", "encode_prompt"):
            monkeypatch.setattr(tokenizer, name, counted(getattr(tokenizer, name)))
        await post(endpoint, huge(reply))

    def counted(encode):
        def counting(*arguments, **keywords):
            tokens.append(len(ids := encode(*arguments, **keywords)))
            return ids

        return counting

    tokens, tokenizer = [], tokenizer_of("qwen3")
    episode, _ = await play(agent, ["Yes."], limits=Limits(context=2000))
    assert (episode.status, episode.reason) == ("truncated", "context") and 0 < sum(tokens) < 30_000


async def test_a_huge_first_request_is_an_overlong_prompt():
    agent = swallowing(asking({"role": "user", "content": HUGE}))
    with pytest.raises(InputError, match="over the limit of 100"):
        await play(agent, ["Yes."], limits=Limits(prompt_tokens=100))


async def test_a_request_over_the_size_limit_is_the_models_only_once_it_has_had_a_turn(monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 10_000)
    big = asking({"role": "user", "content": HUGE[:20_000]})
    assert (await play(swallowing(big), ["Yes."]))[0].status == "failed"
    assert (await play(swallowing(asking(ASK), big), ["Yes."]))[0].status == "truncated"


async def test_an_agents_time_starts_again_with_each_request(monkeypatch):
    async def agent(endpoint):
        await chat(endpoint, [ASK])
        await asyncio.Future()

    monkeypatch.setattr(deadlines, "HOOK_SECONDS", 0.3)
    policy = Puppet(["Yes."])
    policy.before_reply = lambda *_: asyncio.sleep(0.6)
    episode, _ = await play(agent, policy)
    assert (episode.reason, len(episode.segments)) == ("over 0.3 s, waiting for Agent.solve", 1)
