import asyncio
import json
import os
import subprocess
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from rollgym import InputError, TransformersPolicy
from tests.support.models import random_model
from tests.support.recsys import onerec_row, sid, sid_tokenizer, write_catalog
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang
from tests.trainers.test_slime_contract import Sample, generate


@pytest.mark.usefixtures("close_players")
@pytest.mark.parametrize("labelled", [False, True])
async def test_slime_plays_an_onerec_row_without_showing_its_target(tmp_path, labelled):
    tokenizer = sid_tokenizer(write_catalog(tmp_path))
    turns = ["<think>hm</think>junk", sid(1, 2, 9)]
    messages = json.loads(onerec_row()["messages"])
    sample = (
        Sample(messages[:-1], label=sid(1, 2, 3, marked=True)) if labelled else Sample(messages, label=None)
    )
    with serve(FakeSGLang(tokenizer, lambda body: tokenizer.encode([(turns.pop(0), True)]))) as model:
        del model.routes["/get_model_info"]  # which names another tokenizer
        args = SimpleNamespace(
            rollgym={"env": "recsys"},
            hf_checkpoint=tokenizer,
            sglang_router_ip="127.0.0.1",
            sglang_router_port=model.url.rpartition(":")[2],
            n_samples_per_prompt=4,
            advantage_estimator="grpo",
            custom_reward_post_process_path="rollgym.trainers.slime.normalize_rewards",
        )
        sample = await generate(args, sample)
    assert (sample.status.value, sample.reward) == ("completed", pytest.approx(0.6))
    assert sample.loss_mask[-6:] == [1, 0, 0, 1, 1, 1]
    assert "<s_c_3><|sid_end|><|im_end|>\n<|im_start|>assistant\n<think>" in tokenizer.decode(sample.tokens)
    assert sid(1, 2, 3) not in tokenizer.decode(sample.tokens)


def launch_flags(tmp_path):
    """The flags that the launch script hands to slime, and the settings that it writes."""
    (tmp_path / "scripts/models").mkdir(parents=True)
    (tmp_path / "scripts/models/qwen3-1.7B.sh").write_text("MODEL_ARGS=(--vocab-size 151936)")
    (tmp_path / "config.json").write_text('{"vocab_size": 176384}')
    (ray := tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    ray.chmod(0o755)
    paths = dict.fromkeys(("HF_MODEL", "MEGATRON_MODEL", "MEGATRON", "TRAIN_DATA", "OUT"), str(tmp_path))
    own = {"CATALOG": str(write_catalog(tmp_path)), "GROUP": "4", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = Path(__file__).parents[2] / "examples/recsys/slime.sh"
    words = subprocess.check_output([script], cwd=tmp_path, env=paths | own, text=True).splitlines()
    flags = dict(pairwise(words))
    return flags, yaml.safe_load(Path(flags["--custom-config-path"]).read_text())["rollgym"]


@pytest.mark.usefixtures("close_players")
async def test_the_launch_script_plays_an_onerec_row_as_one_group_in_slime(tmp_path, monkeypatch):
    flags, settings = launch_flags(tmp_path)
    assert flags["--vocab-size"] == "176384" and flags["--metadata-key"] not in onerec_row()
    settings["options"]["think_tokens"] = 4
    tokenizer = sid_tokenizer(write_catalog(tmp_path))
    policy = TransformersPolicy(random_model(vocab_size=tokenizer.size))
    monkeypatch.setattr("rollgym.trainers.slime.rollout.SGLangPolicy", lambda *_, **__: policy)
    args = SimpleNamespace(
        rollgym=settings,
        hf_checkpoint=tokenizer,
        sglang_router_ip="127.0.0.1",
        sglang_router_port=1,
        input_key=flags["--input-key"],
        n_samples_per_prompt=8,
        advantage_estimator="grpo",
        custom_reward_post_process_path="rollgym.trainers.slime.normalize_rewards",
    )
    samples = [Sample(onerec_row()[args.input_key], label=None, index=n, group_index=2) for n in range(8, 12)]
    with pytest.raises(InputError, match="--n-samples-per-prompt must be 4, not 8"):
        await generate(args, samples[0])
    args.n_samples_per_prompt = int(flags["--n-samples-per-prompt"])
    group = await asyncio.gather(*(generate(args, sample) for sample in samples))
    assert len({tuple(sample.tokens[:-3]) for sample in group}) == 1
    assert len({tuple(sample.tokens[-3:]) for sample in group}) == 4
    assert [sum(sample.loss_mask) for sample in group] == [3] * 4
    assert sid(1, 2, 3) not in tokenizer.decode(group[0].tokens[:-3])
