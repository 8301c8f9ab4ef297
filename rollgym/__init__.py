"""Multi-turn environments for language models, and rollouts that are exact to the token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from rollgym.core.choices import Choices
from rollgym.core.records import Action, Call, Defaults, Limits, Markup, Observation, Reward, Turn
from rollgym.core.task import Message, Rendered, Task
from rollgym.core.transcript import Transcript
from rollgym.envs.env import Env
from rollgym.envs.spec import BUILT_IN, EnvSpec, make_env
from rollgym.envs.tool_env import ToolEnv
from rollgym.errors import InputError, RollgymError, ServerError, ToolError, Unavailable
from rollgym.tools.tool import Tool, tool

if TYPE_CHECKING:
    from rollgym.analysis.probe.check_env import check_env
    from rollgym.policies.hf.policy import TransformersPolicy
    from rollgym.policies.policy import Generation, Policy, Request, Sampling
    from rollgym.policies.sglang.policy import SGLangPolicy
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.markers import add_sid_tokens
    from rollgym.rollout.ray.engine import RayEngine
    from rollgym.rollout.trajectory import Trajectory
    from rollgym.scorers.formats import ScorerFormat
    from rollgym.scorers.scorer import Score, Scorer
    from rollgym.tools.python.tool import python_tool

__version__ = "0.1.0"
__all__ = [
    "Action",
    "Call",
    "Choices",
    "Defaults",
    "Engine",
    "Env",
    "EnvSpec",
    "Generation",
    "InputError",
    "Limits",
    "Markup",
    "Message",
    "Observation",
    "Policy",
    "RayEngine",
    "Rendered",
    "Request",
    "Reward",
    "RollgymError",
    "SGLangPolicy",
    "Sampling",
    "Score",
    "Scorer",
    "ScorerFormat",
    "ServerError",
    "Task",
    "Tool",
    "ToolEnv",
    "ToolError",
    "Trajectory",
    "Transcript",
    "TransformersPolicy",
    "Turn",
    "Unavailable",
    "add_sid_tokens",
    "check_env",
    "make_env",
    "python_tool",
    "tool",
]

# These bring in HTTP clients and tokenizers, which would double the time to import.
_LAZY = {
    "Engine": "rollout.engine",
    "Generation": "policies.policy",
    "Policy": "policies.policy",
    "RayEngine": "rollout.ray.engine",
    "Request": "policies.policy",
    "SGLangPolicy": "policies.sglang.policy",
    "Sampling": "policies.policy",
    "Score": "scorers.scorer",
    "Scorer": "scorers.scorer",
    "ScorerFormat": "scorers.formats",
    "Trajectory": "rollout.trajectory",
    "TransformersPolicy": "policies.hf.policy",
    "add_sid_tokens": "rollout.markers",
    "check_env": "analysis.probe.check_env",
    "python_tool": "tools.python.tool",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rollgym' has no attribute {name!r}")
    return getattr(import_module(f"rollgym.{_LAZY[name]}"), name)


for _id, _entry_point in BUILT_IN.values():
    gymnasium.register(_id, entry_point=_entry_point)
