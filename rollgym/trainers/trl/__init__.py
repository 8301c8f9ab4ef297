"""A rollout function and a reward function for TRL's GRPOTrainer."""

from rollgym.trainers.trl.rollouts import reward_func, rollout_func

__all__ = ["reward_func", "rollout_func"]
