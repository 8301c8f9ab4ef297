"""Turns a policy's name into a policy."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path

from rollgym.errors import InputError
from rollgym.plugins import anchored, load
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.chat.model import ChatModel
from rollgym.policies.hf.policy import TransformersPolicy
from rollgym.policies.policy import Policy
from rollgym.policies.script import ScriptPolicy
from rollgym.policies.served.fleet import PATIENCE
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.policies.vllm.policy import VLLMPolicy


def make_policy(
    name: str | Sequence[str] | Policy | ChatModel,
    *,
    model: str | None = None,
    patience: float = PATIENCE,
    device: str | None = None,
    dtype: str = "float32",
) -> Policy | ChatModel:
    """`model` is for `openai:` and `vllm:`, `patience` for servers, and `device` and `dtype` for `hf:`."""
    scheme, _, rest = name.partition(":") if isinstance(name, str) else ("", "", "")
    if scheme == "openai":
        return ChatModel(rest, model, patience=patience)
    if scheme == "vllm":
        return VLLMPolicy(rest, model, patience=patience)
    if model is not None:
        raise InputError("--model is for the policies openai:URL and vllm:URL")
    if isinstance(name, Policy | ChatModel):
        return name
    if not isinstance(name, str) or name.startswith(("http://", "https://")):
        return SGLangPolicy(name, patience=patience)
    rest = os.path.expanduser(rest)  # noqa: PTH111  (a hub name is not a path)
    if scheme == "hf" and rest:
        return TransformersPolicy(rest, device=device, dtype=dtype)
    if scheme == "script" and rest:
        return ScriptPolicy(rest)
    if name.rpartition(":")[0].endswith(".py"):
        return _load_policy(anchored(name))
    raise InputError(
        "a policy is http://HOST:PORT (SGLang), vllm:URL, openai:URL, hf:MODEL, script:FILE "
        f"or file.py:Class, not {name!r}"
    )


def engines_policy(name: str | Sequence[str] | Policy | ChatModel | ChatClient) -> Policy | ChatClient:
    """What an engine starts and closes. It gets its own client, since others may share a `ChatModel`."""
    policy = name if isinstance(name, ChatClient) else make_policy(name)
    return ChatClient(policy.settings, is_policy=True) if isinstance(policy, ChatModel) else policy


def _load_policy(target: str) -> Policy | ChatModel:
    """A subclass of `Policy` is made without arguments. A policy or a `ChatModel` is taken as it is."""
    policy = load(target, "policy")
    if inspect.isclass(policy) and issubclass(policy, Policy):
        if inspect.isabstract(policy):
            raise InputError(f"{target} needs `async def generate(self, request)`")
        try:
            inspect.signature(policy).bind()
        except TypeError as error:
            raise InputError(
                f"{target} is made without arguments ({error}); name an instance of it"
            ) from None
        policy = policy()
    if isinstance(policy, Policy) and not policy.model:
        policy.model = Path(target).name
    if isinstance(policy, Policy | ChatModel):
        return policy
    raise InputError(f"{target} is not a subclass of rollgym.Policy, a policy or a ChatModel")
