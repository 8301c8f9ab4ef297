"""Refuses those of slime's flags that would be ignored or would crash, and says what to use instead."""

import inspect
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from rollgym.core.settings import Settings
from rollgym.data.columns import QUESTION
from rollgym.errors import InputError
from rollgym.trainers.player import Player
from rollgym.trainers.slime.teacher import (
    STOCK_POST_PROCESS,
    STOCK_REWARD,
    has_served_teacher,
    trains_on_teacher_alone,
)

NORMALIZE = "rollgym.trainers.slime.normalize_rewards"
_LOG_HOOKS = {
    "custom_rollout_log_function_path": "rollgym.trainers.slime.log_rollout",
    "custom_eval_rollout_log_function_path": "rollgym.trainers.slime.log_eval",
}
_FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
_OTHER_REWARDS = "Change a reward with rollgym's setting `shape`, or add a reward model with `scorer`"


def check_flags(args: Any, settings: Settings, *, may_restart: bool) -> None:
    """Raises one error with all that is wrong, since every start of slime takes minutes."""
    problems = list(_evaluation_problems(args))
    if _flag(args, "group_rm"):
        problems.append("--group-rm would overwrite the environment's rewards; leave it out")
    if _flag(args, "log_passrate"):
        problems.append("--log-passrate would count a failed episode as wrong; use `rollgym report`")
    if _flag(args, "use_score_centering"):
        problems.append("--use-score-centering needs each token's top log-probs, which rollgym does not give")
    for name, hook in _LOG_HOOKS.items():
        problems += _own_function_problems(args, name, hook)
    if _plays_training(args):
        problems += _baseline_problems(args)
        problems += _reward_problems(args, settings)
        problems += _distillation_problems(args)
        problems += _ignored_when_fully_async(args)
        if may_restart:
            problems += _sequence_problems(args)
    if problems:
        raise InputError(*problems)


def add_log_hooks(args: Any) -> None:
    """slime looks these up each time that it logs. Without them a failed episode is a 0 in its means."""
    for name, hook in _LOG_HOOKS.items():
        setattr(args, name, _flag(args, name) or hook)


def warn_of_flags(args: Any, player: Player) -> None:
    if trains_on_teacher_alone(args):
        player.warn_once(
            f"{STOCK_POST_PROCESS} trains on the teacher alone, and the environment's reward is only logged; "
            f"to train on both, pass {NORMALIZE} in its place"
        )
    adds_to_prompt = player.engine.spec.tools or _flag(args, "input_key") in QUESTION
    if _flag(args, "apply_chat_template") and adds_to_prompt:
        player.warn_once(
            "with --apply-chat-template the environment cannot add its instructions or tools to a prompt; "
            "leave the flag out unless the rows have them already"
        )


def _plays_training(args: Any) -> bool:
    """False if only an evaluation set names a generate function, and slime's own one trains."""
    return getattr(args, "custom_generate_function_path", "unknown") is not None


def _baseline_problems(args: Any) -> Iterator[str]:
    if _flag(args, "custom_convert_samples_to_train_data_path"):  # slime then calls no post-process function
        yield from _own_function_problems(args, "custom_convert_samples_to_train_data_path", NORMALIZE)
    elif not _flag(args, "custom_reward_post_process_path"):
        yield (
            "slime would count a failed or masked episode in its group's baseline. "
            f"Add --custom-reward-post-process-path {NORMALIZE}"
        )
    elif not trains_on_teacher_alone(args):
        yield from _own_function_problems(args, "custom_reward_post_process_path", NORMALIZE)


def _own_function_problems(args: Any, name: str, ours: str) -> Iterator[str]:
    path = _flag(args, name)
    if path and inspect.unwrap(resolve_name(path)) is not resolve_name(ours):
        yield (
            f"{_spelled(name)} {path} would take a failed episode for a graded one. "
            f"Have it call {ours}, and decorate it with @functools.wraps({ours})"
        )


def _reward_problems(args: Any, settings: Settings) -> Iterator[str]:
    if _flag(args, "custom_rm_path") not in (None, STOCK_REWARD):
        yield f"--custom-rm-path would never be called, since the environment grades. {_OTHER_REWARDS}"
    if _flag(args, "rm_type"):
        yield f"--rm-type would never be used, since the environment grades. {_OTHER_REWARDS}"
    if _flag(args, "rm_url") and not has_served_teacher(args):
        yield f"--rm-url is read only with --use-opd --opd-type sglang. {_OTHER_REWARDS}"
    if _flag(args, "log_reward_category") and not _flag(args, "reward_key"):
        yield "--log-reward-category needs a mapping of rewards, so also pass --reward-key reward"
    if settings.constrained_logprobs:
        for name in ("use_tis", "use_rollout_logprobs"):
            if _flag(args, name):
                yield f"{_spelled(name)} needs the model's own log-probs, not constrained ones; leave it out"


def _distillation_problems(args: Any) -> Iterator[str]:
    is_pure = trains_on_teacher_alone(args)
    if not has_served_teacher(args):
        if is_pure or _flag(args, "custom_rm_path") == STOCK_REWARD:
            yield "slime's distillation functions need --use-opd --opd-type sglang"
        return
    if not _flag(args, "rm_url"):
        yield "--opd-type sglang needs --rm-url, the /generate route of the teacher's server"
    if not is_pure:
        return
    for name in ("dynamic_sampling_filter_path", "reward_key"):
        if _flag(args, name):
            yield (
                f"{_spelled(name)} reads a reward, but {STOCK_POST_PROCESS} needs the teacher's reply there. "
                f"Pass --custom-reward-post-process-path {NORMALIZE}, which trains on the reward as well"
            )


def _ignored_when_fully_async(args: Any) -> Iterator[str]:
    if _flag(args, "rollout_function_path") != _FULLY_ASYNC:
        return
    # Later versions of slime call some of these, and its version number does not tell which.
    rollout = sys.modules.get(_FULLY_ASYNC.rpartition(".")[0])
    source = inspect.getsource(rollout) if rollout else ""
    for name in (
        "dynamic_sampling_filter_path",
        "rollout_sample_filter_path",
        "rollout_all_samples_process_path",
    ):
        if _flag(args, name) and name not in source:
            yield (
                f"this slime's fully asynchronous rollout never calls {_spelled(name)}. Use its default "
                "rollout, or mask episodes with rollgym's setting `shape`"
            )


def _sequence_problems(args: Any) -> Iterator[str]:
    since = "This environment's episodes may have several sequences"
    if _flag(args, "use_dynamic_batch_size") is False:
        yield f"{since}, which fixed micro-batches cannot share out. Pass --use-dynamic-batch-size"
    if _flag(args, "custom_rm_path") == STOCK_REWARD:
        yield f"{since}, on which {STOCK_REWARD} fails. Leave --custom-rm-path out: rollgym asks the teacher"
    uses_lists_as_samples = (
        _flag(args, "partial_rollout")
        or _flag(args, "dynamic_sampling_filter_path")
        or _flag(args, "rollout_function_path") == _FULLY_ASYNC
    )
    if _flag(args, "rollout_sample_hook_path") and uses_lists_as_samples:
        yield (
            f"{since}. --rollout-sample-hook-path puts them in a plain list, on which slime's partial "
            "rollout, filters and fully asynchronous rollout fail. Use rollgym's setting `shape` instead"
        )


def _evaluation_problems(args: Any) -> Iterator[str]:
    for dataset in _flag(args, "eval_datasets") or ():
        own_function = _flag(dataset, "custom_generate_function_path")
        if not (own_function.startswith("rollgym.") if own_function else _plays_training(args)):
            continue
        for name in ("apply_chat_template", "apply_chat_template_kwargs", "input_key"):
            if _flag(dataset, name) not in (None, _flag(args, name)):
                yield f"the evaluation set {dataset.name} must have the same {name} as training"
        for name in ("rm_type", "custom_rm_path"):
            # A set inherits --custom-rm-path, which is checked above.
            if _flag(dataset, name) not in (None, _flag(args, name)):
                yield (
                    f"the evaluation set {dataset.name} has a {name}, but the environment grades. "
                    "To grade a set in its own way, route its source with the environment `mix`"
                )


def _flag(args: Any, name: str) -> Any:
    return getattr(args, name, None)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
