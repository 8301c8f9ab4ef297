"""What differs between SGLang's versions, settings and routers, and what changes while a run goes on."""

import asyncio

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import decode, encode

from rollgym import Engine, InputError, Request, Sampling, ServerError, SGLangPolicy
from rollgym.policies.sglang import identity, wire
from rollgym.policies.sglang.wire import EncodedContexts
from tests.policies.test_sglang import IDS, REQUEST, answer, connected, editing, generate
from tests.support import TASK, search_env
from tests.support.serving import reset, serve, until
from tests.support.sglang import FakeSGLang, searcher

EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_eagle_topk": 4,
    "speculative_num_steps": 5,
    "speculative_num_draft_tokens": 8,
}


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
@pytest.mark.parametrize(
    "required, deterministic, sent", [(False, False, None), (True, False, 9), (False, True, 9)]
)
async def test_a_seed_is_sent_only_if_it_was_given_or_the_server_is_deterministic(
    smol, version, required, deterministic, sent
):
    server = FakeSGLang(smol, lambda body: IDS, version=version, enable_deterministic_inference=deterministic)
    await generate(smol, server, Request([5], 9, seed=9, seed_required=required))
    assert server.bodies[0]["sampling_params"].get("sampling_seed") == sent


@pytest.mark.parametrize("announced, refusals", [(EAGLE, 0), ({}, 1)], ids=["announced", "not announced"])
async def test_an_episode_without_a_cap_is_played_under_speculative_decoding(smol, announced, refusals):
    server = FakeSGLang(smol, searcher(smol), **announced)
    server.draft_tokens = 20
    with serve(server):
        async with Engine(server.url, search_env(), tokenizer=smol) as engine:
            episode = await engine.run(TASK)
    totals = [len(body["input_ids"]) + body["sampling_params"]["max_new_tokens"] for body in server.bodies]
    assert episode.status == "completed" and "</answer>" in episode.segments[-1].text
    assert totals == [2046] * refusals + [2028] * 2


async def test_a_prompt_that_leaves_no_room_for_draft_tokens_is_a_full_context(smol):
    server = FakeSGLang(smol, lambda body: IDS)
    server.draft_tokens = 20
    generation = await generate(smol, server, Request([5] * 2030, 9))
    assert (generation.ids, generation.finish) == ([], "length")


def too_many(context, counted):
    """As SGLang 1.0.1 words it."""
    return (
        "Requested token count exceeds the model's maximum context length. This model's maximum context "
        f"length is {context} tokens on this server. You requested a total of {counted + 20} tokens: "
        f"{counted} tokens from the input messages and 20 tokens for the completion."
    )


async def test_a_new_servers_refusal_lowers_the_cap(smol):
    server = FakeSGLang(smol, lambda body: IDS, fault=editing(answer(400, {"error": too_many(16, 3)}), 1))
    assert (await generate(smol, server)).finish == "eos"
    assert [body["sampling_params"]["max_new_tokens"] for body in server.bodies] == [20, 11]


@pytest.mark.parametrize(
    "refusal",
    [
        too_many(2048, 3),
        too_many(2048, 5000),
        "This request exceeds the maximum context length.",
        "The input is longer than the model's context length.",
        "Input length (3 tokens) exceeds the maximum allowed length (2042 tokens).",
        "The regex exceeds the maximum allowed length",
    ],
)
async def test_a_refusal_that_the_contexts_length_does_not_explain_is_never_graded(smol, refusal):
    server = FakeSGLang(smol, lambda body: IDS, fault=answer(400, {"error": refusal}))
    with pytest.raises(ServerError, match="answered 400"):
        await generate(smol, server)
    assert len(server.bodies) == 1


def rename(server, **info):
    server.routes["/get_model_info"]["model_path"] = "another/model"
    server.info.update(info)


async def test_a_server_that_restarts_with_another_model_is_sent_nothing_more(smol):
    def restart(request, reply):
        rename(server, random_seed=2, model_path="another/model")
        return reset(request)

    server = FakeSGLang(smol, lambda body: IDS, random_seed=1)
    async with connected(smol, server) as policy:
        await policy.generate(REQUEST)
        server.fault = editing(restart, 1)
        with pytest.raises(ServerError, match="now serves another/model, but it served HuggingFaceTB"):
            await policy.generate(REQUEST)
    assert len(server.bodies) == 2


async def test_a_change_of_model_between_two_requests_is_noticed_on_the_new_connection(smol, monkeypatch):
    def closing(request, reply):
        response = web.json_response(reply)
        response.force_close()
        return response

    monkeypatch.setattr(identity, "_TRUSTED_SECONDS", 3600)
    server = FakeSGLang(smol, lambda body: IDS, fault=closing)
    async with connected(smol, server) as policy:
        await policy.generate(REQUEST)
        rename(server)
        with pytest.raises(ServerError, match="now serves"):
            await policy.generate(REQUEST)


async def test_a_change_of_model_behind_an_open_connection_is_noticed_in_time(smol, monkeypatch):
    monkeypatch.setattr(identity, "_TRUSTED_SECONDS", 0)
    server = FakeSGLang(smol, lambda body: IDS)
    async with connected(smol, server) as policy:
        await policy.generate(REQUEST)
        rename(server)
        failures = await asyncio.gather(*(policy.generate(REQUEST) for _ in range(4)), return_exceptions=True)
    assert [type(failure) for failure in failures] == [ServerError] * 4


@pytest.mark.parametrize("restarted", [False, True])
async def test_weights_that_a_trainer_loads_from_disk_are_no_change_of_model(smol, monkeypatch, restarted):
    monkeypatch.setattr(identity, "_TRUSTED_SECONDS", 0)
    server = FakeSGLang(smol, lambda body: IDS, random_seed=1)
    async with connected(smol, server) as policy:
        # An old server reports the new path as a setting too. A new one keeps the path of its launch.
        rename(server, **{"random_seed": 2, "model_path": policy.model} if restarted else {})
        assert (await policy.generate(REQUEST)).finish == "eos"


class Smg:
    """Passes requests on to a worker, but for aborts."""

    def __init__(self, worker):
        self.worker = worker

    async def handle(self, request):
        if request.path == "/workers":
            return web.json_response({"workers": [{"url": self.worker.url}]})
        if request.path == "/abort_request":
            raise web.HTTPNotFound
        return await self.worker.handle(request)


async def test_an_abort_reaches_the_worker_behind_smg(smol):
    with serve(FakeSGLang(smol, lambda body: IDS)) as worker:
        front = FakeSGLang(smol, lambda body: IDS)
        front.stall_after, front.url = 1, worker.url  # it generates, and lists the other as its worker
        async with connected(smol, Smg(front)) as policy:
            generating = asyncio.create_task(policy.generate(REQUEST))
            await until(lambda: front.running)
            generating.cancel()
            await until(lambda: worker.abort_calls)
    assert (worker.abort_calls, front.abort_calls) == (1, 0)


async def test_only_the_fields_that_smg_drops_are_refused(smol):
    with serve(FakeSGLang(smol, lambda body: IDS)) as worker:
        async with connected(smol, Smg(worker)) as policy:
            await policy.generate(Request([5], 9, Sampling(extra={"custom_params": {"a": 1}})))
            with pytest.raises(InputError, match="silently drop logit_bias"):
                await policy.generate(Request([5], 9, Sampling(extra={"logit_bias": {"4": 1}})))
    assert len(worker.bodies) == 1


@pytest.mark.parametrize("status, advice", [(404, "404"), (401, "admin key"), (500, "500")])
async def test_a_refused_abort_is_reported_once(smol, caplog, status, advice):
    class Refusing(FakeSGLang):
        async def handle(self, request):
            return web.Response(status=status) if "abort" in request.path else await super().handle(request)

    server = Refusing(smol, lambda body: IDS)
    server.stall_after = 1
    async with connected(smol, server) as policy:
        tasks = [asyncio.create_task(policy.generate(Request([5], 9, key=key))) for key in "ab"]
        await until(lambda: len(server.running) == 2)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert caplog.text.count("an abort was not taken") == 1 and advice in caplog.text


edits = st.tuples(
    st.sampled_from("ab"),
    st.sampled_from(["extend", "extend", "cut", "change", "release"]),
    st.lists(st.integers(-1, 100), max_size=4),
)


@given(st.lists(edits, max_size=20))
def test_a_key_may_be_given_any_ids_even_in_the_same_list(steps):
    encoded, lists = EncodedContexts(), {"a": [7] * 600, "b": [8] * 600}
    for key, edit, new in steps:
        ids = lists[key]
        if edit == "extend":
            ids += new
        elif edit == "cut":
            del ids[-4:]
        elif edit == "change":
            ids[300 : 300 + len(new)] = new
        else:
            encoded.release(key)
        if {-1, 100}.isdisjoint(ids):
            assert decode(encode(encoded.encode(key, ids, 100))) == ids
        else:
            with pytest.raises(InputError, match="is not among"):
                encoded.encode(key, ids, 100)


def test_an_id_that_is_sampled_again_takes_no_more_memory():
    reply = b'{"meta_info": {"finish_reason": {"type": "length"}, "output_token_logprobs": [[0, 999, null]]}}'
    first, second = (wire.parse_reply(reply, 1, "raw") for _ in range(2))
    assert first.ids[0] is second.ids[0]


async def test_only_an_episodes_new_ids_are_checked_until_it_is_released_or_crowded_out(smol, monkeypatch):
    checked = []
    monkeypatch.setattr(wire, "check_ids", lambda ids, limit: checked.append(len(ids)))
    monkeypatch.setattr(wire, "_MOST_IDS", 1500)
    server = FakeSGLang(smol, lambda body: IDS)
    asked = [("a", 600), ("a", 610), ("b", 600), ("c", 600), ("a", 620), ("c", 610), ("c", 620)]
    async with connected(smol, server) as policy:
        for key, length in asked:
            if (key, length) == asked[-1]:
                policy.release(key)
            await policy.generate(Request(list(range(length)), 9, key=key))
    assert checked == [600, 10, 600, 600, 620, 10, 620]
    assert [body["input_ids"] for body in server.bodies] == [list(range(length)) for _, length in asked]


async def test_a_policy_that_keeps_or_changes_its_requests_gets_lists_of_its_own(smol):
    kept = []

    class Keeping(SGLangPolicy):
        async def generate(self, request):
            generation = await super().generate(request)
            request.ids.append(-1)
            kept.append(request.ids)
            return generation

    with serve(FakeSGLang(smol, searcher(smol))) as server:
        for policy in (Keeping(server.url), SGLangPolicy(server.url)):
            async with Engine(policy, search_env(), tokenizer=smol) as engine:
                await engine.run(TASK)
    sent = [body["input_ids"] for body in server.bodies]
    assert len(kept) == 2 and [ids[:-1] for ids in kept] * 2 == sent
