"""An agent loop and a reward function for verl. `rollgym.trainers.verl.hooks` has the trainer's side."""

from rollgym.trainers.verl.loop import AgentLoop
from rollgym.trainers.verl.reward import compute_score

__all__ = ["AgentLoop", "compute_score"]
