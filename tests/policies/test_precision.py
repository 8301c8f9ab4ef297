"""What a policy says that it runs in, and how a run records that."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from rollgym import Engine, Run, TransformersPolicy
from rollgym.runs.description import read_description
from rollgym.trainers.verl.policy import VerlPolicy
from tests.policies.test_sglang import connected
from tests.support import TASK, search_env
from tests.support.models import random_model
from tests.support.replay import Replay
from tests.support.sglang import FakeSGLang


@pytest.mark.parametrize(
    ("info", "config", "precision"),
    [
        (
            {"dtype": "float32", "kv_cache_dtype": "auto", "quantization": None},
            {"dtype": "bfloat16"},
            "float32",
        ),
        ({"dtype": "half"}, None, "float16"),
        ({"dtype": "auto"}, {"torch_dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "auto"}, {"text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({"dtype": "auto"}, {"dtype": "float32", "model_type": "llama"}, "float16"),
        ({"dtype": "auto"}, {"dtype": "float32", "model_type": "gemma2"}, "bfloat16"),
        ({"dtype": "auto"}, None, None),
        ({"dtype": "auto"}, {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}, None),
        ({"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}, None, None),
        ({"dtype": "bfloat16", "quantization": "awq"}, None, None),
        ({}, None, None),
    ],
)
async def test_sglangs_precision_follows_its_own_rule(smol, tmp_path, info, config, precision):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    server = FakeSGLang(smol, lambda body: [], **info)
    server.routes["/get_model_info"]["model_path"] = str(tmp_path)
    async with connected(smol, server) as policy:
        assert policy.precision == precision


async def test_a_loaded_model_tells_its_own_precision():
    policy = TransformersPolicy(random_model().to(torch.bfloat16))
    async with Engine(policy, search_env(), tokenizer="bytes"):
        assert policy.precision == "bfloat16"


def test_verls_precision_is_in_its_config():
    assert VerlPolicy(None, {"dtype": "bfloat16"}, "m").precision == "bfloat16"
    assert VerlPolicy(None, {"dtype": "bfloat16", "quantization": "fp8"}, "m").precision is None


@pytest.mark.parametrize(
    ("first", "second", "recorded"),
    [
        ("float32", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "bfloat16"),
        ("float16", None, "float16"),
        (None, "float32", None),
    ],
)
async def test_a_run_goes_on_in_another_precision_and_records_the_coarser(tmp_path, first, second, recorded):
    for n, precision in enumerate((first, second), 1):
        policy = Replay("<answer>Corvane</answer>")
        policy.precision = precision
        await Run.play(Engine(policy, search_env(), tokenizer="bytes"), [TASK], tmp_path, n=n)
    assert Run(tmp_path).summary["episodes"] == 2 and read_description(tmp_path).precision == recorded


def test_a_stored_precision_is_read(cli, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/precision", tmp_path / "run")
    assert read_description(folder).precision == "bfloat16" and "audit passed" in cli("audit", folder)[1]
