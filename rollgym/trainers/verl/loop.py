"""The agent loop that verl's V1 and legacy workers build for each episode."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Limits, Sampling
from rollgym.core.task import Task
from rollgym.errors import InputError
from rollgym.rollout.distinct import group_sizes, require_group_size
from rollgym.rollout.trajectory import Trajectory, as_failed
from rollgym.runs.describing import choices_of
from rollgym.trainers.player import Player, once, read_trainer_settings
from rollgym.trainers.verl import settings
from rollgym.trainers.verl.groups import with_its_group
from rollgym.trainers.verl.outputs import (
    SAMPLE,
    SPARE,
    SPLIT,
    STEP,
    TrainingPosition,
    outputs_of,
    position_of,
    reward_info,
    statistics_for,
)
from rollgym.trainers.verl.policy import VerlPolicy, context_length
from rollgym.trainers.verl.rows import DataFiles, task_of
from rollgym.trainers.verl.settings import our_entries
from rollgym.trainers.verl.stopping import send_error

_VERLS_ARGUMENTS = ("name", "processor", "hf_model_type", "dataset_cls", "data_config", "tools")
_NOT_THE_TASKS = (
    *("raw_prompt", "index", "uid", "session_id", "global_steps", "priority"),
    *("dummy_tensor", "tools_kwargs", "interaction_kwargs", SPLIT, STEP, SAMPLE),
)


class AgentLoop:
    """The agent loop that plays verl's rows as rollgym episodes.

    Name it as the `_target_` of an entry in verl's agent loop file. The entry's other keys are the settings.

    verl only calls `run`. Its base class is not used, since that builds a tokeniser for each episode.
    """

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **keys: Any) -> None:
        self._config = trainer_config.config
        self._rollout = self._config.actor_rollout_ref.rollout
        self._manager, self._tokenizer, self._name = server_manager, tokenizer, keys.get("name", "")
        self._settings = {name: value for name, value in keys.items() if name not in _VERLS_ARGUMENTS}
        self._key = id(server_manager), repr(self._settings)

    async def run(self, sampling_params: Mapping[str, Any], **row: Any) -> Any:
        """verl's output for the episode, or a list with one for each of its sequences."""
        if SPLIT not in row:
            raise InputError(settings.needs_manager(self._config))
        position = position_of(row)
        try:
            outputs = await self._run(sampling_params, row, position)
        except Exception as error:
            if position.v1:
                await send_error(error)
            raise
        return outputs if len(outputs) > 1 else outputs[0]

    async def _run(
        self, sampling_params: Mapping[str, Any], row: Mapping[str, Any], position: TrainingPosition
    ) -> Any:
        player = await once(self._key, partial(self._open, position))
        columns = {name: value for name, value in row.items() if name not in _NOT_THE_TASKS}
        columns["prompt"] = row["raw_prompt"]
        files = await once((self._key, "files"), self._find_files)
        task = task_of(player.task_maker, columns, files.survey, files.of_split(position.split))
        group = str(row.get("uid", task.id))
        playing = self._play(player, task, group, position, sampling_params)
        if player.route(task).group_shaping:
            size = self._rollout.n if position.split == "train" else self._rollout.val_kwargs.n
            episode = await with_its_group(group, size, playing, partial(player.shape_group, task))
        else:
            episode = await playing
        if episode.later_sequences and not player.engine.may_restart:
            settings.check_several_sequences(self._config, v1=position.v1)
        await _record(player, group, position, episode)
        return outputs_of(
            episode,
            statistics_for(episode, group, self._config.algorithm.adv_estimator),
            reward_info(episode, (*episode.metrics, *player.settings.metrics)),
            filler=player.filler,
            version=position.weight_version,
            blank_experts=_policy(player).experts_row,
            training=position.split == "train",
        )

    async def _play(
        self,
        player: Player,
        task: Task,
        group: str,
        position: TrainingPosition,
        parameters: Mapping[str, Any],
    ) -> Trajectory:
        top_k = parameters.get("top_k") or -1
        sampling = Sampling(
            temperature=parameters["temperature"],
            top_p=parameters["top_p"],
            top_k=top_k if top_k > 0 else None,
        )
        prompt_length, response_length = self._rollout.prompt_length, self._rollout.response_length
        # A later sequence's prompt has no cap of its own, but the whole row must fit.
        context = prompt_length + response_length if player.engine.may_restart else None
        # verl would give all of a server's requests one seed, and so a group one reply, in every epoch.
        is_seeded = self._rollout.get("full_determinism")
        episode = await player.play(
            task,
            sample=position.sample,
            sampling=sampling,
            limits=Limits(tokens=response_length or None, context=context),
            before_stop=partial(_record, player, group, position),
            seed=derive_seed(self._rollout.seed, position.split, position.step) if is_seeded else None,
            # verl gives a row a new uid at each step, so it then gets a new game.
            group_seed=derive_seed(group, str(position.step)),
        )
        if len(episode.prompt) > prompt_length:
            player.warn_once(
                f"episodes whose whole prompt is over data.max_prompt_length={prompt_length} are left out"
            )
            return as_failed(episode, "setup", f"the prompt is over data.max_prompt_length={prompt_length}")
        return episode

    async def _find_files(self) -> DataFiles:
        return DataFiles(self._config.data)

    async def _open(self, position: TrainingPosition) -> Player:
        spec, ours = read_trainer_settings(
            {name: _plain(value) for name, value in self._settings.items()}, "verl"
        )
        warnings = settings.check_settings(self._config, {self._name, *our_entries(self._config)})
        require_group_size(spec, self._rollout.n, "rollout.n")
        if any(group_sizes(spec).values) and not position.v1:
            raise InputError("a distinct group needs trainer.use_v1, which plays a group in one worker")
        model = self._config.actor_rollout_ref.model
        context = self._rollout.max_model_len or await asyncio.to_thread(context_length, model)
        policy = VerlPolicy(self._manager, self._rollout, str(model.path), context)
        template_args = _plain(self._config.data.get("apply_chat_template_kwargs"))
        player = Player(spec, ours, policy, self._tokenizer, template_args)
        player.engine.clients = self._rollout.agent.num_workers
        if player.engine.may_restart:
            settings.check_several_sequences(self._config, v1=position.v1)
        if player.shapes_groups:
            settings.check_group_shape(v1=position.v1)
        for warning in warnings:
            player.warn_once(warning)
        await player.open()
        if choices_of(player.engine):
            try:
                settings.check_constrained_decoding(self._config)
            except InputError:
                await player.close()
                raise
        return player


async def _record(player: Player, group: str, position: TrainingPosition, episode: Trajectory) -> None:
    if position.split != SPARE:
        await player.record(episode, step=position.step, group=group, split=position.split)


def _policy(player: Player) -> VerlPolicy:
    assert isinstance(player.engine.policy, VerlPolicy)
    return player.engine.policy


def _plain(value: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
