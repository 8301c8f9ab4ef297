"""What slime requires of a generate function, checked without slime."""

import asyncio
import base64
import enum
from dataclasses import dataclass, field
from functools import wraps
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
import yaml
from aiohttp import web

from rollgym import InputError, ServerError, Unavailable
from rollgym.trainers import slime
from rollgym.trainers.slime import hooks
from rollgym.trainers.slime.samples import fill_outcome
from rollgym.trainers.step_time import BottleneckLog
from tests.support import ROOT, read_run, trainer_settings
from tests.support.games import Dice, Secret, game_of, throws_of
from tests.support.runs import timed

pytestmark = pytest.mark.usefixtures("close_players")
PARAMETERS = MappingProxyType(
    {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "max_new_tokens": 400, "stop": None}
)
MESSAGES = [{"role": "user", "content": "Where?"}]


@dataclass
class Sample:
    Status = enum.Enum(
        "Status", {name.upper(): name for name in ("completed", "truncated", "aborted", "failed")}
    )
    prompt: Any = "Where?"
    label: Any = field(default_factory=lambda: {"ground_truth": {"target": np.array(["Corvane"])}})
    metadata: dict = field(default_factory=dict)
    index: int = 0
    group_index: int = 0
    session_id: str = "session"

    def get_reward_value(self, args):
        return self.reward


@pytest.fixture
def args(servers, smol):
    model, retriever = servers
    settings = {"env": "search-r1", "options": {"retriever": retriever.url, "retriever_patience": 0}}
    address = {"sglang_router_ip": "127.0.0.1", "sglang_router_port": model.url.rpartition(":")[2]}
    grpo = {"advantage_estimator": "grpo", "rewards_normalization": True, "grpo_std_normalization": False}
    grpo["custom_reward_post_process_path"] = "rollgym.trainers.slime.normalize_rewards"
    return SimpleNamespace(rollgym=settings, hf_checkpoint=smol, n_samples_per_prompt=4, **address, **grpo)


async def generate(args, sample=None, **changes):
    return await slime.generate(
        args, sample or Sample(), MappingProxyType(PARAMETERS | {"sampling_seed": 1} | changes)
    )


async def test_the_sample_holds_what_the_server_saw(args, servers):
    sample = await generate(args, stop=["STOP"], stop_token_ids=[7])
    last = servers[0].bodies[-1]
    assert sample.tokens[: len(last["input_ids"])] == last["input_ids"]
    assert sample.response_length == len(sample.loss_mask) == len(sample.rollout_log_probs)
    assert len(sample.tokens) - sample.response_length == len(servers[0].bodies[0]["input_ids"])
    assert set(sample.loss_mask) == {0, 1} and sample.weight_versions == ["v7"] * len(servers[0].bodies)
    assert (sample.status.value, sample.reward) == ("completed", float("Corvane</answer>" in sample.response))
    parameters = last["sampling_params"]
    assert (parameters["temperature"], parameters["stop_token_ids"]) == (0.7, [7])
    assert parameters["stop"][:3] == ["STOP", "</search>", "</answer>"] and parameters["max_new_tokens"] < 400
    assert {headers["X-SMG-Routing-Key"] for headers in servers[0].headers} == {"session"}


@pytest.mark.parametrize(("schedule", "pauses"), [("cache", True), ("none", False)])
async def test_samples_take_turns_at_a_small_cache(args, servers, schedule, pauses):
    servers[0].info["max_total_num_tokens"] = 300
    args.rollgym |= {"schedule": schedule}
    rows = [Sample(prompt=f"{n}: {'where ' * 100}", group_index=n, session_id=str(n)) for n in range(6)]
    samples = await asyncio.gather(*(generate(args, row) for row in rows))
    assert {sample.status.value for sample in samples} == {"completed"}
    assert any(sample.metadata["rollgym"]["spending"]["seconds"]["paused"] for sample in samples) == pauses


@pytest.mark.parametrize(
    "prompt, flags, start, has_instructions",
    [
        ("<|im_start|>Where?", {"apply_chat_template": True}, "<|im_start|>Where?", False),
        ("Where?", {}, "<|im_start|>system", False),
        (MESSAGES, {}, "<|im_start|>system", False),
        ("Where?", {"input_key": "question"}, "<|im_start|>system", True),
    ],
)
async def test_the_flags_say_what_kind_of_prompt_it_is(args, smol, prompt, flags, start, has_instructions):
    vars(args).update(flags)
    sample = await generate(args, Sample(prompt))
    text = smol.decode(sample.tokens[: -sample.response_length])
    assert text.startswith(start) and "Where?" in text and ("<search>" in text) == has_instructions


@pytest.mark.parametrize("mask_old", [False, True])
async def test_an_aborted_sample_resumes_in_mid_turn(args, servers, monkeypatch, mask_old):
    model, _ = servers
    state = type("State", (), {"aborted": property(lambda self: bool(model.running or model.aborted))})()
    modules = {"slime.rollout.sglang_rollout": SimpleNamespace(GenerateState=lambda args: state)}
    monkeypatch.setattr(slime.rollout, "sys", SimpleNamespace(modules=modules))
    model.stall_after = 5
    sample = await generate(args)
    assert (sample.status.value, sample.reward, sample.loss_mask) == ("aborted", None, [1] * 5)
    before, logprobs = list(sample.tokens), list(sample.rollout_log_probs)
    model.stall_after, model.aborted, model.version = None, [], "v8"
    sample.loss_mask = [int(not mask_old)] * 5
    await generate(args, sample)
    assert model.bodies[1]["input_ids"] == before and sample.rollout_log_probs[:5] == logprobs
    assert sample.loss_mask[:6] == [int(not mask_old)] * 5 + [1] and sample.weight_versions[:2] == [
        "v7",
        "v8",
    ]
    assert sample.status.value == "completed" and "saved" not in sample.metadata["rollgym"]


def packed(numbers):
    return base64.b64encode(np.array(numbers, np.int32).tobytes()).decode()


async def test_top_p_and_expert_data_are_cut_with_the_tokens(args, servers):
    def as_slimes_server(request, reply):
        meta = reply["meta_info"]
        meta["output_token_logprobs"].append([-1.0, 500, None])  # one token past the tag
        ids = [entry[1] for entry in meta["output_token_logprobs"]]
        meta["top_p_token_ids"] = packed([n for token in ids for n in (token, 9)])
        meta["top_p_token_offsets"] = packed(range(0, 2 * len(ids) + 1, 2))
        meta["routed_experts"] = packed(np.arange(meta["prompt_tokens"] + len(ids) - 1).repeat(6))

    vars(args).update(rollout_top_p=0.9, use_rollout_routing_replay=True, num_layers=3, moe_router_topk=2)
    with pytest.raises(ServerError, match="lacks its top-p data"):
        await generate(args)
    servers[0].fault = as_slimes_server
    sample = await generate(args, top_p=0.9, custom_params={"return_top_p_token_ids": True})
    body, offsets = servers[0].bodies[-1], sample.rollout_top_p_token_offsets.tolist()
    assert body["return_routed_experts"] and body["sampling_params"]["custom_params"]
    nuclei = [sample.rollout_top_p_token_ids[a:b].tolist() for a, b in zip(offsets, offsets[1:])]  # noqa: B905, RUF007
    response = sample.tokens[-sample.response_length :]
    assert nuclei == [[token, 9] * mask for token, mask in zip(response, sample.loss_mask, strict=True)]
    assert sample.rollout_routed_experts.shape == (len(sample.tokens) - 1, 3, 2)
    assert sample.rollout_routed_experts[:, 0, 0].tolist() == list(range(len(sample.tokens) - 1))


async def test_a_failure_is_retried_then_left_out_and_stops_training_only_if_it_lasts(args, servers):
    _, retriever = servers
    args.rollgym |= {"retries": 1, "max_failures": 4}
    retriever.fault = lambda request, number: web.Response(status=404) if number == 2 else None
    good = [await generate(args, Sample(index=n)) for n in range(2)]
    assert [sample.status.value for sample in good] == ["completed"] * 2
    retriever.fault = lambda request, number: web.Response(status=404)
    failed = await generate(args, Sample(index=2))
    assert (failed.status.value, failed.remove_sample, failed.loss_mask) == ("failed", True, [0])
    good[0].reward, good[1].reward = 1.0, 0.5
    assert slime.normalize_rewards(args, [*good, failed]) == ([1, 0.5, 0.75], [0.25, -0.25, 0])
    metrics = {}
    assert slime.log_rollout(0, args, [*good, failed], metrics, 1.0) is False
    assert metrics["rollout/rollgym/failed"] == 1 / 3 and metrics["rollout/rollgym/tool_calls"] >= 1
    assert (await generate(args, max_new_tokens=2)).status.value == "truncated"  # it never gets to search
    with pytest.raises(Unavailable, match="5 of the last 8 tries failed"):
        await generate(args)


def test_slime_gets_the_time_outside_the_server_and_logs_what_bounds_the_step(args, caplog, monkeypatch):
    monkeypatch.setattr(hooks, "_bottlenecks", BottleneckLog())
    sample, metrics = Sample(), {}
    played = timed(1, reset=1, model=2, paused=4, tools=8, grade=16)
    fill_outcome([sample], played, args, group="0", evaluation=False)
    slime.log_rollout(0, args, [sample], metrics, 1.0)
    assert (sample.non_generation_time, metrics["rollout/rollgym/seconds/grade/mean"]) == (25, 16)
    assert "This step is bound by the grader" in caplog.text


def test_a_flat_group_has_zero_advantages(args):
    args.grpo_std_normalization = True
    samples = [Sample() for _ in range(4)]
    for sample in samples:
        sample.reward, sample.status = 0.0, Sample.Status.COMPLETED
    assert slime.normalize_rewards(args, samples)[1] == [0] * 4


async def test_a_budget_too_small_for_a_result_is_pointed_out_once(args, caplog):
    samples = [await generate(args, max_new_tokens=32) for _ in range(2)]
    assert [sample.status.value for sample in samples] == ["truncated"] * 2
    assert caplog.text.count("32 tokens cannot hold one tool result") == 1


async def test_whole_groups_are_recorded_and_can_be_audited(args, cli, tmp_path):
    args.rollgym |= {"record": str(tmp_path), "record_share": 0.5}
    for index in range(40):
        await generate(args, Sample(index=index, group_index=index // 4))
    groups = [episode["group"] for episode in read_run(tmp_path)]
    assert 0 < len(set(groups)) < 10 and all(groups.count(group) == 4 for group in groups)
    assert {episode["split"] for episode in read_run(tmp_path)} == {"train"}
    assert cli("audit", tmp_path)[0] == 0


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rollgym": None}, "no `rollgym` key"),
        ({"rollgym": {"env": "search-r1", "retriever": "x"}}, "no setting 'retriever'"),
        ({"rollgym": {"env": "search-r1", "limits": {"turn": 2}}}, "Did you mean turns"),
        ({"eval_datasets": [SimpleNamespace(name="nq", input_key="question")]}, "nq must have the same"),
        ({"group_rm": True}, "--group-rm would overwrite"),
        ({"custom_reward_post_process_path": None}, "Add --custom-reward-post-process-path rollgym"),
        ({"custom_reward_post_process_path": "builtins.print"}, "Have it call .*normalize_rewards"),
        ({"custom_eval_rollout_log_function_path": "builtins.print"}, "Have it call .*log_eval"),
        ({"log_passrate": True}, "count a failed episode as wrong"),
    ],
)
async def test_bad_settings_are_named(args, changes, message):
    vars(args).update(changes)
    with pytest.raises(InputError, match=message):
        await generate(args)


@wraps(slime.normalize_rewards)
def doubled(args, samples):
    rewards, advantages = slime.normalize_rewards(args, samples)
    return rewards, [2 * advantage for advantage in advantages]


async def test_a_post_process_function_that_wraps_ours_is_accepted(args):
    args.custom_reward_post_process_path = f"{__name__}.doubled"
    assert (await generate(args)).status.value == "completed"


async def test_a_row_gets_new_draws_in_a_later_group_though_slime_gives_the_same_seed(args, servers):
    seeds = []
    for group in (0, 1, 0):
        await generate(args, Sample(group_index=group))
        seeds.append(servers[0].bodies[0]["sampling_params"]["sampling_seed"])
        servers[0].bodies.clear()
    assert seeds[0] == seeds[2] != seeds[1]


def test_the_examples_settings_are_valid():
    spec, settings = trainer_settings(
        yaml.safe_load((ROOT / "examples/slime/rollgym.yaml").read_text())["rollgym"]
    )
    assert (spec.options.top_k, settings.limits.turns) == (3, 5)


async def test_a_group_shares_a_game_and_the_row_gets_a_new_one_in_a_later_group(args):
    args.rollgym = {"env": Secret}
    samples = [Sample(index=n, group_index=n // 4, session_id=str(n)) for n in range(8)]
    played = [await generate(args, sample, sampling_seed=sample.index % 4) for sample in samples]
    games = [game_of(sample.metadata["rollgym"]["values"]) for sample in played]
    assert games == [games[0]] * 4 + [games[4]] * 4 and games[0] != games[4]


@pytest.mark.parametrize("row", [{"prompt": "6"}, {"prompt": "Play.", "metadata": {"seed": 6}}])
async def test_a_generated_task_needs_only_its_seed(args, row):
    args.rollgym = {"env": Dice}
    assert (await generate(args, Sample(label=None, **row))).reward == 600 + sum(throws_of(6))
