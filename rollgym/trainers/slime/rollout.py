"""slime's generate function: one of its samples in, the same sample out."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from rollgym.core.seeds import derive_seed
from rollgym.core.task import Rendered, Task
from rollgym.data.columns import PROMPT, QUESTION
from rollgym.errors import InputError
from rollgym.policies.policy import Sampling
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.rollout.distinct import require_group_size
from rollgym.trainers.config import Config
from rollgym.trainers.player import Player, once
from rollgym.trainers.rows import to_task
from rollgym.trainers.slime import samples

# The engine sets the first five, and the rest shape only the reply's text, which it never reads.
_HANDLED = (
    *("temperature", "top_p", "top_k", "max_new_tokens", "sampling_seed"),
    *("skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens"),
)


async def generate(
    args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool = False
) -> Any:
    """For `--custom-generate-function-path`. The settings are under `rollgym` in slime's custom config."""
    settings = getattr(args, "rollgym", None)
    if settings is None:
        raise InputError("no `rollgym` key: pass --custom-config-path a YAML file with rollgym: {env: ...}")
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
    state = _slimes_state(args)
    player = await once((url, repr(settings)), partial(_open, args, url, state))
    task = _task(player, args, sample)
    group = f"eval-{task.id}" if sample.group_index is None else str(sample.group_index)
    size = getattr(args, "n_samples_per_eval_prompt" if evaluation else "n_samples_per_prompt", 1) or 1
    top_k = sampling_params.get("top_k") or -1
    context = getattr(args, "eval_max_context_len" if evaluation else "rollout_max_context_len", None)
    episode = await player.play(
        task,
        resume=samples.saved_episode(sample),
        sample=(sample.index or 0) % size,
        should_abort=(lambda: bool(state.aborted)) if state else None,
        sampling=Sampling(
            temperature=sampling_params.get("temperature", 1.0),
            top_p=sampling_params.get("top_p", 1.0),
            top_k=top_k if top_k > 0 else None,
            extra={name: value for name, value in sampling_params.items() if value and name not in _HANDLED},
        ),
        limits=player.within(sampling_params.get("max_new_tokens"), context),
        key=sample.session_id,
        seed=sampling_params.get("sampling_seed"),
        # slime numbers its groups across all steps, so a row that comes back gets a new game.
        group_seed=derive_seed(getattr(args, "rollout_seed", None), group),
    )
    samples.fill(sample, episode, args, filler=player.filler, group=group, evaluation=evaluation)
    # slime tells a generate function nothing of the step, but keeps it for its sample hooks.
    step = getattr(sys.modules.get("slime.rollout.sample_hooks"), "_current_rollout_id", None)
    await player.record(episode, step=step, group=group, split="validation" if evaluation else "train")
    return sample


def _slimes_state(args: Any) -> Any:
    """The singleton that holds the abort flag, if it is slime's own rollout that calls us."""
    module = sys.modules.get("slime.rollout.sglang_rollout")
    return module and module.GenerateState(args)


async def _open(args: Any, url: str, state: Any) -> Player:
    config = Config.parse(args.rollgym)
    require_group_size(config.spec, getattr(args, "n_samples_per_prompt", 1), "--n-samples-per-prompt")
    if getattr(args, "group_rm", False):
        raise InputError("--group-rm would overwrite the environment's rewards; leave it out")
    rendered = bool(getattr(args, "apply_chat_template", False))
    for dataset in getattr(args, "eval_datasets", None) or ():
        # A generate function is not told which set a sample is from.
        for name in ("apply_chat_template", "apply_chat_template_kwargs", "input_key"):
            if getattr(dataset, name, None) not in (None, getattr(args, name, None)):
                raise InputError(f"the evaluation set {dataset.name} must have the same {name} as training")
    policy = SGLangPolicy(
        url,
        api_key=getattr(args, "sglang_api_key", None),
        patience=config.patience,
        extra={"return_routed_experts": True} if getattr(args, "use_rollout_routing_replay", False) else None,
        router_forwards=True,  # slime builds a router of its own; `fill` checks that the data came
    )
    tokenizer = getattr(state, "tokenizer", None) or args.hf_checkpoint
    player = Player(config, policy, tokenizer, getattr(args, "apply_chat_template_kwargs", None))
    if not getattr(args, "custom_reward_post_process_path", None):
        player.warn_once(
            "a failed episode will count as a reward of 0 in its group's baseline; pass "
            "--custom-reward-post-process-path rollgym.trainers.slime.normalize_rewards"
        )
    if rendered and (player.engine.spec.tools or getattr(args, "input_key", None) in QUESTION):
        player.warn_once(
            "with --apply-chat-template the environment cannot add its instructions or tools to a prompt; "
            "leave the flag out unless the rows have them already"
        )
    return await player.open()


def _task(player: Player, args: Any, sample: Any) -> Task:
    if any((getattr(sample, "multimodal_inputs", None) or {}).values()):
        raise InputError("the sample has images or other media, and rollgym plays text only")
    metadata = sample.metadata or {}
    # Leave out what changes between an abort and its resume, and what would outrank the prompt.
    row = {k: v for k, v in metadata.items() if k not in (samples.KEY, "start_rollout_id", *PROMPT)}
    if isinstance(sample.prompt, str) and getattr(args, "apply_chat_template", False):
        row["prompt"] = Rendered(sample.prompt)
    else:
        row["question" if getattr(args, "input_key", None) in QUESTION else "prompt"] = sample.prompt
    if sample.label is not None:
        row["reward_model"] = sample.label
    return to_task(player.task_maker, row, metadata.get("source_name") or "slime")
