"""Reads verl's settings, and refuses those that would do nothing, or the wrong thing, with our episodes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from rollgym.errors import InputError

ROLLOUT = "actor_rollout_ref.rollout"
MANAGER = f"{ROLLOUT}.agent.agent_loop_manager_class"
HOOKS = "rollgym.trainers.verl.hooks"
log = logging.getLogger(__name__)
DEFAULT_LOOP = "actor_rollout_ref.rollout.agent.default_agent_loop"


def our_entries(config: Any) -> dict[str, dict[str, Any]]:
    """The settings of each entry whose target is rollgym's loop, by its name."""
    from omegaconf import OmegaConf
    from verl.utils.import_utils import resolve_config_path

    path = OmegaConf.select(config, "actor_rollout_ref.rollout.agent.agent_loop_config_path")
    if not path:
        return {}
    entries = OmegaConf.to_container(OmegaConf.load(resolve_config_path(path)))
    return {
        entry["name"]: {key: value for key, value in entry.items() if key not in ("name", "_target_")}
        for entry in entries
        if str(entry.get("_target_")).startswith("rollgym.")
    }


class LoopNames:
    """Checks each batch's `agent_name` column, which outranks the default loop without a word."""

    def __init__(self, config: Any) -> None:
        self._ours = set(our_entries(config))
        self._default = config.actor_rollout_ref.rollout.agent.default_agent_loop
        self._noted: set[str] = set()

    def of_rows(self, column: Sequence[str | None] | None, rows: int) -> list[str]:
        """Each row's loop. A row has no name if it comes from a file that lacks the column."""
        if column is None and self._ours and self._default not in self._ours:
            raise InputError(
                f"rollgym would play no episode: the rows have no `agent_name`, and verl's default loop is "
                f"{self._default}. Set {DEFAULT_LOOP}={min(self._ours)}."
            )
        names = [name or self._default for name in ([None] * rows if column is None else column)]
        if self._ours:
            for name in sorted(set(names) - self._ours - self._noted):
                self._noted.add(name)
                log.warning("rollgym does not play the rows whose `agent_name` is %s", name)
        return names


class Unread(NamedTuple):
    """Settings that only verl's own loops and reward workers read."""

    #: With the older spellings, which verl 0.9.1 still accepts.
    paths: tuple[str, ...]
    instead: str
    #: The values that ask for nothing, apart from null and false.
    neutral: tuple[Any, ...] = ()


_TURNS = f"{ROLLOUT}.multi_turn"
_UNREAD = (
    Unread(
        ("reward.custom_reward_function.path", "custom_reward_function.path"),
        "Put the function in the environment's `agrade`, or name it under `shape`",
    ),
    Unread(("reward.reward_model.enable", "reward_model.enable"), "Name the model under `scorer`"),
    Unread(
        ("reward.reward_manager.name", "reward_model.reward_manager"),
        "Use `shape` to change the reward",
        # Without its overlong buffer, `dapo` does what `naive` does.
        neutral=("naive", "dapo"),
    ),
    Unread(
        ("reward.reward_manager.module.path", "reward_model.reward_loop_module_path"),
        "Use `shape` to change the reward",
    ),
    Unread(
        ("reward.sandbox_fusion.url", "sandbox_fusion.url"),
        "The `code` environment runs programs in its own sandbox",
    ),
    Unread((f"{_TURNS}.max_assistant_turns", f"{_TURNS}.max_user_turns"), "Set `turns` under `limits`"),
    Unread((f"{_TURNS}.max_tool_response_length",), "Set `observation_tokens` under `limits`", (256,)),
    Unread((f"{_TURNS}.tool_response_truncate_side",), "Shorten the result in the tool", ("middle",)),
    Unread((f"{_TURNS}.format",), "Name the format under `calls`", ("hermes",)),
    Unread((f"{_TURNS}.max_parallel_calls",), "The environment decides how many calls a turn makes", (1,)),
    Unread(
        (f"{_TURNS}.tool_config_path", f"{_TURNS}.function_tool_path"), "List the tools in the environment"
    ),
    Unread((f"{ROLLOUT}.ignore_eos",), "A turn always ends at the end-of-turn token"),
)
#: Where verl's recipes have put DAPO's overlong buffer.
_OVERLONG_BUFFERS = (
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
)


def setting(config: Any, path: str) -> Any:
    """None if the configuration has no such key."""
    from omegaconf import OmegaConf

    return OmegaConf.select(config, path)


def needs_manager(config: Any) -> str:
    return (
        "rollgym's agent loop needs its manager, or verl would count a failed episode as a reward of 0. "
        f"Add ++{MANAGER}={_manager_for(config)}"
    )


def check_settings(config: Any, our_loops: Collection[str]) -> list[str]:
    """Raises `InputError` with every setting that is refused. Returns warnings about the rest."""
    refusals, warnings = list(_conflicts(config)), []
    unread = list(_unread(config))
    if setting(config, DEFAULT_LOOP) in our_loops:
        refusals += unread
    else:
        # Other loops play the rest of the rows, and the settings may be meant for those.
        warnings += unread
    if refusals:
        raise InputError("\n".join(refusals))
    return warnings


def check_several_sequences(config: Any, *, v1: bool) -> None:
    """For an environment that may restart its context, so that an episode is several rows."""
    if not v1:
        problem = (
            "verl's legacy worker takes one row for each episode. Use main_ppo with trainer.use_v1=True."
        )
    elif config.algorithm.adv_estimator != "rollgym_grpo":
        problem = (
            f"the estimator {config.algorithm.adv_estimator} would take each for an episode of its own. "
            "Use algorithm.adv_estimator=rollgym_grpo."
        )
    elif setting(config, "distillation.enabled"):
        problem = "verl asks the teacher about the last one only. Turn off distillation, or the restarts."
    else:
        return
    raise InputError(f"this environment's episodes may have several sequences, and {problem}")


def check_group_shape(*, v1: bool) -> None:
    if not v1:
        raise InputError("`group_shape` needs trainer.use_v1, which plays a group in one worker")


def check_constrained_decoding(config: Any) -> None:
    """The chosen tokens' log-probs come from SGLang's own port, without what verl adds to its requests."""
    model = "actor_rollout_ref.model"
    has_lora = setting(config, f"{model}.lora_rank") or setting(config, f"{model}.lora.rank")
    if has_lora and not setting(config, f"{model}.lora.merge"):
        raise InputError(
            f"constrained decoding would sample without the LoRA adapter. Set {model}.lora.merge=True."
        )
    for name in ("skip_tokenizer_init", "disaggregation.enabled", "enable_rollout_routing_replay"):
        if setting(config, f"{ROLLOUT}.{name}"):
            raise InputError(f"constrained decoding does not work with {ROLLOUT}.{name}. Turn it off.")
    for name in ("rollout_is", "rollout_rs", "bypass_mode"):
        if setting(config, f"algorithm.rollout_correction.{name}"):
            raise InputError(
                f"algorithm.rollout_correction.{name} compares the rollout's log-probs with the trainer's, "
                "but constrained decoding does not draw by the trainer's. Turn it off."
            )


def is_legacy(config: Any) -> bool:
    """one_step_off_policy, which alone has a `rollout` at the top, is built on the legacy trainer."""
    return not config.trainer.use_v1 or "rollout" in config


def _manager_for(config: Any) -> str:
    return f"{HOOKS}.LegacyManager" if is_legacy(config) else f"{HOOKS}.Manager"


def _has_manager(config: Any) -> bool:
    """Whether it names the manager for its trainer, or a subclass."""
    from verl.utils.import_utils import load_class_from_fqn

    named, ours = setting(config, MANAGER), _manager_for(config)
    return bool(named) and (named == ours or issubclass(*map(load_class_from_fqn, (named, ours))))


def _conflicts(config: Any) -> Iterator[str]:
    if not _has_manager(config):
        yield needs_manager(config)
    yield from _estimator_conflicts(config)
    if setting(config, "algorithm.filter_groups.enable"):
        yield from _filter_conflicts(config)
    reward_model = config.reward.reward_model
    if reward_model.enable and not reward_model.enable_resource_pool and not is_legacy(config):
        yield "a colocated reward.reward_model would overwrite rollgym's rewards. Name it under `scorer`."


def _estimator_conflicts(config: Any) -> Iterator[str]:
    estimator = config.algorithm.adv_estimator
    if estimator == "rollgym_grpo" and setting(config, f"{ROLLOUT}.n") < 2:
        yield "rollgym_grpo compares a group's episodes, so rollout.n must be at least 2"
    if estimator in ("grpo", "grpo_vectorized", "remax"):
        yield (
            f"with {estimator}, a failed episode would count as a reward of 0 in a baseline. "
            "Add algorithm.adv_estimator=rollgym_grpo"
        )
    if estimator == "gae" and setting(config, "algorithm.use_pf_ppo"):
        yield "PF-PPO would draw a failed episode for its reward of 0. Add algorithm.use_pf_ppo=False"


def _filter_conflicts(config: Any) -> Iterator[str]:
    metric = config.algorithm.filter_groups.get("metric")
    if metric not in ("reward", "env_reward"):
        yield "algorithm.filter_groups.metric must be `reward`, or `env_reward` for the reward before shaping"
    if is_legacy(config):
        yield "verl's legacy trainer never reads algorithm.filter_groups. Use trainer.use_v1=True."


def _unread(config: Any) -> Iterator[str]:
    for unread in _UNREAD:
        for path in unread.paths:
            if (value := setting(config, path)) and value not in unread.neutral:
                yield f"{path}={value} does nothing for rollgym's episodes. {unread.instead}."
    for path in _OVERLONG_BUFFERS:
        if setting(config, f"{path}.enable"):
            yield (
                f"{path} does nothing for rollgym's episodes. "
                f"Put this in the agent loop file: shape: {_overlong_penalty(config, path)}"
            )


def _overlong_penalty(config: Any, path: str) -> str:
    """The `shape` that does what the buffer at `path` asks for."""
    parent, buffer = path.rpartition(".")[0], setting(config, path)
    limit = setting(config, f"{parent}.max_resp_len") or config.data.max_response_length
    factor = buffer.get("penalty_factor", 1)
    arguments = f"limit={limit}, buffer={buffer.get('len')}" + ("" if factor == 1 else f", penalty={factor}")
    return f"overlong_penalty({arguments})"
