import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl import DataProto
from verl.trainer.ppo import core_algos, ray_trainer
from verl.utils.config import omega_conf_to_dataclass

from rollgym import InputError
from rollgym.trainers.verl.hooks import LegacyManager
from tests.installed.verl_cpu.launch import MODES
from tests.installed.verl_setup import REPLIES, ROW, Servers, configure
from tests.support import read_run
from tests.support.games import throws_of
from tests.support.recsys import save_sid_model, sid, write_catalog
from tests.support.task_folders import SOLVE, turns_of, write_task

pytestmark = pytest.mark.usefixtures("close_players")


async def roll_out(model, folder, *overrides, order=("down", "right", "wrong", "wrong"), validate=False):
    config = configure(model, folder, *MODES["legacy"], *overrides)
    return await run_worker(config, model, ROW, order, validate)


async def run_worker(config, model, row, order, validate=False, step=0):
    servers = Servers(AutoTokenizer.from_pretrained(model), config.actor_rollout_ref.rollout, order)
    columns = {name: np.empty(4, dtype=object) for name in (*row, "uid")}
    for name, column in columns.items():
        column[:] = [row.get(name, "group")] * 4
    batch = DataProto.from_dict(
        {"dummy_tensor": torch.zeros(4, 1)}, columns, {"validate": validate, "global_steps": step}
    )
    manager = LegacyManager(config, servers)
    worker = manager.agent_loop_workers_class.__ray_actor_class__(config, servers)
    manager.agent_loop_workers = [
        SimpleNamespace(generate_sequences=SimpleNamespace(remote=worker.generate_sequences))
    ]
    return config, servers, await manager.generate_sequences(batch)


@pytest.mark.parametrize("backend, skip", [("sglang", True), ("sglang", False), ("vllm", True)])
async def test_the_worker_gets_the_same_episodes_on_every_back_end(tiny_model, tmp_path, cli, backend, skip):
    rollout = "actor_rollout_ref.rollout"
    _, servers, data = await roll_out(
        tiny_model, tmp_path, f"{rollout}.name={backend}", f"{rollout}.skip_tokenizer_init={skip}"
    )
    trained = [
        servers.tokenizer.decode(ids[mask == 1])
        for ids, mask in zip(data.batch["responses"], data.batch["response_mask"], strict=True)
    ]
    wrong = "<search>finch</search><answer>no</answer>"
    assert trained == ["", "<think>a</think><search>capital</search><answer>Corvane</answer>", wrong, wrong]
    assert data.batch["rm_scores"].sum(1).tolist() == [0, 1, 0, 0]
    assert torch.equal(data.batch["rollout_log_probs"], -data.batch["response_mask"].float())
    assert data.non_tensor_batch["exact_match"].tolist() == [None, 1, 0, 0]
    assert data.non_tensor_batch["min_global_steps"].tolist() == [0, 3, 3, 3]
    assert ("stop" in servers.requests[0]) == (backend == "vllm" or not skip)
    assert {(e["group"], e["split"]) for e in read_run(tmp_path / "run")} == {("group", "train")}
    assert cli("audit", tmp_path / "run")[0] == 0


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
async def test_the_response_length_truncates_and_validation_is_told_apart(tiny_model, tmp_path, backend):
    overrides = "data.max_response_length=10", f"actor_rollout_ref.rollout.name={backend}"
    overrides += ("actor_rollout_ref.rollout.val_kwargs.n=4",)
    _, _, data = await roll_out(tiny_model, tmp_path, *overrides, order=["right"], validate=True)
    assert data.batch["response_mask"].tolist() == [[1] * 10] * 4
    assert {(e["reason"], e["split"]) for e in read_run(tmp_path / "run")} == {("tokens", "validation")}


async def test_grpo_gives_no_gradient_to_masked_tokens_and_no_weight_to_a_failure(tiny_model, tmp_path):
    config, _, data = await roll_out(tiny_model, tmp_path)
    batch, mask = data.batch, data.batch["response_mask"]
    batch["token_level_scores"] = batch["token_level_rewards"] = batch["rm_scores"]
    ray_trainer.compute_advantage(data, config.algorithm.adv_estimator, config=config.algorithm)
    verls_own, _ = core_algos.compute_grpo_outcome_advantage(batch["rm_scores"][1:], mask[1:], np.zeros(3))
    assert torch.allclose(batch["advantages"][1:], verls_own) and not batch["advantages"][0].any()

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}
    logits = model(**inputs).logits[:, -mask.shape[1] - 1 : -1]
    logits.retain_grad()
    logprobs = logits.log_softmax(-1).gather(-1, batch["responses"][..., None])[..., 0]
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    loss, _ = core_algos.get_policy_loss_fn("vanilla")(
        logprobs.detach(), logprobs, batch["advantages"], mask, config=actor
    )
    loss.backward()
    assert torch.equal(logits.grad.abs().sum(-1) > 0, mask == 1) and model.lm_head.weight.grad.any()

    metrics = ray_trainer.compute_data_metrics(batch=data, use_critic=False)
    assert (metrics["rollgym/failed"], metrics["rollgym/reward"], metrics["rollgym/flat_groups"]) == (
        0.25,
        1 / 3,
        0,
    )


async def test_verls_timings_cover_the_whole_episode_and_the_bound_is_logged(tiny_model, tmp_path, caplog):
    _, _, data = await roll_out(tiny_model, tmp_path)
    seconds = [episode["seconds"] for episode in read_run(tmp_path / "run")]
    total, grade = (np.mean([each[name] for each in seconds]) for name in ("total", "grade"))
    names = ("generate_sequences", "tool_calls", "compute_score")
    means = [data.meta_info["timing"][f"agent_loop/{name}/mean"] for name in names]
    assert (sum(means), means[-1]) == pytest.approx((total, grade))
    assert "This step is bound by" in caplog.text


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["actor_rollout_ref.rollout.n=1"], "at least 2"),
        (
            ["++algorithm.filter_groups.enable=True", "++algorithm.filter_groups.metric=score"],
            "must be `reward`",
        ),
    ],
)
async def test_settings_that_a_failed_or_lone_episode_would_break_are_refused(
    tiny_model, tmp_path, overrides, message
):
    with pytest.raises(InputError, match=message):
        await roll_out(tiny_model, tmp_path, *overrides)


async def test_the_worker_plays_code_episodes_of_several_turns(tiny_model, tmp_path, cli, monkeypatch):
    config = configure(tiny_model, tmp_path, *MODES["legacy"], "data.max_prompt_length=512")
    [entry] = yaml.safe_load((tmp_path / "loops.yaml").read_text())
    entry |= {"env": "code", "options": {"multi_turn": True}}
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump([entry]))
    double = "print(2 * int(input()))"
    monkeypatch.setitem(REPLIES, "right", [f"<test>{double}</test>junk", f"```python\n{double}\n```"])
    monkeypatch.setitem(REPLIES, "wrong", ["```python\nprint(None)\n```"])
    tests = json.dumps([{"input": "1", "output": "2"}, {"input": "4", "output": "8"}])
    row = ROW | {
        "raw_prompt": [{"role": "user", "content": "Double it.\nInput\n1\nOutput\n2"}],
        "reward_model": {"ground_truth": json.dumps({"tests": tests})},
    }
    _, servers, data = await run_worker(config, tiny_model, row, ["right", "wrong"])
    scores = data.batch["rm_scores"].sum(1).tolist()
    assert sorted(scores) == [0, 0, 1, 1] and data.non_tensor_batch["accepted"].tolist() == scores
    ids, mask = (data.batch[name][scores.index(1)] for name in ("responses", "response_mask"))
    assert "Passed 1 of 1" in servers.tokenizer.decode(ids[mask == 0])
    assert cli("audit", tmp_path / "run")[0] == 0


async def test_the_worker_plays_recsys_episodes(tmp_path, cli, monkeypatch):
    model = save_sid_model(tmp_path / "model", write_catalog(tmp_path))
    config = configure(model, tmp_path, *MODES["legacy"])
    [entry] = yaml.safe_load((tmp_path / "loops.yaml").read_text())
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump([entry | {"env": "recsys", "options": {}}]))
    monkeypatch.setitem(REPLIES, "right", ["<think>a</think>junk", sid(1, 2, 3)])
    monkeypatch.setitem(REPLIES, "wrong", [f"<think>{sid(1, 2, 3)}</think>", sid(9, 9, 9)])
    row = ROW | {"reward_model": {"ground_truth": sid(1, 2, 3, marked=True)}}
    _, _, data = await run_worker(config, model, row, ["right", "wrong"])
    scores = data.batch["rm_scores"].sum(1).tolist()
    assert sorted(scores) == [0, 0, 1, 1] and data.non_tensor_batch["pass_at_1"].tolist() == scores
    assert cli("audit", tmp_path / "run")[0] == 0


async def test_a_group_shares_a_game_and_the_row_gets_a_new_one_under_its_next_uid(tiny_model, tmp_path):
    config = configure(tiny_model, tmp_path, *MODES["legacy"])
    for uid in ("first", "second"):
        await run_worker(config, tiny_model, ROW | {"uid": uid}, ["right"])
    games = {(episode["group"], episode["env_seed"]) for episode in read_run(tmp_path / "run")}
    assert len(games) == len({seed for _, seed in games}) == 2


async def test_under_full_determinism_no_two_episodes_share_a_seed_and_a_step_repeats(tiny_model, tmp_path):
    rollout = "actor_rollout_ref.rollout"
    config = configure(
        tiny_model, tmp_path, *MODES["legacy"], f"{rollout}.name=vllm", f"+{rollout}.full_determinism=True"
    )
    seeds = []
    for step in (1, 2, 1):
        _, servers, _ = await run_worker(config, tiny_model, ROW, ["right"], step=step)
        seeds.append({request["seed"] for request in servers.requests})
    assert len(seeds[0] | seeds[1]) == 2 * 4 * 2 and seeds[0] == seeds[2]


async def test_a_generated_task_needs_only_its_seed(tiny_model, tmp_path):
    config = configure(tiny_model, tmp_path, *MODES["legacy"])
    [entry] = yaml.safe_load((tmp_path / "loops.yaml").read_text())
    entry |= {"env": "tests.support.games:Dice", "options": {}, "limits": {"turns": 2}}
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump([entry]))
    row = {"raw_prompt": [{"role": "user", "content": "6"}]}
    _, _, data = await run_worker(config, tiny_model, row, ["wrong"])
    assert data.batch["rm_scores"].sum(1).tolist() == [600 + sum(throws_of(6)[:2])] * 4


async def test_a_row_names_a_task_folder(tiny_model, tmp_path, monkeypatch, base_image):
    config = configure(tiny_model, tmp_path, *MODES["legacy"], "data.max_prompt_length=1024")
    [entry] = yaml.safe_load((tmp_path / "loops.yaml").read_text())
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump([entry | {"env": "terminal", "options": {}}]))
    for kind, command in (("right", SOLVE), ("wrong", "true")):
        monkeypatch.setitem(REPLIES, kind, [*turns_of([command]), "Done."])
    row = {"raw_prompt": [{"role": "user", "content": str(write_task(tmp_path / "task"))}]}
    _, _, data = await run_worker(config, tiny_model, row, ["right", "wrong"])
    assert sorted(data.batch["rm_scores"].sum(1).tolist()) == [0, 0, 1, 1]
