import asyncio
import json
import logging
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web

from rollgym import (
    Engine,
    InputError,
    Limits,
    Request,
    Sampling,
    ServerError,
    SGLangPolicy,
    Task,
    Unavailable,
)
from rollgym.errors import Refused
from rollgym.policies.sglang.wire import parse_reply
from tests.support import TASK, search_env, shared
from tests.support.replay import spell
from tests.support.serving import free_port, reset, serve, until
from tests.support.sglang import FakeSGLang, searcher

REQUEST = Request([5, 6, 7], 20, stop=("</search>",), key="episode", seed=9, seed_required=True)
IDS = [100, 101, 102]


@asynccontextmanager
async def connected(tokenizer, server, **settings):
    with serve(server):
        async with aclosing(SGLangPolicy(server.url, **settings)) as policy:
            await policy.start(tokenizer)
            yield policy


async def generate(tokenizer, server, request=REQUEST, **settings):
    async with connected(tokenizer, server, **settings) as policy:
        return await policy.generate(request)


def editing(edit, times=10**9):
    """A fault that strikes the first `times` replies."""
    left = iter(range(times))
    return lambda request, reply: None if next(left, None) is None else edit(request, reply)


def set_meta(**fields):
    return lambda request, reply: reply["meta_info"].update(fields)


def answer(status, body):
    return lambda request, reply: web.json_response(body, status=status)


async def test_a_request_carries_ids_and_leaves_nothing_to_the_servers_preferences(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    generation = await generate(smol, server)
    [body], [headers] = server.bodies, server.headers
    assert (body["input_ids"], "text" in body, body["return_logprob"]) == ([5, 6, 7], False, True)
    wanted = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "sampling_seed": 9}
    assert wanted.items() <= body["sampling_params"].items()
    assert headers["X-SMG-Routing-Key"] == "episode"
    assert (generation.ids, generation.finish) == ([*IDS, smol.eos_id], "eos")
    assert generation.logprobs == [-0.06, -0.08, -0.1, -0.04]


async def test_the_server_is_made_to_see_a_tag_spelled_by_characters(smol):
    tag = spell(smol, list("</search>"))
    generation = await generate(smol, FakeSGLang(smol, lambda body: tag + IDS))
    assert (generation.ids, generation.finish) == (tag, "stop")


async def test_more_stops_than_the_server_takes_are_left_to_the_engine(smol):
    request = Request([5], 9, stop=tuple(f"</t{n}>" for n in range(40)))
    assert (await generate(smol, FakeSGLang(smol, lambda body: IDS), request)).finish == "eos"


async def test_top_k_of_one_is_sent_as_greedy(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    generation = await generate(smol, server, Request([5], 9, Sampling(temperature=0.5, top_k=1)))
    assert (server.bodies[0]["sampling_params"]["temperature"], generation.logprob_kind) == (0, "raw")


TRANSIENT = {
    "reset": lambda request, reply: reset(request),
    "429": answer(429, {"error": "slow down"}),
    "500": answer(500, {"error": {"message": "out of memory"}}),
    "503": answer(503, {"object": "error", "message": "The request queue is full.", "code": 503}),
    "half a body": lambda request, reply: web.Response(body=json.dumps(reply)[:40]),
    "NaN stop": set_meta(finish_reason={"type": "stop", "matched": "NaN happened"}),
    "null log-prob": set_meta(output_token_logprobs=[[None, 100, None]] * 4),
    "too few log-probs": set_meta(output_token_logprobs=[[-1.0, 100, None]]),
    "abort with 503": set_meta(finish_reason={"type": "abort", "status_code": 503, "message": "evicted"}),
}


@pytest.mark.parametrize("fault", TRANSIENT)
async def test_a_passing_fault_is_retried_under_a_fresh_id(smol, fault):
    server = FakeSGLang(smol, lambda body: IDS, fault=editing(TRANSIENT[fault], 1))
    assert (await generate(smol, server)).ids == [*IDS, smol.eos_id]
    first, second = (body.pop("rid") for body in server.bodies)
    assert first != second and len(first) == len(second) and server.bodies[0] == server.bodies[1]


async def test_a_lasting_fault_is_an_outage(smol):
    with pytest.raises(Unavailable, match="503: The request queue is full"):
        await generate(smol, FakeSGLang(smol, lambda body: IDS, fault=TRANSIENT["503"]), patience=0)


async def test_a_server_that_never_answers_is_an_outage(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    server.stall_after = 0
    with pytest.raises(Unavailable, match="gave up"):
        await generate(smol, server, patience=0, timeout=0.05)


@pytest.mark.parametrize(
    "fault, message",
    [
        (answer(400, {"error": {"message": "shape one"}}), "400: shape one"),
        (answer(400, {"error": "shape two"}), "400: shape two"),
        (answer(400, {"object": "error", "message": "shape three", "code": 400}), "400: shape three"),
        (answer(400, {"error": {"message": "stop needs a tokenizer"}}), "skip_tokenizer_init"),
        (answer(200, {"text": "hi"}), "meta_info"),
        (
            lambda request, reply: reply["meta_info"].pop("output_token_logprobs") and None,
            "output_token_logprobs",
        ),
    ],
)
async def test_a_refusal_or_a_missing_field_is_named_and_not_retried(smol, fault, message):
    server = FakeSGLang(smol, lambda body: IDS, fault=fault)
    with pytest.raises(ServerError, match=message):
        await generate(smol, server)
    assert len(server.bodies) == 1


@pytest.mark.parametrize("ids", [[5, 999_999], [49152], [-1], []])
async def test_ids_that_would_kill_the_server_are_never_sent(smol, ids):
    server = FakeSGLang(smol, list)
    with pytest.raises(InputError, match=r"not among the model's 49152|empty"):
        await generate(smol, server, Request(ids, 4))
    assert not server.bodies


async def run_long(smol, server, prompt_tokens):
    task = Task(id="1", prompt=[{"role": "user", "content": "x" + " x" * (prompt_tokens - 31)}], answer="y")
    with serve(server):
        async with Engine(server.url, search_env(), tokenizer=smol, limits=Limits(turn_tokens=32)) as engine:
            episode = await engine.run(task)
    assert (len(episode.prompt_ids), episode.status, episode.reason) == (
        prompt_tokens,
        "truncated",
        "context",
    )
    assert episode.reward == 0
    return episode


@pytest.mark.parametrize("prompt, sampled", [(50, 12), (57, 5), (58, 0), (60, 0), (70, 0)])
async def test_requests_stay_within_the_servers_margins(smol, prompt, sampled):
    server = FakeSGLang(smol, lambda body: [100] * 99, context=64)
    assert len((await run_long(smol, server, prompt)).response_ids) == sampled
    assert [body["sampling_params"]["max_new_tokens"] for body in server.bodies] == [sampled] * bool(sampled)


@pytest.mark.parametrize(
    "prompt, sampled", [(32, 30), (50, 12), (70, 0)], ids=["clamped", "400", "400 for prompt"]
)
async def test_a_context_that_the_server_did_not_announce_truncates(smol, prompt, sampled):
    server = FakeSGLang(smol, lambda body: [100] * 99, context=64, max_req_input_len=None)
    assert len((await run_long(smol, server, prompt)).response_ids) == sampled


async def test_tokens_sampled_after_a_silently_cut_prompt_are_dropped(smol):
    server = FakeSGLang(smol, lambda body: IDS, fault=set_meta(prompt_tokens=39))
    assert (await run_long(smol, server, 40)).response_ids == []


async def test_a_server_before_0_5_5_is_refused(smol):
    with pytest.raises(InputError, match=r"runs SGLang 0.5.2, and rollgym needs 0.5.5"):
        await generate(smol, FakeSGLang(smol, lambda body: IDS, version="0.5.2"))


async def test_a_reply_that_names_one_weight_version_has_it_for_all_tokens(smol):
    def without_spans(request, reply):
        del reply["meta_info"]["weight_versions"]

    generation = await generate(smol, FakeSGLang(smol, lambda body: IDS, fault=without_spans))
    assert [(s.version, s.start, s.end) for s in generation.weight_versions] == [("v7", 0, 4)]


@pytest.mark.parametrize(
    "version, extra, kind",
    [
        ("0.5.5.post1", {}, "tempered"),
        ("0.5.23", {"sampling_params": {"repetition_penalty": 1.5}}, "constrained"),
    ],
)
async def test_log_probs_are_labelled_with_what_shaped_them(smol, version, extra, kind):
    server = FakeSGLang(smol, lambda body: IDS, version=version)
    assert (
        await generate(smol, server, Request([5], 9, Sampling(top_p=0.9)), extra=extra)
    ).logprob_kind == kind


def test_an_old_servers_bare_abort_is_an_abort():
    body = b'{"meta_info": {"id": "x", "finish_reason": {"type": "abort", "message": "Abort before"}}}'
    generation = parse_reply(body, 3, "raw")
    assert (generation.ids, generation.finish) == ([], "abort")


def test_every_recorded_generation_parses_to_its_own_ids():
    finishes = set()
    for path in shared("sglang/recorded").glob("*.json"):
        match json.loads(path.read_text()):
            case {
                "path": "/generate",
                "request": {"input_ids": ids},
                "response": {"output_ids": sampled} as reply,
            }:
                generation = parse_reply(json.dumps(reply).encode(), len(ids), "raw")
                assert generation.ids == sampled, path.name
                if path.stem == "14_sampling_mask":
                    assert len(generation.per_token["output_token_sampling_mask"]) == 3
                finishes.add(generation.finish)
    assert finishes == {"stop", "eos", "length", "abort"}


async def test_cancelling_aborts_the_request_on_the_server_and_no_other(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    server.stall_after = 1
    async with connected(smol, server) as policy:
        tasks = [
            asyncio.create_task(policy.generate(Request([5 + n], 9, key=f"ep-{10**n}"))) for n in range(2)
        ]
        await until(lambda: len(server.running) == 2)
        tasks[0].cancel()
        await until(lambda: server.aborted)
        assert server.aborted == [body["rid"] for body in server.bodies if body["input_ids"] == [5]]
        policy.abort("ep-10")
        assert ((await tasks[1]).ids, (await tasks[1]).finish) == ([100], "abort")


async def test_an_abort_ends_the_wait_for_a_server_that_is_out(smol):
    server = FakeSGLang(smol, lambda body: IDS, fault=TRANSIENT["503"])
    async with connected(smol, server) as policy:
        generating = asyncio.create_task(policy.generate(REQUEST))
        await until(lambda: server.bodies)
        policy.abort(REQUEST.key)
        assert (await generating).finish == "abort"


async def test_episodes_spread_over_servers_stay_there_and_move_when_one_dies(smol):
    def keys(server):
        return {headers["X-SMG-Routing-Key"] for headers in server.headers}

    with serve(FakeSGLang(smol, searcher(smol))) as a, serve(FakeSGLang(smol, searcher(smol))) as b:
        async with Engine([a.url, b.url], search_env(), tokenizer=smol, seed=0) as engine:
            before = await engine.group(TASK, 8)
            assert len(keys(a)) == len(keys(b)) == 4 and not keys(a) & keys(b)
            a.stall_after = 2
            playing = asyncio.create_task(engine.group(TASK, 8, group_seed=0))
            await until(lambda: len(a.running) == 4)
            a.die()
            after = await playing
    assert [episode.response_ids for episode in after] == [episode.response_ids for episode in before]
    assert {episode.status for episode in after} == {"completed"}


async def test_servers_with_different_models_are_refused(smol):
    with serve(FakeSGLang(smol, list)) as a, serve(FakeSGLang(smol, list)) as b:
        b.routes["/get_model_info"]["model_path"] = "another/model"
        with pytest.raises(InputError, match="serves another/model"):
            await Engine(f"{a.url},{b.url}", search_env(), tokenizer=smol).__aenter__()


async def test_a_field_that_the_router_would_drop_is_refused(smol):
    router = FakeSGLang(smol, list, router_manager=True)
    with pytest.raises(InputError, match="silently drop custom_params, return_routed_experts"):
        await generate(
            smol, router, extra={"return_routed_experts": True, "sampling_params": {"custom_params": {}}}
        )


async def test_the_api_key_is_sent_and_never_shown(smol, monkeypatch, caplog):
    server = FakeSGLang(smol, lambda body: IDS, fault=answer(503, {"error": "no quota for s3cret"}))
    server.api_key = "s3cret"
    with pytest.raises(InputError, match=r"401.*ROLLGYM_API_KEY"):
        await generate(smol, server)
    monkeypatch.setenv("ROLLGYM_API_KEY", "s3cret")
    with caplog.at_level(logging.DEBUG), pytest.raises(Unavailable, match="no quota for") as raised:
        await generate(smol, server, patience=0)
    assert "no quota" in caplog.text and "s3cret" not in caplog.text + str(raised.value)


async def test_a_server_that_is_down_is_found_at_start_up():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=f"cannot reach the SGLang server: {url}"):
        await Engine(url, search_env()).__aenter__()


async def test_a_server_without_a_tokenizer_is_found_at_start_up(smol):
    with pytest.raises(InputError, match="skip_tokenizer_init"):
        await generate(smol, FakeSGLang(smol, list, skip_tokenizer_init=True))


async def test_the_tokenizer_is_the_served_models_and_another_is_refused(smol):
    with serve(FakeSGLang(smol, list)) as server:
        async with Engine(server.url, search_env()) as engine:
            assert engine.tokenizer.fingerprint == smol.fingerprint
        with pytest.raises(InputError, match="'bytes' is not the server's"):
            await Engine(server.url, search_env(), tokenizer="bytes").__aenter__()


async def test_an_ignored_seed_is_pointed_out(smol, caplog):
    with serve(FakeSGLang(smol, list)) as server:
        async with Engine(server.url, search_env(), tokenizer=smol, seed=1):
            assert "--enable-deterministic-inference" in caplog.text


async def test_repeated_aborts_do_not_pile_up(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    server.stall_after = 1
    async with connected(smol, server) as policy:
        generating = asyncio.create_task(policy.generate(REQUEST))
        await until(lambda: server.running)
        for _ in range(50):
            policy.abort(REQUEST.key)
        await generating
    assert server.abort_calls == 1


@pytest.mark.parametrize(
    "name",
    ["temperature", "top_p", "top_k", "max_new_tokens", "sampling_seed", "n", "beam_width", "stop_strs"],
)
def test_extra_cannot_set_what_the_engine_controls(name):
    with pytest.raises(InputError, match=f"cannot set {name},"):
        Sampling(extra={name: 2})
    with pytest.raises(InputError, match=f"cannot set {name},"):
        SGLangPolicy("http://127.0.0.1:1", extra={"sampling_params": {name: 2}})


@pytest.mark.parametrize("name", ["input_ids", "text", "input_embeds", "session_params"])
def test_extra_cannot_give_the_model_another_context(name):
    with pytest.raises(InputError, match=f"cannot set {name},"):
        SGLangPolicy("http://127.0.0.1:1", extra={name: [1]})


async def test_extra_passes_stops_and_custom_parameters_but_never_a_temperature(smol):
    extra = {"stop": ["END"], "stop_token_ids": [7], "custom_params": {"a": 1}}
    sampling = Sampling(temperature=0.5, extra=extra)
    extra["temperature"] = 2.0
    server = FakeSGLang(smol, lambda body: IDS)
    await generate(smol, server, Request([5], 9, sampling))
    assert (extra | {"temperature": 0.5}).items() <= server.bodies[0]["sampling_params"].items()


async def test_an_abort_ends_a_wait_that_the_server_asked_for(smol, caplog):
    def busy(request, reply):
        return web.Response(status=429, headers={"Retry-After": "3600"})

    async with connected(smol, FakeSGLang(smol, list, fault=busy), patience=3600) as policy:
        generating = asyncio.create_task(policy.generate(REQUEST))
        await until(lambda: "trying again" in caplog.text)
        policy.abort(REQUEST.key)
        assert (await asyncio.wait_for(generating, 30)).finish == "abort"


@pytest.mark.parametrize(
    ("status", "body"), [(413, "too large"), (402, "pay"), (429, {"error": {"code": "insufficient_quota"}})]
)
async def test_a_proxys_limit_or_a_spent_quota_is_refused_and_not_retried(smol, status, body):
    server = FakeSGLang(smol, lambda body: IDS, fault=answer(status, body))
    with pytest.raises(Refused, match=f"answered {status}"):
        await generate(smol, server)
    assert len(server.bodies) == 1
