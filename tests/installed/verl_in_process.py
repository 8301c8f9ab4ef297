"""Runs verl's own trainers, managers and agent loop workers in this process, in a second or so.

Stand-ins take the place of what needs Ray or a model: TransferQueue, the servers and the training workers.
"""

import asyncio
import copy
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import MagicMock

import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
import transfer_queue
import yaml
from tensordict import NonTensorStack, TensorDict
from transformers import AutoTokenizer
from verl.experimental.agent_loop import AgentLoopManager
from verl.trainer.ppo import ray_trainer
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.utils import tensordict_utils, tracking
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.replica import TokenOutput

from tests.installed.verl_cpu.launch import ROLLOUT
from tests.installed.verl_setup import configure

TOLD = "tests.installed.told:Told"


class Queue:
    """TransferQueue's key-value functions, over dictionaries."""

    def __init__(self):
        self.tags, self.rows = defaultdict(dict), defaultdict(lambda: defaultdict(dict))
        self.lock = threading.Lock()

    def kv_batch_put(self, keys, partition_id, fields=None, tags=None):
        with self.lock:
            for name in () if fields is None else fields.keys():
                for key, value in zip(keys, tensordict_utils.get(fields, name), strict=True):
                    self.rows[partition_id][key][name] = value
            for key, tag in zip(keys, tags or [{}] * len(keys), strict=True):
                self.tags[partition_id].setdefault(key, {}).update(tag)
            tags = [self.tags[partition_id][key] for key in keys]
        return transfer_queue.KVBatchMeta(keys=list(keys), tags=tags, partition_id=partition_id)

    def kv_batch_get(self, keys, partition_id, select_fields=None):
        rows = [self.rows[partition_id][key] for key in keys]
        names = [name for name in select_fields or rows[0] if all(name in row for row in rows)]
        return TensorDict({name: _stack([row[name] for row in rows]) for name in names}, len(keys))

    def kv_list(self, partition_id=None):
        with self.lock:
            chosen = [name for name in self.tags if partition_id in (None, name)]
            return {name: {key: dict(tag) for key, tag in self.tags[name].items()} for name in chosen}

    def kv_clear(self, keys, partition_id):
        with self.lock:
            for key in keys:
                self.tags[partition_id].pop(key)
                self.rows[partition_id].pop(key, None)

    async def async_kv_put(self, key, partition_id, tag):
        self.kv_batch_put([key], partition_id, tags=[tag])

    async def async_kv_batch_put(self, **arguments):
        self.kv_batch_put(**arguments)

    def init(self):
        pass


def _stack(values):
    if isinstance(values[0], torch.Tensor):
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)
    return NonTensorStack(*values)


class Teller:
    """A server. A prompt lists one word for each episode of its group, which says that word at every turn."""

    def __init__(self, tokenizer):
        self.tokenizer, self.version = tokenizer, 0
        self.words, self.told = {}, Counter()
        self.context = 4096

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        if len(prompt_ids) >= self.context:
            raise ValueError("the prompt exceeds the model's maximum context length")
        if request_id not in self.words:
            prompt = self.tokenizer.decode(prompt_ids).split("\n")[1].removesuffix(self.tokenizer.eos_token)
            words = prompt.split()
            self.words[request_id] = words[self.told[prompt] % len(words)]
            self.told[prompt] += 1
        if self.words[request_id] == "silent":
            raise ConnectionError("the server is down")
        ids = self.tokenizer.encode(self.words[request_id] + self.tokenizer.eos_token)
        versions = dict.fromkeys(("min_global_steps", "max_global_steps"), self.version)
        return TokenOutput(
            token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="stop", extra_fields=versions
        )

    def update_weights(self, version):
        self.version = version


@dataclass
class Row:
    """What the actor was given to train on."""

    group: str
    text: str
    mask: list[int]
    scores: list[float]
    advantages: list[float]
    fields: dict

    @property
    def advantage(self):
        """The one that all of the row's trained tokens have, or None if it has no such token."""
        [value] = {value for value, kept in zip(self.advantages, self.mask, strict=True) if kept} or [None]
        return value


@dataclass
class Trained:
    #: What verl logged, by step.
    steps: dict[int, dict] = field(default_factory=dict)
    #: The rows of each of the actor's updates, in the order in which they are cut into mini-batches.
    updates: list[list[Row]] = field(default_factory=list)


class Actor:
    """The training workers. Their log-probs are the server's."""

    def __init__(self, queue, tokenizer, trained, ranks):
        self.queue, self.tokenizer, self.trained = queue, tokenizer, trained
        self._dispatch_info, self.ranks = {}, ranks

    def _query_dispatch_info(self, role):
        return list(range(self.ranks))

    def compute_log_prob(self, batch, value=-1.0):
        if isinstance(batch, TensorDict):  # the legacy trainer's
            return tensordict_utils.get_tensordict(self._log_probs(batch, value), {"metrics": {"mfu": 0}})
        rows = self.queue.kv_batch_get(batch.keys, batch.partition_id)
        return self.queue.kv_batch_put(
            batch.keys, batch.partition_id, TensorDict(self._log_probs(rows, value), len(rows))
        )

    def compute_ref_log_prob(self, batch):
        return self.compute_log_prob(batch, -1.5)

    def _log_probs(self, rows, value):
        values = _stack([torch.full((len(ids),), value) for ids in rows["input_ids"].unbind()])
        return {"log_probs": values, "entropy": values}

    def update_actor(self, batch):
        rows = (
            batch
            if isinstance(batch, TensorDict)
            else self.queue.kv_batch_get(batch.keys, batch.partition_id)
        )
        columns = {
            name: tensordict_utils.get(rows, name)
            for name in ("uid", "responses", "response_mask", "rm_scores", "advantages")
        }
        self.trained.updates.append(
            [
                Row(
                    group,
                    self.tokenizer.decode(ids[mask == 1], skip_special_tokens=True),
                    mask.tolist(),
                    scores.tolist(),
                    advantages.tolist(),
                    fields,
                )
                for group, ids, mask, scores, advantages, fields in zip(
                    *columns.values(), self._fields(batch), strict=True
                )
            ]
        )
        return tensordict_utils.get_tensordict({}, {"metrics": {"mfu": [0]}})

    def _fields(self, batch):
        if isinstance(batch, TensorDict):
            return [{}] * len(batch)
        return [dict(self.queue.rows[batch.partition_id][key]) for key in batch.keys]


class Verl:
    """`fit` is verl's, with two agent loop workers. What it did so far stays in `trained` if it raises."""

    def __init__(self, model, folder, monkeypatch):
        self.model, self.folder, self.record = model, folder, folder / "run"
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.queue, self.trained, self.server = Queue(), Trained(), Teller(self.tokenizer)
        self.ranks = 1
        for name in (
            "init",
            "kv_list",
            "kv_clear",
            "kv_batch_get",
            "kv_batch_put",
            "async_kv_put",
            "async_kv_batch_put",
        ):
            monkeypatch.setattr(transfer_queue, name, getattr(self.queue, name))
        monkeypatch.setattr(ray, "get", lambda futures: [future.result() for future in futures])
        monkeypatch.setattr(
            tracking.Tracking, "log", lambda _, data, step: self.trained.steps.update({step: data})
        )

    def make_client(self, config):
        return self.server

    def loop(self, name="rollgym", **settings):
        entry = {"name": name, "_target_": "rollgym.trainers.verl.AgentLoop", "env": TOLD, "retries": 0}
        return entry | {"record": str(self.record), "record_share": 1} | settings

    async def fit(self, rows, *overrides, loops=None, validation=None):
        """A row is a prompt, or a dictionary of its columns. By default there is one step, of all rows."""
        settings = [
            f"data.train_files={self._write('train', rows)}",
            f"data.val_files={self._write('test', validation or rows)}",
            *(f"data.train_batch_size={len(rows)}", "data.shuffle=False", "data.dataloader_num_workers=0"),
            f"actor_rollout_ref.actor.ppo_mini_batch_size={len(rows)}",
            "actor_rollout_ref.actor.use_kl_loss=False",
            *(f"{ROLLOUT}.n=4", f"{ROLLOUT}.agent.num_workers=2"),
            *("trainer.total_training_steps=1", "trainer.save_freq=-1", "trainer.test_freq=-1"),
            *(f"trainer.val_before_train={validation is not None}", "trainer.resume_mode=disable"),
        ]
        config = configure(self.model, self.folder, *settings, *overrides)
        (self.folder / "loops.yaml").write_text(yaml.safe_dump(loops or [self.loop()]))
        fit = self._fit_v1 if config.trainer.use_v1 else self._fit_legacy
        self._event_loop = asyncio.get_running_loop()
        self._workers = []
        try:
            await asyncio.to_thread(fit, config)
        finally:
            await asyncio.gather(
                *(task for worker in self._workers for task in getattr(worker, "background_tasks", ()))
            )
        return self.trained

    def _write(self, name, rows):
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        rows = [
            {"data_source": "told"} | row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
            for row in rows
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        path = self.folder / f"{name}.parquet"
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
        return path

    def _fit_v1(self, config):
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
        trainer._init_tokenizer()
        trainer._init_dataloader()
        trainer._init_dump_executor()
        trainer._load_checkpoint()
        trainer.replay_buffer.poll_interval, trainer.curr_step_profile = 0.01, False
        trainer.distillation_config = MagicMock()
        self._add_stand_ins(trainer)
        trainer.fit(self._manager(config, awaited=False))

    def _fit_legacy(self, config):
        manager = self._manager(config, awaited=True)
        trainer = ray_trainer.RayPPOTrainer(
            config, self.tokenizer, {ray_trainer.Role.ActorRollout: None}, None
        )
        trainer.async_rollout_manager = manager
        self._add_stand_ins(trainer)
        trainer.fit()

    def _add_stand_ins(self, trainer):
        trainer.actor_rollout_wg = Actor(self.queue, self.tokenizer, self.trained, self.ranks)
        trainer.ref_policy_wg, trainer.ref_in_actor = trainer.actor_rollout_wg, False
        trainer.checkpoint_manager = MagicMock(update_weights=self.server.update_weights)
        trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 1)
        trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])

    def _manager(self, config, awaited):
        name = config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
        client = self.make_client(config)
        verls_own = AgentLoopManagerTQ if config.trainer.use_v1 else AgentLoopManager
        manager = (load_class_from_fqn(name) if name else verls_own)(config, client)
        worker_class = manager.agent_loop_workers_class.__ray_actor_class__
        worker = worker_class(config, client, None, [])
        self._workers = [worker, copy.copy(worker)]
        manager.agent_loop_workers = [self._handle(worker, awaited) for worker in self._workers]
        return manager

    def _handle(self, worker, awaited):
        def remote(batch):
            future = asyncio.run_coroutine_threadsafe(worker.generate_sequences(batch), self._event_loop)
            return asyncio.wrap_future(future) if awaited else future

        return SimpleNamespace(generate_sequences=SimpleNamespace(remote=remote))
