"""The manager for verl's V1 trainers. Importing this module wraps the parts of them that must know more."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import transfer_queue
from verl.trainer.ppo.v1 import trainer_base, utils
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils

from rollgym.core.records import MAIN_ROLE
from rollgym.trainers.outcome import rewards_by_role, step_metrics
from rollgym.trainers.step_time import BottleneckLog
from rollgym.trainers.verl.advantages import ESTIMATOR, episode_of, grpo_over_sequences, over_trained_rows
from rollgym.trainers.verl.outputs import KEY, ROLE, SPLIT
from rollgym.trainers.verl.settings import LoopNames
from rollgym.trainers.verl.steps import LostSteps, over_graded_episodes, require_tokens, rows_to_update
from rollgym.trainers.verl.stopping import forget_sent_error, raise_sent_error
from rollgym.trainers.verl.wrapping import around

_LOST = {"reward": None, "failure": "their agent loop raised an error, which its worker logged"}


class Manager(AgentLoopManagerTQ):  # type: ignore[misc]
    """verl's own, which also tells each episode its split, and stops training on a worker's error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loop_names = LoopNames(self.config)
        forget_sent_error()

    def generate_sequences(self, prompts: Any) -> None:
        raise_sent_error()
        validating = tensordict_utils.get(prompts, "validate", False)
        tensordict_utils.assign_non_tensor_data(prompts, SPLIT, "validation" if validating else "train")
        column = tensordict_utils.get(prompts, "agent_name")
        if isinstance(column, str):  # one value for all rows
            column = [column] * len(prompts)
        names = self._loop_names.of_rows(column, len(prompts))
        tensordict_utils.assign_non_tensor_stack(prompts, "agent_name", names)
        super().generate_sequences(prompts)


def v1_metrics(trainer: Any, batch: Any) -> dict[str, float]:
    """The step's metrics. Raises `Unavailable` if steps keep losing their episodes."""
    keys = _real_keys(batch)
    episodes = _episodes(keys, batch.partition_id)
    config = trainer.config
    if config.trainer.v1.trainer_mode == "sync":  # the others replace a group that lost an episode
        expected = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        episodes += [_LOST] * (expected - len(set(map(episode_of, keys))))
    vars(trainer).setdefault("rollgym_lost_steps", LostSteps()).count(episodes)
    vars(trainer).setdefault("rollgym_bottlenecks", BottleneckLog()).note(episodes)
    return step_metrics(episodes)


@around(PPOTrainer, "_compute_metrics")
def _add_step_metrics(compute: Any, trainer: Any, batch: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
    """verl's own means are taken without the failed episodes."""
    metrics.update(v1_metrics(trainer, batch))
    keys = _real_keys(batch)
    rows = zip(keys, _column(keys, batch.partition_id, "extra_fields"), strict=True)
    failed = {key for key, fields in rows if KEY in fields and fields[KEY]["reward"] is None}
    graded = batch.select_keys([key for key in batch.keys if key not in failed]) if failed else batch
    return compute(trainer, graded, metrics, *args, **kwargs)


around(trainer_base, "process_validation_metrics")(over_graded_episodes)
around(utils, "compute_advantage")(over_trained_rows)


@around(ReplayBuffer, "_sync_metadata_from_transfer_queue")
def _stop_on_error(poll: Any, buffer: Any) -> None:
    """Every wait for episodes goes through here, in training and in validation."""
    poll(buffer)
    # Second, so that no group is seen to have failed before its error is.
    raise_sent_error()


@around(ReplayBuffer, "_dapo_filtered_keys")
def _filter_by_episode(filter_groups: Any, buffer: Any, partition_id: str) -> Any:
    """verl would take a failed or masked episode's reward for a difference within its group."""
    if partition_id == "val" or buffer.filter_groups_metric is None:
        return filter_groups(buffer, partition_id)
    # verl keeps a verdict for each group here, and judges only those that have none.
    verdicts = buffer._dapo_classification_cache[partition_id]  # noqa: SLF001
    unjudged = buffer.finished_keys[partition_id] - verdicts.keys()
    keys = [key for key in buffer.partitions[partition_id] if key.split("_")[0] in unjudged]
    groups: defaultdict[str, list[Any]] = defaultdict(list)
    for episode in _episodes(keys, partition_id):
        groups[episode["group"]].append(episode)
    for group, episodes in groups.items():
        verdicts[group] = _shared_reward(episodes, buffer.filter_groups_metric)
    return filter_groups(buffer, partition_id)


def _shared_reward(episodes: Sequence[Any], metric: str) -> float | None:
    """The reward of a flat group, or None for a group that is to be kept."""
    rewards: defaultdict[str, set[float]] = defaultdict(set)
    for episode in (episode for episode in episodes if episode["trained"]):
        for role, reward in rewards_by_role(episode).items():
            name = f"{role}/{metric}" if f"{role}/reward" in episode["values"] else metric
            rewards[role].add(reward if metric == "reward" else episode["values"].get(name, reward))
    if any(len(own) > 1 for own in rewards.values()) or (rewards and len(episodes) == 1):
        return None
    return float(min(map(min, rewards.values()), default=0.0))


@around(PPOTrainer, "_balance_batch")
def _require_tokens(balance: Any, trainer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    trained = _trained(batch)
    if not any(trained):
        require_tokens(trained, _episodes(batch.keys, batch.partition_id))
    return balance(trainer, batch, *args, **kwargs)


@around(trainer_base, "compute_advantage_for_multi_trajectories")
@around(utils, "compute_advantage_for_multi_trajectories")
def _count_episodes_once(
    compute: Any, data: Any, batch_keys: Any, adv_estimator: Any, *args: Any, **kwargs: Any
) -> Any:
    """verl joins an episode's rows only for the estimator that is named `grpo`."""
    if adv_estimator == ESTIMATOR:
        return grpo_over_sequences(data, batch_keys, _roles(batch_keys), kwargs.get("config"))
    return compute(data, batch_keys, adv_estimator, *args, **kwargs)


@around(PPOTrainer, "_update_actor")
def _update_actor(update: Any, trainer: Any, batch: Any, metrics: Any) -> Any:
    model = trainer.config.actor_rollout_ref
    mini_batch = model.actor.ppo_mini_batch_size * model.rollout.n
    update(trainer, _to_update(batch, trainer.actor_rollout_wg, "actor", mini_batch), metrics)
    return batch


@around(PPOTrainer, "_update_critic")
def _update_critic(update: Any, trainer: Any, batch: Any, metrics: Any) -> Any:
    mini_batch = trainer.config.critic.ppo_mini_batch_size * trainer.config.actor_rollout_ref.rollout.n
    update(trainer, _to_update(batch, trainer.critic_wg, "train", mini_batch), metrics)
    return batch


def _to_update(batch: Any, worker_group: Any, role: str, mini_batch: int) -> Any:
    rows = rows_to_update(_trained(batch), worker_group, role, mini_batch)
    return batch if len(rows) == len(batch) else batch.select_keys([batch.keys[row] for row in rows])


@around(PPOTrainer, "_dump_generations")
def _add_dumped_columns(dump: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """V1 dumps a training row without its source, its status or its metrics."""
    columns = kwargs.get("reward_extra_infos_dict", {})
    if list(columns) == ["uid"]:
        keys = columns["uid"]
        rows = [fields.get("reward_extra_info", {}) for fields in _column(keys, "train", "extra_fields")]
        for name in sorted({name for row in rows for name in row} - {"score"}):
            columns[name] = [row.get(name) for row in rows]
        columns["data_source"] = _column(keys, "train", "data_source")
    return dump(trainer, *args, **kwargs)


def _column(keys: Sequence[str], partition_id: str, name: str) -> list[Any]:
    """Empty if the rows have no such field."""
    if not keys:
        return []
    data = transfer_queue.kv_batch_get(
        keys=list(keys), partition_id=partition_id, select_fields=[name, "uid"]
    )
    return list(tensordict_utils.get(data, name, ()))


def _roles(keys: Sequence[str]) -> list[str]:
    """Each training row's. verl fetches none of our fields for the advantages."""
    rows = _column(keys, "train", "extra_fields") or [{}] * len(keys)
    return [(fields or {}).get(ROLE, MAIN_ROLE) for fields in rows]


def _real_keys(batch: Any) -> list[str]:
    return [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]


def _episodes(keys: Sequence[str], partition_id: str) -> list[Any]:
    return [fields[KEY] for fields in _column(keys, partition_id, "extra_fields") if KEY in fields]


def _trained(batch: Any) -> list[bool]:
    """Whether each row counts toward the number of tokens that verl divides the loss by."""
    return [bool(mask.any()) for mask in _column(batch.keys, batch.partition_id, "loss_mask")]
