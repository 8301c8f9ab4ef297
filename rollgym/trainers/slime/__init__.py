"""Functions for slime's `--custom-…-path` flags."""

from rollgym.trainers.slime.hooks import log_eval, log_rollout, normalize_rewards
from rollgym.trainers.slime.rollout import generate

__all__ = ["generate", "log_eval", "log_rollout", "normalize_rewards"]
