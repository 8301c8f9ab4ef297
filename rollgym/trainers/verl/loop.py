"""The agent loop that verl's V1 and legacy workers build for each episode."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rollgym.core.seeds import derive_seed
from rollgym.errors import InputError
from rollgym.policies.policy import Sampling
from rollgym.rollout.distinct import require_group_size
from rollgym.rollout.trajectory import Trajectory, as_failed
from rollgym.trainers.config import Config
from rollgym.trainers.outcome import statistics_of, tokens_of
from rollgym.trainers.player import Player, once
from rollgym.trainers.rows import to_task
from rollgym.trainers.verl.metric_names import MetricNames
from rollgym.trainers.verl.policy import VerlPolicy

#: Ours, in an output's `extra_fields`.
KEY = "rollgym"
_VERLS_ARGUMENTS = ("name", "processor", "hf_model_type", "dataset_cls", "data_config", "tools")
_VERLS_COLUMNS = (
    *("raw_prompt", "index", "uid", "session_id", "global_steps", "priority"),
    *("dummy_tensor", "tools_kwargs", "interaction_kwargs"),
)


class AgentLoop:
    """The `_target_` of an entry in verl's agent loop file. The entry's other keys are the settings.

    verl only calls `run`. Its base class is not used, since that builds a tokeniser for each episode.
    """

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **keys: Any) -> None:
        self._config = trainer_config.config
        self._rollout = self._config.actor_rollout_ref.rollout
        self._manager, self._tokenizer = server_manager, tokenizer
        self._settings = {name: value for name, value in keys.items() if name not in _VERLS_ARGUMENTS}

    async def run(self, sampling_params: Mapping[str, Any], **row: Any) -> Any:
        key = id(self._manager), repr(self._settings)
        player = await once(key, self._open)
        names = await once((key, "metrics"), partial(_metric_names, player))
        columns = {name: value for name, value in row.items() if name not in _VERLS_COLUMNS}
        columns = {**(row.get("extra_info") or {}), **columns, "prompt": row["raw_prompt"]}
        task = to_task(player.task_maker, columns, "verl")
        if player.route(task).groups and "session_id" not in row:
            raise InputError("a distinct group needs trainer.use_v1, which numbers a group's members")
        await names.learn_from(task)
        top_k = sampling_params.get("top_k") or -1
        sampling = Sampling(
            temperature=sampling_params["temperature"],
            top_p=sampling_params["top_p"],
            top_k=top_k if top_k > 0 else None,
        )
        group = str(row.get("uid", task.id))
        episode = await player.play(
            task,
            sample=int(row.get("session_id", 0)),
            sampling=sampling,
            limits=player.within(self._rollout.response_length),
            # verl gives a row a new uid at each step, so it then gets a new game.
            group_seed=derive_seed(group, str(row.get("global_steps"))),
        )
        if len(episode.prompt) > (limit := self._rollout.prompt_length):
            player.warn_once(
                f"episodes whose whole prompt is over data.max_prompt_length={limit} are left out"
            )
            episode = as_failed(episode, f"the prompt is over {limit} tokens")
        output = _output(episode, player, group, await names.get(), row.get("global_steps"))
        step = (
            output.extra_fields["max_global_steps"]
            if row.get("global_steps") is None
            else row["global_steps"]
        )
        await player.record(episode, step=int(step), group=group, split=self._split(sampling_params, row))
        return output

    async def _open(self) -> Player:
        from omegaconf import OmegaConf

        def plain(value: Any) -> Any:
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

        config = Config.parse({name: plain(value) for name, value in self._settings.items()})
        require_group_size(config.spec, self._rollout.n, "rollout.n")
        algorithm = self._config.algorithm
        if algorithm.adv_estimator == "rollgym_grpo" and self._rollout.n < 2:
            raise InputError("rollgym_grpo compares a group's episodes, so rollout.n must be at least 2")
        filtering = algorithm.get("filter_groups") or {}
        if filtering.get("enable") and filtering.get("metric") != "reward":
            raise InputError("algorithm.filter_groups.metric must be `reward`: a failed episode has no other")
        policy = VerlPolicy(self._manager, self._rollout, str(self._config.actor_rollout_ref.model.path))
        player = Player(
            config, policy, self._tokenizer, plain(self._config.data.get("apply_chat_template_kwargs"))
        )
        if algorithm.adv_estimator == "grpo":
            player.warn_once(
                "a failed episode will count as a reward of 0 in its group's baseline; "
                "use algorithm.adv_estimator=rollgym_grpo with rollgym.trainers.verl.hooks"
            )
        return await player.open()

    def _split(self, parameters: Mapping[str, Any], row: Mapping[str, Any]) -> str:
        """verl does not tell a loop that it is validating, but validation has its own sampling settings."""
        names = ("temperature", "top_p", "top_k")
        training, validation = (
            all(parameters.get(name) == settings[name] for name in names)
            for settings in (self._rollout, self._rollout.val_kwargs)
        )
        if training == validation:
            training = (row.get("extra_info") or {}).get("split", "train") == "train"
        return "train" if training else "validation"


async def _metric_names(player: Player) -> MetricNames:
    return MetricNames(player)


def _output(episode: Trajectory, player: Player, group: str, names: tuple[str, ...], step: Any) -> Any:
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    tokens = tokens_of(episode, player.filler)
    failed = episode.reward is None
    turns = [] if failed else [segment for segment in episode.segments if segment.origin == "policy"]
    statistics = statistics_of(episode, group)
    if unlisted := sorted(episode.metrics.keys() - set(names)):
        player.warn_once(f"to see {', '.join(unlisted)} in verl's validation, list them under `metrics`")
    info = {name: None if failed else statistics["values"].get(name) for name in ("truncated", *names)}
    # The V1 trainer casts these to integers, even for an episode that never generated.
    steps = [n for turn in turns for n in turn.meta["steps"]] or [int(step or 0)]
    return AgentLoopOutput(
        prompt_ids=tokens.prompt,
        response_ids=tokens.response,
        response_mask=tokens.mask,
        response_logprobs=tokens.logprobs,
        routed_experts=_experts(turns, len(tokens.prompt + tokens.response) - 1, player),
        reward_score=episode.reward or 0.0,
        num_turns=len(episode.segments) + 1,
        metrics={
            "generate_sequences": sum(turn.seconds for turn in turns),
            "tool_calls": statistics["values"]["tool_seconds"],
            "num_preempted": sum(turn.meta["num_preempted"] or 0 for turn in turns),
        },
        extra_fields={
            "reward_extra_info": info | {"score": episode.reward, "failed": float(failed)},
            "min_global_steps": min(steps),
            "max_global_steps": max(steps),
            KEY: statistics,
        },
    )


def _experts(turns: list[Any], rows: int, player: Player) -> Any:
    policy = player.engine.policy
    assert isinstance(policy, VerlPolicy)
    if turns and (experts := turns[-1].meta["routed_experts"]) is not None:
        return experts[:rows]
    # With routing replay every row needs the field, a masked one too.
    return policy.experts_row
