"""slime's own rollout, abort, resume and conversion, over a real SGLang server and router."""

import os
import sys
from argparse import Namespace
from unittest.mock import MagicMock

import httpx
import pytest

from rollgym.analysis.audit.checks import Audit
from rollgym.envs.search_r1.prompt import ask
from rollgym.policies.hf.loading import load_model
from rollgym.rollout.record import decode
from rollgym.trainers import slime as ours
from tests.real.processes import router
from tests.support import CORPUS, SMOL, write_rows

CHECKOUT = os.environ.get("SLIME_CHECKOUT")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="set SLIME_CHECKOUT to a checkout of THUDM/slime")


class Arguments(Namespace):
    """slime's parser needs Megatron, so a flag that is not given here is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


@pytest.fixture(scope="module")
def front(sglang, tmp_path_factory):
    with router(sglang, tmp_path_factory.mktemp("router") / "log") as process:
        yield process


def rollout_manager(args):
    sys.path.insert(0, CHECKOUT)
    for name in (
        "sglang",
        "sglang.srt",
        "sglang_router",
        *(f"sglang.srt.{m}" for m in ("constants", "server_args", "utils")),
    ):
        sys.modules.setdefault(name, MagicMock())
    from slime.ray.rollout import RolloutManager
    from slime.rollout import data_source, sglang_rollout
    from slime.utils import http_utils, misc

    misc.SingletonMeta._instances.clear()
    http_utils.init_http_client(args)
    manager = object.__new__(RolloutManager.__ray_metadata__.modified_class)
    manager.args, manager.data_source = args, data_source.RolloutDataSourceWithBuffer(args)
    manager.generate_rollout = sglang_rollout.generate_rollout
    manager.custom_reward_post_process_func = misc.load_function("rollgym.trainers.slime.normalize_rewards")
    manager.custom_convert_samples_to_train_data_func = None
    return manager


@pytest.mark.parametrize("mask_old", [False, True])
def test_a_partial_rollout_resumes_converts_and_passes_the_audit(sglang, front, smol, tmp_path, mask_old):
    def row(messages):
        return {"prompt": messages, "reward_model": {"ground_truth": {"target": ["Corvane"]}}}

    quick = [{"role": m.role, "content": m.content} for m in ask("What is the capital of Vessany?", 2)]
    slow = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]
    settings = {"env": "search-r1", "options": {"retriever": str(CORPUS), "top_k": 1}, "limits": {"turns": 2}}
    args = Arguments(
        rollgym=settings | {"record": str(tmp_path / "run"), "record_share": 1},
        custom_generate_function_path="rollgym.trainers.slime.generate",
        custom_rollout_log_function_path="rollgym.trainers.slime.log_rollout",
        prompt_data=str(write_rows(tmp_path / "rows.jsonl", [row(quick), row(slow)])),
        **{
            "input_key": "prompt",
            "label_key": "reward_model",
            "apply_chat_template": True,
            "hf_checkpoint": SMOL,
        },
        **{"sglang_router_ip": "127.0.0.1", "sglang_router_port": front.url.rpartition(":")[2]},
        **{"sglang_server_concurrency": 8, "rollout_num_engines": 1, "rollout_global_dataset": True},
        **{
            "rollout_temperature": 0.3,
            "rollout_top_p": 1.0,
            "rollout_top_k": -1,
            "rollout_max_response_len": 120,
        },
        **{"rollout_batch_size": 1, "over_sampling_batch_size": 2, "n_samples_per_prompt": 2},
        **{"partial_rollout": True, "mask_offpolicy_in_partial_rollout": mask_old},
        **{"advantage_estimator": "grpo", "rewards_normalization": True, "grpo_std_normalization": True},
    )
    manager = rollout_manager(args)
    from slime.observability.rollout_metrics import log_rollout_data
    from slime.rollout.sample_hooks import set_current_rollout_id

    def step(number):
        httpx.post(
            f"{sglang.url}/update_weight_version", json={"new_version": str(number)}
        ).raise_for_status()
        set_current_rollout_id(number)
        samples, metrics = manager._get_rollout_data(number)
        log_rollout_data(number, args, samples, metrics, 1.0)
        assert metrics["rollout/rollgym/failed"] == 0
        return samples, manager._convert_samples_to_train_data(samples)

    _, first = step(0)
    [waiting] = manager.data_source.buffer
    begun = [(list(sample.tokens), sample.response_length) for sample in waiting]
    assert {sample.status.value for sample in waiting} == {"aborted"} and all(length for _, length in begun)
    args.over_sampling_batch_size = 1
    resumed, second = step(1)
    for sample, (tokens, length), mask in zip(resumed, begun, second["loss_masks"], strict=True):
        assert sample.tokens[: len(tokens)] == tokens and sample.weight_versions[:2] == ["0", "1"]
        assert mask[: length + 1] == [int(not mask_old)] * length + [1]

    records = list(map(decode, (tmp_path / "run/trajectories.jsonl").read_bytes().splitlines()))
    audit = Audit(smol, load_model(SMOL))
    assert [audit.check(record) for record in records] == [None] * 4 and audit.recomputed == audit.sampled > 0
    trained = [
        pair for data in (first, second) for pair in zip(data["tokens"], data["loss_masks"], strict=True)
    ]
    assert sorted(trained) == sorted((r.prompt_ids + r.response_ids, r.loss_mask) for r in records)
    assert [record.step for record in records] == [0, 0, 1, 1]

    evaluated = {"set": {"rewards": [1.0, 0.0], "samples": resumed}}
    resumed[1].status = type(resumed[1]).Status.FAILED
    assert ours.log_eval(1, args, evaluated, None) is False and evaluated["set"]["rewards"] == [1, 1]
