"""Multi-turn environments for language models, and rollouts that are exact to the token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from rollgym.core.choices import Choices, DistinctGroup
from rollgym.core.records import Action, Call, Markup, Observation, Reward, Turn
from rollgym.core.secrets.hiding import hide_in_logs
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Message, Rendered, Task
from rollgym.core.transcript import Transcript
from rollgym.envs.agent import AgentEnv, Endpoint
from rollgym.envs.env import Env
from rollgym.envs.spec import BUILT_IN, EnvSpec, make_env
from rollgym.envs.tool_env import ToolEnv
from rollgym.errors import InputError, Refused, RollgymError, ServerError, ToolError, TooLong, Unavailable
from rollgym.tools.tool import Tool, tool

if TYPE_CHECKING:
    from rollgym.analysis.probe.check_env import check_env
    from rollgym.core.settings import Faults, Sampling
    from rollgym.envs.code.env import Code
    from rollgym.envs.math.env import Math
    from rollgym.envs.recsys.env import RecSys
    from rollgym.envs.search_r1.env import SearchR1
    from rollgym.policies.chat.model import ChatModel
    from rollgym.policies.hf.policy import TransformersPolicy
    from rollgym.policies.policy import Generation, Policy, Request
    from rollgym.policies.script import ScriptPolicy
    from rollgym.policies.sglang.policy import SGLangPolicy
    from rollgym.policies.vllm.policy import VLLMPolicy
    from rollgym.rollout.engine import Engine
    from rollgym.rollout.ray.engine import RayEngine
    from rollgym.rollout.sid_tokens import add_sid_tokens
    from rollgym.rollout.trajectory import Trajectory
    from rollgym.runs.run import Run
    from rollgym.scorers.formats import ScorerFormat
    from rollgym.scorers.judge import Judge
    from rollgym.scorers.scorer import Score, Scorer
    from rollgym.tools.mcp.tools import mcp_tools
    from rollgym.tools.python.tool import python_tool
    from rollgym.tools.search.tool import search_tool

__version__ = "0.2.0"
__all__ = [
    "Action",
    "AgentEnv",
    "Call",
    "ChatModel",
    "Choices",
    "Code",
    "Defaults",
    "DistinctGroup",
    "Endpoint",
    "Engine",
    "Env",
    "EnvSpec",
    "Faults",
    "Generation",
    "InputError",
    "Judge",
    "Limits",
    "Markup",
    "Math",
    "Message",
    "Observation",
    "Policy",
    "RayEngine",
    "RecSys",
    "Refused",
    "Rendered",
    "Request",
    "Reward",
    "RollgymError",
    "Run",
    "SGLangPolicy",
    "Sampling",
    "Score",
    "Scorer",
    "ScorerFormat",
    "ScriptPolicy",
    "SearchR1",
    "ServerError",
    "Task",
    "TooLong",
    "Tool",
    "ToolEnv",
    "ToolError",
    "Trajectory",
    "Transcript",
    "TransformersPolicy",
    "Turn",
    "Unavailable",
    "VLLMPolicy",
    "add_sid_tokens",
    "check_env",
    "make_env",
    "mcp_tools",
    "python_tool",
    "search_tool",
    "tool",
]

# These bring in HTTP clients and tokenizers, which would double the time to import.
_LAZY = {
    "ChatModel": "policies.chat.model",
    "Code": "envs.code.env",
    "Engine": "rollout.engine",
    "Faults": "rollout.faults.handling",
    "Generation": "policies.policy",
    "Judge": "scorers.judge",
    "Math": "envs.math.env",
    "Policy": "policies.policy",
    "RayEngine": "rollout.ray.engine",
    "RecSys": "envs.recsys.env",
    "Request": "policies.policy",
    "Run": "runs.run",
    "SGLangPolicy": "policies.sglang.policy",
    "Sampling": "policies.policy",
    "Score": "scorers.scorer",
    "Scorer": "scorers.scorer",
    "ScorerFormat": "scorers.formats",
    "ScriptPolicy": "policies.script",
    "SearchR1": "envs.search_r1.env",
    "Trajectory": "rollout.trajectory",
    "TransformersPolicy": "policies.hf.policy",
    "VLLMPolicy": "policies.vllm.policy",
    "add_sid_tokens": "rollout.sid_tokens",
    "check_env": "analysis.probe.check_env",
    "mcp_tools": "tools.mcp.tools",
    "python_tool": "tools.python.tool",
    "search_tool": "tools.search.tool",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rollgym' has no attribute {name!r}")
    return getattr(import_module(f"rollgym.{_LAZY[name]}"), name)


hide_in_logs()
for _id, _entry_point in BUILT_IN.values():
    if _id is not None:
        gymnasium.register(_id, entry_point=_entry_point)
