"""Turns a policy's name into a policy."""

import os
from collections.abc import Sequence

from rollgym.errors import InputError
from rollgym.policies.hf.policy import TransformersPolicy
from rollgym.policies.policy import Policy
from rollgym.policies.script import ScriptPolicy
from rollgym.policies.sglang.policy import PATIENCE, SGLangPolicy


def make_policy(
    name: str | Sequence[str] | Policy,
    *,
    patience: float = PATIENCE,
    device: str | None = None,
    dtype: str = "float32",
) -> Policy:
    """`patience` is for servers; `device` and `dtype` are for `hf:`."""
    if isinstance(name, Policy):
        return name
    if not isinstance(name, str) or name.startswith(("http://", "https://")):
        return SGLangPolicy(name, patience=patience)
    scheme, _, rest = name.partition(":")
    rest = os.path.expanduser(rest)  # noqa: PTH111  (a hub name is not a path)
    if scheme == "hf" and rest:
        return TransformersPolicy(rest, device=device, dtype=dtype)
    if scheme == "script" and rest:
        return ScriptPolicy(rest)
    raise InputError(f"a policy is http://HOST:PORT (SGLang), hf:MODEL or script:FILE, not {name!r}")
