import asyncio
import json
from contextlib import aclosing

import pytest
from aiohttp import web

from rollgym import Engine, InputError, Request, Sampling, ServerError, Trajectory, Unavailable, VLLMPolicy
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.vllm import wire
from tests.support import CORPUS, QUESTIONS, SMOL, TASK, read_run, search_env, shared
from tests.support.chat import refusal
from tests.support.serving import serve, until

SEARCH, ANSWER = "<search>Vessany</search>.", "<answer>Corvane</answer>"


def recorded(name):
    return json.loads(shared(f"sglang/recorded/30_vllm_{name}.json").read_text())


def cache_config(**labels):
    listed = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{listed}}} 1.0\n"


class FakeVLLM:
    """Searches, and then answers. `faults` holds what to do to the next replies' choices, or responses."""

    def __init__(self, tokenizer, context=2048, adapters=()):
        self.tokenizer, self.context, self.requests, self.faults = tokenizer, context, [], []
        self.cards = [{"id": "m", "owned_by": "vllm", "root": SMOL, "max_model_len": context}]
        self.cards += ({"id": name, "root": f"/{name}", "parent": "m"} for name in adapters)
        self.hanging = self.hung_up = False
        #: What a server in development mode says about itself.
        self.info = {}
        self.metrics = cache_config(block_size=16, num_gpu_blocks=2**20)

    async def handle(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": self.cards})
        if request.path == "/server_info":
            assert request.query["config_format"] == "json"
            return web.json_response(self.info, status=200 if self.info else 404)
        if request.path == "/metrics":
            return web.Response(text=self.metrics)
        body = await request.json()
        if request.path == "/tokenize":
            return web.json_response({"tokens": self.tokenizer.encode_prompt(body["prompt"])})
        assert request.path == "/v1/completions" and body["model"] in (card["id"] for card in self.cards)
        self.requests.append(body)
        if self.hanging and len(self.requests) == 2:
            await until(lambda: request.transport is None)
            self.hung_up = True
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            return refusal(f"This model's maximum context length is {self.context} tokens.")
        searched = "Doc 1" in self.tokenizer.decode(body["prompt"])
        whole = self.tokenizer.encode_text(ANSWER if searched else SEARCH)
        ids = whole[: body["max_tokens"]]
        choice = {
            "token_ids": ids,
            "prompt_token_ids": body["prompt"],
            "logprobs": {"token_logprobs": [-0.5] * len(ids)},
            "finish_reason": "stop" if ids == whole else "length",
            "stop_reason": body["stop"][searched] if ids == whole else None,
        }
        fault = self.faults.pop(0) if self.faults else {}
        return fault if isinstance(fault, web.Response) else web.json_response({"choices": [choice | fault]})


@pytest.fixture
def vllm(smol):
    with serve(FakeVLLM(smol)) as server:
        yield server


async def play(policy, **settings):
    async with Engine(policy, search_env(), **settings) as engine:
        return await engine.run(TASK)


@pytest.mark.parametrize(
    ("name", "finish"), [("eos", "eos"), ("stop_midtoken", "stop"), ("t0.5", "length"), ("seed_a", "length")]
)
def test_we_ask_as_the_recordings_did_and_read_their_replies(name, finish):
    asked, reply = recorded(name)["request"], recorded(name)["response"]
    sampling = Sampling(temperature=asked["temperature"], top_k=asked.get("top_k"))
    request = Request(
        asked["prompt"],
        asked["max_tokens"],
        sampling,
        tuple(asked.get("stop", ())),
        seed=1,
        seed_required=True,
    )
    body = json.loads(json.dumps(wire.request_body(request, "m", {})))
    # top_k=1 is sent as greedy, and the stop string matters only to the text, which is not read.
    same = asked.keys() - {"include_stop_str_in_output", *["temperature"] * ("top_k" in asked)}
    assert {key: body[key] for key in same} == {key: asked[key] for key in same}
    generation = wire.parse_reply(json.dumps(reply).encode(), asked["prompt"], "raw")
    [choice] = reply["choices"]
    assert (generation.ids, generation.finish) == (choice["token_ids"], finish)
    assert generation.logprobs == choice["logprobs"]["token_logprobs"]


def test_the_templates_end_of_turn_is_a_stop_beside_the_users_own():
    body = wire.request_body(Request([1], 1, end_ids=(7,)), "m", {"stop_token_ids": [3]})
    assert body["stop_token_ids"] == [3, 7]


async def test_each_request_extends_the_last_and_the_log_probs_are_raw(vllm, smol):
    episode = await play(f"vllm:{vllm.url}/v1", sampling=Sampling(temperature=0.5))
    first, second = (body["prompt"] for body in vllm.requests)
    assert (
        second[: len(first)] == first
        and second[len(first) :] == episode.response_ids[: len(second) - len(first)]
    )
    assert episode.segments[0].text == SEARCH and episode.segments[0].logprob_kind == "raw"
    assert episode.reward == 1 and Audit(smol).check(episode) is None
    assert "seed" not in vllm.requests[0] and vllm.requests[0]["repetition_penalty"] == 1


@pytest.mark.parametrize(
    ("mode", "sampling", "kind"),
    [
        ("raw_logprobs", Sampling(top_p=0.5, extra={"repetition_penalty": 2}), "raw"),
        ("raw_logprobs", Sampling(extra={"structured_outputs": {"regex": "a"}}), "constrained"),
        ("processed_logprobs", Sampling(temperature=0.5), "tempered"),
        ("processed_logprobs", Sampling(top_p=0.5), "constrained"),
    ],
)
def test_the_kind_of_log_prob_follows_the_servers_mode(mode, sampling, kind):
    assert wire.logprob_kind(Request([1], 1, sampling), {}, mode) == kind


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"token_ids": None}, "return_token_ids"),
        ({"prompt_token_ids": [1]}, "other ids"),
        ({"token_ids": [5], "logprobs": {"token_logprobs": [12.5]}}, "logits"),
    ],
)
async def test_a_reply_that_cannot_be_exact_stops_the_run(vllm, fault, cause):
    vllm.faults = [fault]
    with pytest.raises(ServerError, match=cause):
        await play(f"vllm:{vllm.url}")


async def test_faults_are_retried_and_the_servers_own_abort_keeps_its_tokens(vllm, smol):
    part = {"finish_reason": "abort", "token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}}
    vllm.faults = [refusal("busy", 503), {"logprobs": {"token_logprobs": [None]}}, part]
    async with Engine(f"vllm:{vllm.url}", search_env()) as engine:
        [episode] = await engine.group(TASK, 1)
    assert (episode.reward, episode.segments[0].ids, episode.segments[0].finish) == (1, (5,), "abort")
    assert vllm.requests[3]["prompt"] == [*vllm.requests[0]["prompt"], 5]


async def test_an_episode_keeps_to_one_server_and_leaves_a_dead_one(vllm, smol):
    with serve(FakeVLLM(smol)) as other:
        policy = VLLMPolicy(f"{vllm.url},{other.url}", patience=0)
        async with Engine(policy, search_env(), seed=1) as engine:
            await engine.group(TASK, 2)
            assert (len(vllm.requests), len(other.requests)) == (2, 2)
            assert vllm.requests[0]["seed"] != other.requests[0]["seed"]
            vllm.die()
            assert [episode.reward for episode in await engine.group(TASK, 2)] == [1, 1]
            other.die()
            with pytest.raises(Unavailable):
                await policy.generate(Request([1], 1))


async def test_an_abort_closes_the_connection_and_the_episode_goes_on(vllm):
    vllm.hanging = True
    async with Engine(f"vllm:{vllm.url}", search_env()) as engine:
        aborted = await asyncio.wait_for(engine.run(TASK, should_abort=lambda: len(vllm.requests) == 2), 30)
        await until(lambda: vllm.hung_up)
        episode = await engine.run(TASK, resume=Trajectory.from_json(aborted.to_json()))
    assert (aborted.status, episode.reward) == ("aborted", 1) and vllm.requests[1] == vllm.requests[2]


@pytest.mark.parametrize("announced", [True, False])
async def test_the_context_is_used_to_its_last_token(vllm, announced):
    vllm.context = len((await play(f"vllm:{vllm.url}")).prompt_ids) + 3
    vllm.cards[0]["max_model_len"] = vllm.context if announced else None
    episode = await play(f"vllm:{vllm.url}")
    assert (episode.reason, len(episode.response_ids)) == ("context", 3)


async def test_a_wrong_tokenizer_or_extra_is_refused(vllm):
    with pytest.raises(InputError, match="is not the server's"):
        await play(f"vllm:{vllm.url}", tokenizer="bytes")
    with pytest.raises(InputError, match="not truncate_prompt_tokens"):
        VLLMPolicy(vllm.url, extra={"truncate_prompt_tokens": 9})
    with pytest.raises(InputError, match="not regex"):
        await play(f"vllm:{vllm.url}", sampling=Sampling(extra={"regex": "a"}))
    assert not vllm.requests


def test_an_adapter_is_chosen_by_name(cli, smol, tmp_path):
    with serve(FakeVLLM(smol, adapters=["tuned"])) as vllm:
        command = ["run", "search-r1", "--tasks", QUESTIONS, "--set", f"retriever={CORPUS}", "--limit", 1]
        command += ["--policy", f"vllm:{vllm.url}", "--out", tmp_path]
        assert "serves m, tuned; name one" in cli(*command)[2]
        assert cli(*command, "--model", "tuned")[0] == 0
    assert vllm.requests[0]["model"] == "tuned" and len(read_run(tmp_path)[0]["segments"]) == 3
    assert cli("audit", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("model", "cache", "precision"),
    [
        (None, None, None),
        ({"dtype": "torch.float16", "quantization": None}, "auto", "float16"),
        ({"dtype": "torch.bfloat16", "quantization": "awq"}, "auto", None),
        ({"dtype": "torch.bfloat16", "quantization": None}, "fp8", None),
    ],
)
async def test_the_precision_is_known_if_the_server_tells_it(vllm, smol, model, cache, precision):
    if model:
        vllm.info = {"vllm_config": {"model_config": model, "cache_config": {"cache_dtype": cache}}}
    async with Engine(VLLMPolicy(vllm.url), search_env(), tokenizer=smol) as engine:
        assert engine.policy.precision == precision


def in_dev_mode(vllm, mode):
    vllm.info = {"vllm_config": {"model_config": {"logprobs_mode": mode}, "cache_config": {}}}


async def test_log_probs_are_labelled_by_the_mode_that_the_server_announces(vllm):
    in_dev_mode(vllm, "processed_logprobs")
    assert (await play(f"vllm:{vllm.url}")).segments[0].logprob_kind == "tempered"
    with pytest.raises(InputError, match="processed_logprobs, not raw_logprobs"):
        await play(VLLMPolicy(vllm.url, logprobs_mode="raw_logprobs"))
    in_dev_mode(vllm, "raw_logits")
    with pytest.raises(InputError, match="returns logits"):
        await play(f"vllm:{vllm.url}")


async def test_weight_versions_are_asked_for_and_recorded(vllm):
    spans = [{"version": "1", "start": 0, "end": 2}, {"version": "2", "start": 2, "end": 4}]
    vllm.faults = [{"weight_versions": spans}]
    episode = await play(f"vllm:{vllm.url}")
    assert vllm.requests[0]["return_weight_versions"] is True
    assert [(span.version, span.end) for span in episode.segments[0].weight_versions] == [("1", 2), ("2", 4)]


async def test_the_servers_own_cap_is_told_from_a_full_context(vllm, smol):
    vllm.faults = [{"finish_reason": "length"}]
    async with aclosing(VLLMPolicy(vllm.url)) as policy:
        await policy.start(smol)
        assert (await policy.generate(Request([5], 99, stop=("a",)))).capped
        full = await policy.generate(Request([5] * 2046, 99))
    assert (full.finish, len(full.ids), full.capped) == ("length", 2, False)
    vllm.faults = [{"finish_reason": "length", "token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}}]
    assert (await play(f"vllm:{vllm.url}")).reason == "tokens"


async def test_a_proxys_limit_on_a_requests_size_fails_one_episode(vllm):
    vllm.faults = [{}, web.Response(status=413)]
    episode = await play(f"vllm:{vllm.url}")
    assert (episode.status, episode.fault, len(vllm.requests)) == ("failed", "setup", 2)


@pytest.mark.parametrize(
    ("metrics", "sizes"),
    [
        (cache_config(block_size=16, enable_prefix_caching=True, num_gpu_blocks=1000), [16_000]),
        (cache_config(block_size=528, kv_cache_size_tokens=9000, num_gpu_blocks=70), [9000]),
        ("".join(cache_config(block_size=16, engine=n, num_gpu_blocks=10) for n in range(2)), [240]),
        (cache_config(block_size=16, enable_prefix_caching=False, num_gpu_blocks=1000), []),
        (cache_config(block_size=16, num_gpu_blocks=None), [None]),
        ("", [None]),
    ],
)
async def test_the_size_of_the_cache_is_read_from_the_metrics(smol, metrics, sizes):
    with serve(FakeVLLM(smol)) as server:
        server.metrics = metrics
        async with aclosing(VLLMPolicy(server.url)) as policy:
            await policy.start(smol)
            assert list(await policy.cache_sizes()) == sizes


@pytest.mark.parametrize(("details", "cached"), [(None, None), ({"cached_tokens": 16}, 16)])
def test_cached_tokens_are_read_where_the_server_counts_them(details, cached):
    choice = {"finish_reason": "length", "token_ids": [5], "prompt_token_ids": [1]}
    choice["logprobs"] = {"token_logprobs": [-1]}
    body = json.dumps({"choices": [choice], "usage": {"prompt_tokens_details": details}})
    assert wire.parse_reply(body.encode(), [1], "raw").cached_tokens == cached
