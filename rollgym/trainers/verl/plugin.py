"""Checks a launch before Ray starts. verl loads this module, from its `verl.plugins` entry points.

Nothing else of ours runs before the models are loaded, and under `fully_async_main` nothing else may run
at all. A launch whose agent loop file does not name rollgym is left alone.
"""

from typing import Any

from verl.utils import device

from rollgym.errors import InputError
from rollgym.trainers.config import Config
from rollgym.trainers.player import Player
from rollgym.trainers.verl.loop_file import our_entries
from rollgym.trainers.verl.policy import VerlPolicy
from rollgym.trainers.verl.settings import (
    HOOKS,
    MANAGER,
    ROLLOUT,
    check_settings,
    check_several_sequences,
    is_legacy,
    setting,
)
from rollgym.trainers.verl.wrapping import around

_USE_V1 = "main_ppo with trainer.v1.trainer_mode=separate_async"


def check_launch(config: Any) -> None:
    try:
        entries = our_entries(config)
    except FileNotFoundError:
        return  # It may lie on the cluster's nodes only.
    if not entries:
        return
    if "async_training" in config:
        _check_fully_async(config)
    elif config.algorithm.adv_estimator == "rollgym_grpo" and not setting(config, MANAGER):
        raise InputError(f"rollgym_grpo comes with the manager. Set +{MANAGER}={HOOKS}.Manager.")
    check_settings(config, entries)
    if any(_may_restart(config, settings) for settings in entries.values()):
        check_several_sequences(config, v1=not (is_legacy(config) or "async_training" in config))


def _may_restart(config: Any, settings: dict[str, Any]) -> bool:
    policy = VerlPolicy(None, config.actor_rollout_ref.rollout, "")
    try:
        return Player(Config.parse(settings), policy, None).engine.may_restart
    except InputError:
        return False  # The settings may name files that only the workers have. They will check again.


def _check_fully_async(config: Any) -> None:
    if not setting(config, f"{ROLLOUT}.multi_turn.enable"):
        raise InputError(
            "fully_async_main would give every row to verl's single-turn loop, and none to rollgym. "
            f"Use {_USE_V1}, or set {ROLLOUT}.multi_turn.enable=True."
        )
    if setting(config, MANAGER) or config.algorithm.adv_estimator == "rollgym_grpo":
        raise InputError(
            f"fully_async_main never loads {MANAGER}, and so has neither rollgym_grpo nor rollgym's "
            f"metrics. Use {_USE_V1}, or leave out the manager and choose one of verl's estimators."
        )


# Each of verl's entry points hands its configuration to this function first.
@around(device, "auto_set_device")
def _check_first(auto_set_device: Any, config: Any) -> None:
    if hasattr(config, "actor_rollout_ref"):
        check_launch(config)
    auto_set_device(config)
