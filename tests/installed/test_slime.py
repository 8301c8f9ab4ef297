"""slime's own rollout, abort, resume and conversion, over a real SGLang server and router."""

import httpx
import pytest

from rollgym.analysis.audit.checks import Audit
from rollgym.envs.search_r1.prompt import ask
from rollgym.policies.hf.policy import load_model
from rollgym.rollout.trajectory import decode
from rollgym.trainers import slime as ours
from tests.installed.slime_setup import needs_slime, slime_job
from tests.real.processes import router
from tests.support import CORPUS, SMOL

pytestmark = needs_slime


@pytest.fixture(scope="module")
def front(sglang, tmp_path_factory):
    with router(sglang, tmp_path_factory.mktemp("router") / "log") as process:
        yield process


@pytest.mark.parametrize("mask_old", [False, True])
def test_a_partial_rollout_resumes_converts_and_passes_the_audit(sglang, front, smol, tmp_path, mask_old):
    def row(messages):
        return {"prompt": messages, "reward_model": {"ground_truth": {"target": ["Corvane"]}}}

    quick = [{"role": m.role, "content": m.content} for m in ask("What is the capital of Vessany?", 2)]
    slow = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]
    settings = {"env": "search-r1", "options": {"retriever": str(CORPUS), "top_k": 1}, "limits": {"turns": 2}}
    flags = [
        *("--apply-chat-template", "--rollout-temperature", 0.3, "--rollout-max-response-len", 120),
        *("--partial-rollout", "--over-sampling-batch-size", 2, "--n-samples-per-prompt", 2),
        *["--mask-offpolicy-in-partial-rollout"] * mask_old,
    ]
    with slime_job(tmp_path, front.url, settings, [row(quick), row(slow)], *flags) as job:
        args, manager = job.args, job.manager

        def step(number):
            httpx.post(
                f"{sglang.url}/update_weight_version", json={"new_version": str(number)}
            ).raise_for_status()
            data = job.step(number)
            assert job.logged["rollout"][number]["rollout/rollgym/failed"] == 0
            return data

        first = step(0)
        [waiting] = manager.data_source.buffer
        begun = [(list(sample.tokens), sample.response_length) for sample in waiting]
        assert {sample.status.value for sample in waiting} == {"aborted"} and all(
            length for _, length in begun
        )
        args.over_sampling_batch_size = 1
        resumed, second = waiting, step(1)
        for sample, (tokens, length), mask in zip(resumed, begun, second["loss_masks"], strict=True):
            assert sample.tokens[: len(tokens)] == tokens and sample.weight_versions[:2] == ["0", "1"]
            assert mask[: length + 1] == [int(not mask_old)] * length + [1]

    records = list(map(decode, (tmp_path / "run/trajectories.jsonl").read_bytes().splitlines()))
    audit = Audit(smol, load_model(SMOL))
    assert [audit.check(record) for record in records] == [
        None
    ] * 4 and audit.result.recomputed == audit.result.sampled > 0
    trained = [
        pair for data in (first, second) for pair in zip(data["tokens"], data["loss_masks"], strict=True)
    ]
    assert sorted(trained) == sorted((r.prompt_ids + r.response_ids, r.loss_mask) for r in records)
    assert [record.step for record in records] == [0, 0, 1, 1]

    evaluated = {"set": {"rewards": [1.0, 0.0], "samples": resumed}}
    resumed[1].status = type(resumed[1]).Status.FAILED
    assert ours.log_eval(1, args, evaluated, None) is False and evaluated["set"]["rewards"] == [1, 1]
