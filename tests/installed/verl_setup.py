"""verl's configuration as the example script gives it, and a stand-in for its server manager."""

import os
import pickle
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import verl
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.workers.rollout.replica import TokenOutput

from tests.support import CORPUS, ROOT

REPLIES = {
    "right": ["<think>a</think><search>capital</search>junk", "<answer>Corvane</answer>"],
    "wrong": ["<search>finch</search>", "<answer>no</answer>"],
    "down": [],
}
ROW = {
    "raw_prompt": [{"role": "user", "content": "Where?"}],
    "data_source": "demo",
    "reward_model": {"ground_truth": {"target": ["Corvane"]}},
    "extra_info": {"index": 0},
}


@cache
def example_config():
    """Pickled, since Hydra takes a second to compose it."""
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder) / "python3"
        python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        python.chmod(0o755)
        environment = {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "TRAIN_DATA": "a.parquet",
            "TEST_DATA": "b.parquet",
        }
        arguments = subprocess.check_output([ROOT / "examples/verl/train.sh"], env=environment, text=True)
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return pickle.dumps(compose("ppo_trainer", arguments.splitlines()[2:]))


def configure(model, folder, *overrides):
    [entry] = yaml.safe_load((ROOT / "examples/verl/agent_loops.yaml").read_text())
    entry |= {
        "options": {"retriever": str(CORPUS), "top_k": 1},
        "record": str(folder / "run"),
        "record_share": 1,
    }
    (folder / "loops.yaml").write_text(yaml.safe_dump([entry | {"retries": 0}]))
    ours = [
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={folder}/loops.yaml",
        f"actor_rollout_ref.model.path={model}",
        "+actor_rollout_ref.model.override_config.attn_implementation=eager",
        *("data.max_prompt_length=64", "data.max_response_length=256"),
    ]
    config = pickle.loads(example_config())
    for override in (*ours, *overrides):
        path, _, value = override.partition("=")
        OmegaConf.update(config, path.lstrip("+"), yaml.safe_load(value), force_add=path.startswith("+"))
    return config


class Servers:
    """Gives the episodes the kinds of reply in `order`, in turn, as verl's back end would report them."""

    def __init__(self, tokenizer, rollout, order):
        self.tokenizer, self.order = tokenizer, order
        self.sglang, self.has_tokenizer = rollout.name == "sglang", not rollout.skip_tokenizer_init
        self.scripts, self.requests = {}, []

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        self.requests.append(dict(sampling_params))
        kind = self.order[len(self.scripts) % len(self.order)]
        if not (script := self.scripts.setdefault(request_id, list(REPLIES[kind]))):
            raise ConnectionError("the server is down")
        text, stops = script.pop(0), sampling_params.get("stop", ())
        assert not stops or self.has_tokenizer or not self.sglang, "this would crash SGLang's scheduler"
        end = min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)
        ids = self.tokenizer.encode(text[:end] if end else text + self.tokenizer.eos_token)
        cap = sampling_params.pop("max_tokens")
        return TokenOutput(
            token_ids=ids[:cap],
            log_probs=[-1.0] * len(ids[:cap]),
            stop_reason="completed" if not self.sglang else "length" if len(ids) > cap else "stop",
            extra_fields={"global_steps": 4, "min_global_steps": 3, "max_global_steps": 4},
        )
