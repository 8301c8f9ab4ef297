"""Refuses those of TRL's settings that would be ignored or would mislead, and says what to use instead."""

import inspect
from collections.abc import Iterator
from typing import Any

from rollgym.core.settings import Settings
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.rollout.distinct import group_sizes, require_group_size

_OWN_SAMPLER = "rollgym samples from the trainer's own model"
#: For each setting of the trainer or of its GRPOConfig, why it must stay unset.
_UNSUPPORTED = {
    "use_vllm": _OWN_SAMPLER,
    "use_transformers_continuous_batching": f"{_OWN_SAMPLER}, in batches of its own",
    "cache_implementation": f"{_OWN_SAMPLER}, with a cache of its own",
    "generation_kwargs": "rollgym samples with temperature, top_p and top_k only",
    "tools": "TRL would ignore the environment's mask; list the tools in the environment",
    "environment_factories": "rollgym's environment plays the episodes, and `mix` routes rows to several",
    "mask_truncated_completions": (
        "TRL takes every episode that ends on a stop tag for truncated; "
        "give rollout_func shape='mask_truncated'"
    ),
}


def check_settings(trainer: Any, spec: EnvSpec, settings: Settings) -> None:
    if problems := [*_sampling_problems(trainer, settings), *_reward_problems(trainer)]:
        raise InputError(*problems)
    _check_groups(trainer, spec)


def _sampling_problems(trainer: Any, settings: Settings) -> Iterator[str]:
    args = trainer.args
    for name, why in _UNSUPPORTED.items():
        if getattr(args if hasattr(args, name) else trainer, name, None):
            yield f"leave `{name.replace('factories', 'factory')}` unset: {why}"
    if args.repetition_penalty not in (None, 1) or args.min_p:
        yield "rollgym samples with temperature, top_p and top_k only"
    if args.max_tool_calling_iterations is not None:
        yield "leave `max_tool_calling_iterations` unset: give rollout_func limits={'turns': ...}"
    if settings.constrained_logprobs and args.off_policy_mask_threshold is not None:
        yield "leave `off_policy_mask_threshold` unset: it needs the model's own log-probs"
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3):
        yield "rollgym samples the trainer's own model, so it cannot be sharded by FSDP or ZeRO-3"


def _reward_problems(trainer: Any) -> Iterator[str]:
    if not any("rollgym" in inspect.signature(function).parameters for function in trainer.reward_funcs):
        yield (
            "no reward function has a `rollgym` parameter, so none gets the environment's reward "
            "or which episodes failed; pass reward_funcs=rollgym.trainers.trl.reward_func"
        )


def _check_groups(trainer: Any, spec: EnvSpec) -> None:
    """The members of a distinct group share a draw, so one process must play them all."""
    if not any(group_sizes(spec).values):
        return
    require_group_size(spec, trainer.num_generations, "num_generations")
    args, processes = trainer.args, trainer.accelerator.num_processes
    if args.generation_batch_size // processes % trainer.num_generations:
        raise InputError(
            f"a group of {trainer.num_generations} shares one draw, so it cannot span processes; "
            f"make generation_batch_size a multiple of {processes * trainer.num_generations}"
        )
