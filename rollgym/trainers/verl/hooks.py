"""The trainer's side, which verl loads as `rollout.agent.agent_loop_manager_class`.

`Manager` is for the V1 trainers, and `LegacyManager` for the legacy one. Naming either makes the trainer
import this module, which registers the `rollgym_grpo` advantage. verl has no hooks for the rest, so
`v1` and `legacy` each wrap a few of its functions.
"""

from typing import Any

from verl.trainer.ppo import core_algos

from rollgym.trainers.verl.advantages import ESTIMATOR, grpo
from rollgym.trainers.verl.legacy import LegacyManager

__all__ = ["LegacyManager"]


def __getattr__(name: str) -> Any:
    # On demand, since V1 needs TransferQueue and the legacy trainer does not.
    if name not in ("Manager", "v1_metrics"):
        raise AttributeError(name)
    from rollgym.trainers.verl import v1

    return getattr(v1, name)


core_algos.register_adv_est(ESTIMATOR)(grpo)
