"""Constrained decoding, through verl's own client and load balancer to a stand-in for SGLang's port."""

import asyncio
import inspect
from types import SimpleNamespace

import pytest
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rollgym import InputError
from rollgym.rollout.scheduling.share import CacheShare
from tests.installed.verl_cpu.launch import MODES, ROLLOUT
from tests.installed.verl_in_process import Verl
from tests.support import read_run
from tests.support.recsys import save_sid_model, sid, sid_tokenizer, write_catalog
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang

pytestmark = pytest.mark.usefixtures("close_players")
LIKELIEST = sid(2, 9, 4)


class Handle:
    """Stands for a Ray actor's handle."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        def remote(**arguments):
            result = getattr(self._actor, name)(**arguments)
            if inspect.isawaitable(result):
                return result
            future = asyncio.get_running_loop().create_future()
            future.set_result(result)
            return future

        return SimpleNamespace(remote=remote)


@pytest.fixture
def verl(tmp_path, monkeypatch):
    catalog = write_catalog(tmp_path)
    model, tokenizer = save_sid_model(tmp_path / "model", catalog), sid_tokenizer(catalog)
    verl = Verl(model, tmp_path, monkeypatch)
    likeliest = tokenizer.encode_prompt(LIKELIEST)

    def add_candidates(request, reply):
        asked = sglang.bodies[-1]["token_ids_logprob"]
        entries = [[-0.1 if token in likeliest else -30 - token / 100, token, None] for token in asked]
        reply["meta_info"]["output_token_ids_logprobs"] = [entries]

    async def think(prompt_ids, **_):
        ids = tokenizer.encode([("<think>hm</think>", True)])
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids), extra_fields={"global_steps": 0})

    with serve(FakeSGLang(tokenizer, lambda body: [0], fault=add_candidates)) as sglang:
        sglang.routes["/get_model_info"] |= {"model_path": model, "tokenizer_path": model}
        servers = {sglang.url.removeprefix("http://"): Handle(SimpleNamespace(generate=think))}
        verl.balancer = GlobalRequestLoadBalancer(servers)
        verl.make_client = lambda config: LLMServerClient(config, Handle(verl.balancer))
        verl.catalog, verl.sglang = catalog, sglang
        yield verl


async def fit(verl, *overrides, **options):
    loop = verl.loop(
        env="recsys", options={"catalog": str(verl.catalog)} | options, constrained_logprobs=True
    )
    row = {"prompt": "What next?", "reward_model": {"ground_truth": sid(2, 9, 4, marked=True)}}
    return await verl.fit([row, row], *overrides, loops=[loop])


@pytest.mark.parametrize("mode", [MODES["sync"], MODES["legacy"]], ids=["v1", "legacy"])
async def test_an_item_is_drawn_by_the_log_probs_from_sglangs_own_port(verl, mode):
    trained = await fit(verl, *mode, constrained=True)
    assert {row.text for row in trained.updates[0]} == {f"<think>hm</think>{LIKELIEST}"}
    assert trained.steps[1]["rollgym/exact"] == 1
    assert not any(map(verl.balancer.get_inflight_count, verl.balancer.get_all_servers()))


async def test_a_group_is_distinct_items_after_one_thought(verl, cli):
    trained = await fit(verl, group=4, reward="exact")
    for group in {row.group for row in trained.updates[0]}:
        advantages = {row.text: row.advantage for row in trained.updates[0] if row.group == group}
        assert len(advantages) == 4 and advantages[LIKELIEST] == pytest.approx(1.5, abs=1e-4)
    assert len(read_run(verl.record)) == 8 and cli("audit", verl.record)[0] == 0


@pytest.mark.parametrize("mode", [MODES["sync"], MODES["legacy"]], ids=["v1", "legacy"])
@pytest.mark.parametrize(("cache", "pauses"), [(100, True), (100_000, False)])
async def test_each_worker_fits_its_part_of_the_cache_that_the_servers_tell(
    verl, monkeypatch, mode, cache, pauses
):
    shares, start = [], CacheShare.__init__
    monkeypatch.setattr(
        CacheShare, "__init__", lambda self, *given: shares.append(given) or start(self, *given)
    )
    verl.sglang.info["max_total_num_tokens"] = cache
    trained = await fit(verl, *mode, constrained=True)
    assert set(shares) == {(cache, 2)}
    assert (trained.steps[1]["rollgym/seconds/paused/mean"] > 0) == pauses


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([f"{ROLLOUT}.name=vllm"], "hf: and SGLang can"),
        ([f"{ROLLOUT}.skip_tokenizer_init=True"], "skip_tokenizer_init. Turn it off"),
        (["actor_rollout_ref.model.lora_rank=8"], "lora.merge=True"),
        (["algorithm.rollout_correction.rollout_is=token"], "rollout_is compares"),
        (MODES["legacy"], "needs trainer.use_v1"),
    ],
)
async def test_what_a_distinct_group_cannot_work_with_is_refused(verl, overrides, message):
    with pytest.raises(InputError, match=message):
        await fit(verl, *overrides, group=4)
