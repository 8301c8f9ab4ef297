"""The trainer's side, which verl loads as `rollout.agent.agent_loop_manager_class`.

`Manager` is for the V1 trainers, and `LegacyManager` for the legacy one. Naming either makes the trainer
import this module, which registers the `rollgym_grpo` advantage. verl has no hooks for the rest, so
`v1` and `legacy` each wrap a few of its functions.
"""

from importlib import import_module
from typing import Any

from verl.trainer.ppo import core_algos

from rollgym.trainers.verl.advantages import ESTIMATOR, grpo

_MODULES = {"Manager": "v1", "LegacyManager": "legacy"}


def __getattr__(name: str) -> Any:
    # On demand, since each needs parts of verl that the other does not.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__package__}.{_MODULES[name]}"), name)


core_algos.register_adv_est(ESTIMATOR)(grpo)
