"""Checks a launch before any model is loaded. One that does not name rollgym is left alone."""

from typing import Any

from rollgym.errors import InputError
from rollgym.trainers.player import Player, read_trainer_settings
from rollgym.trainers.verl.policy import VerlPolicy
from rollgym.trainers.verl.settings import (
    check_group_shape,
    check_settings,
    check_several_sequences,
    is_legacy,
    our_entries,
    setting,
)


def check_launch(config: Any) -> None:
    _check_reward_function(config)
    try:
        entries = our_entries(config)
    except FileNotFoundError:
        return  # It may lie on the cluster's nodes only.
    if not entries:
        return
    if "async_training" in config:
        raise InputError(
            "fully_async_main never loads rollgym's manager, so it would count a failed episode as a reward "
            "of 0. Use main_ppo with trainer.v1.trainer_mode=separate_async"
        )
    check_settings(config, entries)
    players = [player for settings in entries.values() if (player := _player(config, settings))]
    if any(player.engine.may_restart for player in players):
        check_several_sequences(config, v1=not is_legacy(config))
    if any(player.shapes_groups for player in players):
        check_group_shape(v1=not is_legacy(config))


def _player(config: Any, settings: dict[str, Any]) -> Player | None:
    policy = VerlPolicy(None, config.actor_rollout_ref.rollout, "")
    try:
        return Player(*read_trainer_settings(settings, "verl"), policy, None)
    except InputError:
        return None  # The settings may name files that only the workers have. They will check again.


def _check_reward_function(config: Any) -> None:
    path = str(setting(config, "reward.custom_reward_function.path")).replace("/", ".")
    if "rollgym.trainers." in path and setting(config, "reward.reward_manager.name") == "rate_limited":
        raise InputError(
            "the rate_limited reward manager would turn an outage in rollgym's compute_score into a reward "
            "of 0. Add reward.reward_manager.name=naive"
        )
