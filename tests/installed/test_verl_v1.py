"""verl's V1 manager and workers on a local Ray. Run by `make test-verl-v1`, in a network of its own."""

import time
from types import SimpleNamespace

import pytest

from rollgym import Unavailable
from tests.installed.verl_setup import ROW, Servers, configure
from tests.support import ROOT, read_run
from tests.support.network import loopback_only

pytestmark = pytest.mark.skipif(not loopback_only(), reason="run make test-verl-v1")


def test_v1_workers_store_our_episodes_and_the_hook_reads_them(tiny_model, tmp_path, cli):
    import ray
    import transfer_queue as queue
    from transformers import AutoTokenizer
    from verl.utils import tensordict_utils
    from verl.utils.import_utils import load_class_from_fqn

    overrides = ["actor_rollout_ref.rollout.agent.num_workers=2", "actor_rollout_ref.rollout.n=4"]
    overrides += [
        "transfer_queue.enable=True",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    config = configure(tiny_model, tmp_path, "data.train_batch_size=2", *overrides)
    rollout = config.actor_rollout_ref.rollout
    servers = Servers(AutoTokenizer.from_pretrained(tiny_model), rollout, ("down", "right", "wrong", "wrong"))
    ray.init(
        num_cpus=8,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        runtime_env={"env_vars": {"PYTHONPATH": str(ROOT)}},
    )
    try:
        queue.init(config.transfer_queue)
        manager = load_class_from_fqn(rollout.agent.agent_loop_manager_class).create(
            config=config, llm_client=servers
        )
        columns = {name: [value] * 2 for name, value in ROW.items()} | {"uid": ["a", "b"], "index": [0, 1]}
        manager.generate_sequences(tensordict_utils.get_tensordict(columns, {"global_steps": 5}))
        deadline, tags = time.monotonic() + 300, {}
        while [tags.get(uid, {}).get("status", "running") for uid in "ab"].count("running"):
            assert time.monotonic() < deadline
            time.sleep(1)
            tags = queue.kv_list("train").get("train", {})
        assert [tags.pop(uid)["status"] for uid in "ab"] == ["finished"] * 2
        assert sorted(tag["min_global_steps"] for tag in tags.values()) == [3] * 6 + [4] * 2
        data = queue.kv_batch_get(
            keys=list(tags), partition_id="train", select_fields=["rm_scores", "num_turns"]
        )
        assert sorted(float(row.sum()) for row in data["rm_scores"].unbind()) == [0] * 6 + [1] * 2

        from rollgym.trainers.verl.v1 import v1_metrics

        trainer, batch = (
            SimpleNamespace(config=config),
            SimpleNamespace(keys=list(tags), tags=list(tags.values()), partition_id="train"),
        )
        metrics = v1_metrics(trainer, batch)
        assert (metrics["rollgym/failed"], metrics["rollgym/reward"]) == (0.25, 1 / 3)
        batch.keys, batch.tags = ["padding"], [{"is_padding": True}]
        lost = {"rollgym/failed": 1, "rollgym/reward_low": 0, "rollgym/reward_high": 1}
        assert v1_metrics(trainer, batch) == v1_metrics(trainer, batch) == lost
        with pytest.raises(Unavailable, match="3 steps in a row"):
            v1_metrics(trainer, batch)
    finally:
        ray.shutdown()
    assert [episode["step"] for episode in read_run(tmp_path / "run")] == [5] * 8
    assert cli("audit", tmp_path / "run")[0] == 0
