"""Our launch scripts, through slime's whole argument parser."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.installed.slime_setup import CHECKOUT, launch_arguments, needs_slime
from tests.real.processes import PYTHON
from tests.support import trainer_settings

MEGATRON = os.environ.get("MEGATRON_CHECKOUT")
#: For each script, the sizes of its model that slime compares with its flags.
SCRIPTS = {
    "slime/train.sh": {"intermediate_size": 11008, "num_hidden_layers": 36},
    "slime/mix.sh": {"intermediate_size": 11008, "num_hidden_layers": 36},
    "recsys/slime.sh": {"intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 176384},
}
QWEN = {
    "model_type": "qwen2",
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}


@needs_slime
@pytest.mark.skipif(
    not MEGATRON, reason="set MEGATRON_CHECKOUT to the Megatron-LM that slime's Dockerfile builds"
)
def test_every_flag_is_known_and_passes_slimes_and_megatrons_checks(tmp_path):
    runs, save = {}, str(tmp_path / "checkpoints")
    for script, sizes in SCRIPTS.items():
        (model := tmp_path / script).mkdir(parents=True)
        (model / "config.json").write_text(json.dumps(QWEN | sizes))
        places = {"HF_MODEL": str(model), "SAVE": save, "OUT": str(tmp_path), "CATALOG": "items.parquet"}
        runs[script] = launch_arguments(script, tmp_path, **places)
    runs["mistyped"] = [*runs["slime/train.sh"], "--kl-los-type", "k2"]
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("parse_with_slime.py"), sysconfig.get_path("purelib")],
        input=json.dumps(runs),
        env=os.environ | {"PYTHONPATH": f"{CHECKOUT}:{MEGATRON}", "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    parsed = json.loads(done.stdout.splitlines()[-1])
    assert parsed.pop("mistyped")["unknown"] == ["--kl-los-type"]
    for args in parsed.values():
        assert (args["unknown"], args["kl_loss_type"]) == ([], "low_var_kl")
        assert (args["save"], args["save_interval"]) == (save, 50)
    assert [trainer_settings(args["rollgym"])[0].name for args in parsed.values()] == [
        "search-r1",
        "mix",
        "recsys",
    ]
    assert parsed["slime/mix.sh"]["eval_interval"] == 20
