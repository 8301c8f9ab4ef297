"""Requests for JSON: under the server's grammar where that can be, and else in words."""

import json

import pytest
from msgspec.structs import replace

from rollgym import Generation, Request, ServerError
from rollgym.policies.vllm import wire as vllm_wire
from rollgym.rollout.engine import Engine
from rollgym.trainers.player import Player
from tests.support import trainer_settings
from tests.support.agents import (
    ADD,
    ASK,
    QUESTION,
    SCHEMA,
    Puppet,
    Refused,
    causes,
    chat,
    env_of,
    play,
    post,
    tokenizer_of,
    turn,
)

FORMAT = {"type": "json_schema", "json_schema": {"name": "Sum", "strict": True, "schema": SCHEMA}}
REPLY = turn("Hm.", '{"a": 1}')
MORE = {"role": "user", "content": "Go on."}


class WithGrammar(Puppet):
    has_grammar = True

    async def generate(self, request):
        generation = await super().generate(request)
        return replace(generation, logprob_kind="constrained") if request.json_schema else generation


async def asks_twice(endpoint, tools=()):
    message = await chat(endpoint, [ASK], tools=tools, response_format=FORMAT)
    assert json.loads(message["content"]) == {"a": 1} and message["reasoning_content"] == "Hm."
    await chat(endpoint, [ASK, message, MORE], tools=tools, response_format=FORMAT)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
async def test_the_grammar_holds_after_the_thought_and_marks_the_log_probs(template):
    episode, policy = await play(asks_twice, WithGrammar([REPLY]), template)
    assert [request.json_schema for request in policy.requests] == [None, SCHEMA] * 2
    kinds = [(one.text, one.logprob_kind) for one in episode.segments if one.origin == "policy"]
    assert kinds == [("Hm.\n</think>", "tempered"), ('{"a": 1}<|im_end|>', "constrained")] * 2
    assert causes(episode) == [] and episode.notes == {}


@pytest.mark.parametrize(
    ("route", "fields", "schema"),
    [
        (
            "chat/completions",
            {"messages": [ASK], "response_format": {"type": "json_object"}},
            {"type": "object"},
        ),
        ("responses", {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, SCHEMA),
        (
            "messages",
            {"messages": [ASK], "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            SCHEMA,
        ),
    ],
)
async def test_each_api_can_ask(route, fields, schema):
    async def agent(endpoint):
        await post(endpoint, fields, route)

    _, policy = await play(agent, WithGrammar(['{"a": 1}']), "qwen2_5")
    assert [request.json_schema for request in policy.requests] == [schema]


@pytest.mark.parametrize(("kind", "tools"), [(Puppet, []), (WithGrammar, [ADD])])
async def test_without_a_grammar_or_beside_tools_the_model_is_told_the_schema(kind, tools):
    episode, policy = await play(lambda endpoint: asks_twice(endpoint, tools), kind([REPLY]))
    assert not any(request.json_schema for request in policy.requests) and causes(episode) == []
    assert policy.tokenizer.decode(policy.requests[-1].ids).count('fits this schema:\n{"type":"object"') == 2
    assert "no grammar" in episode.notes["structured_output"]


@pytest.mark.parametrize("allowed", [False, True])
async def test_a_trainer_gets_constrained_log_probs_only_if_it_takes_them(allowed):
    spec, settings = trainer_settings({"env": env_of(asks_twice), "constrained_logprobs": allowed})
    policy = WithGrammar([REPLY])
    player = await Player(spec, settings, policy, tokenizer_of("qwen3")).open()
    episode = await player.play(QUESTION)
    await player.close()
    assert episode.reward == 1 and any(request.json_schema for request in policy.requests) == allowed


async def test_a_turn_that_the_server_aborts_starts_its_json_over():
    async def abort_once(request, generation):
        if len(policy.requests) == 1:
            return Generation(generation.ids[:3], generation.logprobs[:3], "abort")
        return generation

    async def agent(endpoint):
        assert (await chat(endpoint, [ASK], tools=[], response_format=FORMAT))["content"] == '{"a": 1}'

    policy = WithGrammar(['{"a": 1}'])
    policy.before_reply = abort_once
    async with Engine(policy, env_of(agent), tokenizer=tokenizer_of("qwen2_5")) as engine:
        episode = await engine.run(QUESTION)
    assert policy.requests[0].ids == policy.requests[1].ids and len(episode.segments) == 1


async def test_a_schema_that_the_server_cannot_compile_fails_only_its_episode():
    async def refuse(request, generation):
        raise ServerError("Failed to compile json grammar: no such type")

    async def agent(endpoint):
        with pytest.raises(Refused, match="no grammar for this schema"):
            await chat(endpoint, [ASK], tools=[], response_format=FORMAT)

    policy = WithGrammar(["{}"])
    policy.before_reply = refuse
    episode, _ = await play(agent, policy, "qwen2_5")
    assert (episode.fault, "no such type" in episode.reason) == ("setup", True)


def test_vllm_gets_the_schema_under_its_own_name():
    request = Request([1], 5, json_schema=SCHEMA)
    assert vllm_wire.request_body(request, "m", {})["structured_outputs"] == {"json": SCHEMA}
    assert vllm_wire.logprob_kind(request, {}, "raw_logprobs") == "constrained"
