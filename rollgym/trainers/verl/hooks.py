"""The trainer's side, which verl loads as `rollout.agent.agent_loop_manager_class`.

The managers are verl's own. Naming one here makes the trainer import this module, which registers
the `rollgym_grpo` advantage. verl has no hook for a step's metrics, so the functions that compute
them are wrapped.
"""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from verl.experimental.agent_loop import AgentLoopManager as LegacyManager
from verl.trainer.ppo import core_algos, ray_trainer

from rollgym.errors import Unavailable
from rollgym.rollout.faults.breaker import Breaker
from rollgym.trainers.outcome import group_advantages, step_metrics
from rollgym.trainers.verl.loop import KEY

__all__ = ["LegacyManager"]
_BAD_STEPS = 3


def grpo(token_level_rewards: Any, response_mask: Any, index: Any, config: Any = None, **_: Any) -> Any:
    """verl's GRPO advantage, with the rows that have no token to train left out of each baseline."""
    scores = token_level_rewards.sum(-1).tolist()
    rewards = [score if live else None for score, live in zip(scores, response_mask.any(-1), strict=True)]
    scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    advantages = torch.tensor(group_advantages(rewards, index, scale=scale)).to(token_level_rewards)
    return (advantages[:, None] * response_mask,) * 2


def v1_metrics(trainer: Any, batch: Any) -> dict[str, float]:
    """The V1 worker only logs a loop's exception and pads the batch, so training is stopped here."""
    import transfer_queue

    keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
    fields: Sequence[Any] = []
    if keys:
        data = transfer_queue.kv_batch_get(
            keys=keys, partition_id=batch.partition_id, select_fields=["extra_fields"]
        )
        fields = data.pop("extra_fields").tolist()
    episodes = [extra[KEY] for extra in fields if KEY in extra]
    config, expected = trainer.config, len(batch.keys)
    if config.trainer.v1.trainer_mode == "sync":  # which pads only to a whole mini-batch
        expected = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
    episodes += [{"reward": None}] * (expected - len(keys))
    mostly_lost = sum(episode["reward"] is None for episode in episodes) > expected / 2
    if not hasattr(trainer, "rollgym_breaker"):
        trainer.rollgym_breaker = Breaker(_BAD_STEPS)
    trainer.rollgym_breaker.record(mostly_lost)
    if trainer.rollgym_breaker.tripped:
        raise Unavailable(f"most episodes were lost in {_BAD_STEPS} steps in a row; see the workers' logs")
    return step_metrics(episodes)


def _wrap_legacy() -> None:
    original = ray_trainer.compute_data_metrics

    @wraps(original)
    def compute_data_metrics(batch: Any, *args: Any, **kwargs: Any) -> Any:
        episodes = [episode for episode in batch.non_tensor_batch.get(KEY, ()) if episode]
        return original(batch, *args, **kwargs) | step_metrics(episodes)

    ray_trainer.compute_data_metrics = compute_data_metrics


def _wrap_v1() -> Any:
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    original = PPOTrainer._compute_metrics  # noqa: SLF001  (verl has no public hook)

    @wraps(original)
    def compute_metrics(self: Any, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        metrics.update(v1_metrics(self, batch))
        return original(self, batch, metrics, *args, **kwargs)

    PPOTrainer._compute_metrics = compute_metrics  # noqa: SLF001
    return AgentLoopManagerTQ


def __getattr__(name: str) -> Any:
    # On demand, since V1 needs TransferQueue and the legacy trainer does not.
    if name != "Manager":
        raise AttributeError(name)
    return globals().setdefault(name, _wrap_v1())


core_algos.register_adv_est("rollgym_grpo")(grpo)
_wrap_legacy()
