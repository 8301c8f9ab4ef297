"""The manager for verl's legacy trainer. Importing this module wraps that trainer's metrics and updates."""

import sys
from collections import Counter
from typing import Any

import numpy as np
import ray
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopManager, AgentLoopWorker
from verl.trainer.ppo import ray_trainer
from verl.utils.ray_utils import auto_await

from rollgym.errors import InputError
from rollgym.trainers.outcome import step_metrics
from rollgym.trainers.step_time import BottleneckLog
from rollgym.trainers.verl.advantages import over_trained_rows
from rollgym.trainers.verl.outputs import KEY, SAMPLE, SPARE, SPLIT, STEP, move_turn_scores
from rollgym.trainers.verl.settings import LoopNames, needs_manager
from rollgym.trainers.verl.steps import LostSteps, over_graded_episodes, require_tokens, rows_to_update
from rollgym.trainers.verl.wrapping import around

_INFO = "rollgym_info"


class LegacyWorker(AgentLoopWorker):  # type: ignore[misc]
    def _postprocess(self, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        """verl wants the same metrics in all rows of all workers, so they travel in one column."""
        for row in inputs:
            row.extra_fields[_INFO] = row.extra_fields.pop("reward_extra_info", {})
            row.extra_fields.setdefault(KEY, None)
        return super()._postprocess(inputs, *args, **kwargs)


class LegacyManager(AgentLoopManager):  # type: ignore[misc]
    """verl's own, which also tells each episode its place, and joins the metrics of its workers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.agent_loop_workers_class = ray.remote(LegacyWorker)
        super().__init__(*args, **kwargs)
        self._loop_names, self._lost_steps = LoopNames(self.config), LostSteps()
        self._bottlenecks = BottleneckLog()
        self._names_seen: set[str] = set()
        self._names: list[str] = []
        self._round: tuple[bool, int] | None = None

    @auto_await  # type: ignore[untyped-decorator]
    async def generate_sequences(self, prompts: Any) -> Any:
        if not isinstance(prompts, DataProto):
            raise InputError(needs_manager(self.config))
        validating, step = prompts.meta_info.get("validate", False), prompts.meta_info.get("global_steps", 0)
        self._add_places(prompts, validating, step)
        output = await super().generate_sequences(prompts)
        self._add_metrics(output, (validating, step))
        _move_turn_scores(output)
        if not validating:
            require_tokens(_trained(output), _episodes(output))
            self._lost_steps.count(_episodes(output))
            self._bottlenecks.note(_episodes(output))
        return output

    def _add_places(self, prompts: Any, validating: bool, step: int) -> None:
        columns, rollout = prompts.non_tensor_batch, self.rollout_config
        split, group_size = ("validation", rollout.val_kwargs.n) if validating else ("train", rollout.n)
        samples, counts = [], Counter[str]()
        for group in columns["uid"]:
            samples.append(counts[group])
            counts[group] += 1
        columns[SAMPLE] = np.array(samples)
        columns[STEP] = np.full(len(prompts), step)
        columns[SPLIT] = np.where(columns[SAMPLE] < group_size, split, SPARE).astype(object)
        names = self._loop_names.of_rows(columns.get("agent_name"), len(prompts))
        columns["agent_name"] = np.array(names, dtype=object)

    def _add_metrics(self, output: Any, current_round: tuple[bool, int]) -> None:
        """A column for each metric, with None for the rows that lack it."""
        rows = output.non_tensor_batch.pop(_INFO)
        self._names_seen.update(name for row in rows for name in row)
        # All the batches of one validation must have the same columns.
        if current_round != self._round:
            self._round, self._names = current_round, sorted(self._names_seen)
        # GDPO trains on these, and would read None as NaN.
        blanks = dict.fromkeys(self.config.algorithm.get("gdpo_reward_keys") or (), 0.0)
        for name in self._names:
            blank = None if current_round[0] else blanks.get(name)
            values = [blank if row.get(name) is None else row[name] for row in rows]
            output.non_tensor_batch[name] = np.array(values)
        # With the group in verl's dumps, a report can tell which task a failed episode belongs to.
        output.meta_info["reward_extra_keys"] = [*self._names, "uid"]


def _move_turn_scores(data: Any) -> None:
    batch = data.batch
    lengths = batch["attention_mask"][:, batch["prompts"].shape[1] :].sum(-1).tolist()
    for row, statistics in enumerate(data.non_tensor_batch[KEY]):
        move_turn_scores(batch["rm_scores"][row], lengths[row] - 1, statistics)


def _episodes(data: Any) -> list[Any]:
    return [episode for episode in data.non_tensor_batch.get(KEY, ()) if episode]


def _trained(data: Any) -> list[bool]:
    return list(data.batch["response_mask"].any(-1).tolist())


def _add_step_metrics(compute_data_metrics: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """verl's own means are taken without the failed episodes."""
    episodes = batch.non_tensor_batch.get(KEY, ())
    failed = {row for row, episode in enumerate(episodes) if episode and episode["reward"] is None}
    graded = batch.select_idxs([row for row in range(len(batch)) if row not in failed]) if failed else batch
    return compute_data_metrics(graded, *args, **kwargs) | step_metrics(_episodes(batch))


@around(ray_trainer.RayPPOTrainer, "_update_actor")
def _update_actor(update: Any, trainer: Any, batch: Any) -> Any:
    model = trainer.config.actor_rollout_ref
    mini_batch = model.actor.ppo_mini_batch_size * model.rollout.n
    return update(trainer, _to_update(batch, trainer.actor_rollout_wg, "actor", mini_batch))


@around(ray_trainer.RayPPOTrainer, "_update_critic")
def _update_critic(update: Any, trainer: Any, batch: Any) -> Any:
    mini_batch = trainer.config.critic.ppo_mini_batch_size * trainer.config.actor_rollout_ref.rollout.n
    return update(trainer, _to_update(batch, trainer.critic_wg, "train", mini_batch))


def _to_update(batch: Any, worker_group: Any, role: str, mini_batch: int) -> Any:
    rows = rows_to_update(_trained(batch), worker_group, role, mini_batch)
    return batch if len(rows) == len(batch) else batch.select_idxs(rows)


around(ray_trainer, "process_validation_metrics")(over_graded_episodes)
# The trainer of one_step_off_policy has its own names for these functions.
for _module in filter(None, (ray_trainer, sys.modules.get("verl.experimental.separation.ray_trainer"))):
    around(_module, "compute_data_metrics")(_add_step_metrics)
    around(_module, "compute_advantage")(over_trained_rows)
