"""Runs an example's launch script on the CPU, with overrides appended."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support import ROOT

EXAMPLES = ROOT / "examples/verl"
ACTOR, REFERENCE, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "ref", "rollout"))
MANAGER = f"++{ROLLOUT}.agent.agent_loop_manager_class"
MODES = {
    "sync": [],
    "async": ["trainer.v1.trainer_mode=colocate_async"],
    "legacy": ["trainer.use_v1=False", f"{MANAGER}=rollgym.trainers.verl.hooks.LegacyManager"],
}
ON_THE_CPU = [
    "trainer.device=cpu",
    "trainer.n_gpus_per_node=1",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    *(f"{model}.strategy=fsdp2" for model in (ACTOR, REFERENCE)),
    *(f"+{model}.fsdp_config.mixed_precision.param_dtype=fp32" for model in (ACTOR, REFERENCE)),
    f"{REFERENCE}.fsdp_config.model_dtype=fp32",
    # verl's placement groups wait until Ray declares what they ask for.
    "ray_kwargs.ray_init.num_cpus=16",
    "+ray_kwargs.ray_init.num_gpus=1",
    "+ray_kwargs.ray_init.include_dashboard=False",
    "+ray_kwargs.ray_init._node_ip_address=127.0.0.1",
    "+ray_kwargs.ray_init.object_store_memory=300000000",
]
SMALL = [
    "data.train_batch_size=6",
    "data.max_prompt_length=256",
    "data.max_response_length=256",
    "data.dataloader_num_workers=0",
    f"{ACTOR}.ppo_mini_batch_size=6",
    f"{ACTOR}.optim.lr=1e-3",
    f"{ROLLOUT}.n=4",
    f"{ROLLOUT}.agent.num_workers=1",
    "reward.num_workers=0",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    "trainer.total_training_steps=3",
    "trainer.logger=[console,file]",
]


class Launch(NamedTuple):
    status: int
    #: Both streams, as the user's terminal would show them.
    output: str
    #: What verl logged, by step.
    steps: dict[int, dict[str, float]]


def example_loop(name):
    [entry] = yaml.safe_load((EXAMPLES / name).read_text())
    return entry


def launch(script, folder, model, loop, *overrides, seconds=1800):
    """`folder` holds train.parquet and test.parquet, and gets all that the run writes."""
    (folder / "loops.yaml").write_text(yaml.safe_dump([loop]))
    command = [
        EXAMPLES / script,
        f"{ROLLOUT}.agent.agent_loop_config_path={folder}/loops.yaml",
        f"actor_rollout_ref.model.path={model}",
        *ON_THE_CPU,
        *SMALL,
        *overrides,
    ]
    log, metrics = folder / "output.txt", folder / "metrics.jsonl"
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, log.open("w") as output:
        # Without this file, Ray asks the clouds' metadata addresses which cloud it is in.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=_environment(folder, scratch, metrics),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = metrics.read_text().splitlines() if metrics.exists() else []
    return Launch(status, log.read_text(), {line["step"]: line["data"] for line in map(json.loads, lines)})


def _environment(folder, scratch, metrics):
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "HOME": scratch,
        "RAY_TMPDIR": scratch,
        "TRAIN_DATA": str(folder / "train.parquet"),
        "TEST_DATA": str(folder / "test.parquet"),
        "VERL_USE_EXTERNAL_MODULES": "tests.installed.verl_cpu.platform",
        "VERL_FILE_LOGGER_PATH": str(metrics),
        "OMP_NUM_THREADS": "1",
        "TQ_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


def assert_exact_while_the_weights_move(steps):
    """verl's own measures. A sampler that is one update behind is off by far more than the bound."""
    for step in steps:
        assert step["rollout_corr/log_ppl_abs_diff"] < 1e-3
        assert step["training/rollout_probs_diff_max"] < 1e-3
        assert step["actor/grad_norm"] > 0
    # The distance from the first weights.
    assert steps[-1]["actor/kl_loss"] > 1e-3
