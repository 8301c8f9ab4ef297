"""TRL's rollout function: plays an episode for each prompt, on the trainer's own model."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rollgym.concurrency.background import block_on, close_in_background
from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Limits, Sampling, Settings
from rollgym.core.task import Task
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.policies.hf.policy import TransformersPolicy
from rollgym.policies.precision import precision_named
from rollgym.rollout.shaping import with_trainers_reward
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.outcome import statistics_of, step_metrics
from rollgym.trainers.player import Player, read_trainer_settings
from rollgym.trainers.step_time import BottleneckLog
from rollgym.trainers.trl.roles import TokenAdvantages, has_several_roles, role_advantages
from rollgym.trainers.trl.rows import TasksByPrompt, to_row
from rollgym.trainers.trl.settings import check_settings
from rollgym.trainers.trl.trainer import extend

_BATCH = 32


def rollout_func(prompts: Sequence[Any], trainer: Any, **settings: Any) -> dict[str, Any]:
    """Play an episode for each of TRL's prompts, sampling from the trainer's own model.

    Pass it as `functools.partial(rollout_func, env=..., options=...)`. The keywords are the settings.
    """
    if not hasattr(trainer, "rollgym"):
        trainer.rollgym = _TrlRollouts(trainer, *read_trainer_settings(settings, "trl"))
    rollouts: _TrlRollouts = trainer.rollgym
    return rollouts.generate(prompts)


class _Played(NamedTuple):
    task: Task
    episode: Trajectory
    group: str


class _Batch:
    """One process's episodes of one call, as rows. It is an `Episodes`.

    `record` writes them. With reward functions of the user's own, that waits until those have run.
    """

    def __init__(
        self, trainer: Any, played: list[_Played], filler: int, record: Callable[[list[_Played]], None]
    ) -> None:
        from accelerate.utils import gather_object

        self._trainer, self._played, self._record = trainer, played, record
        self.rows = [to_row(one.episode, filler) for one in played]
        self.spans = {(*row.prompt, *row.response): spans for row, spans in self.rows if len(spans) > 1}
        self.token_advantages: TokenAdvantages | None = None
        self.statistics = [statistics_of(one.episode, one.group) for one in played]
        #: The statistics of every process's episodes.
        self.of_all: list[dict[str, Any]] = gather_object(self.statistics)
        is_weighted = trainer.reward_weights.tolist() != [1]
        self._has_own_rewards = is_weighted or trainer.reward_funcs != [reward_func]
        if not self._has_own_rewards:
            record(played)

    @property
    def left_out(self) -> list[bool]:
        return [episode["left_out"] or episode["reward"] is None for episode in self.of_all]

    def take_rewards(self, rewards: Sequence[float | None]) -> list[dict[str, Any]]:
        from accelerate.utils import gather_object

        own = _share_of(self._trainer, len(self._played))
        if self._has_own_rewards:
            trained = [
                one._replace(episode=with_trainers_reward(one.episode, reward, "the reward function"))
                for one, reward in zip(self._played, rewards[own], strict=True)
            ]
            self._record(trained)
            self.of_all = gather_object([statistics_of(one.episode, one.group) for one in trained])
        if has_several_roles(self.of_all):
            self.token_advantages = TokenAdvantages(
                self.rows, role_advantages(self.of_all, self._trainer)[own]
            )
        return self.of_all


def _share_of(trainer: Any, rows: int) -> slice:
    """Where this process's rows lie among those of all."""
    first = trainer.accelerator.process_index * rows
    return slice(first, first + rows)


class _TrlRollouts:
    def __init__(self, trainer: Any, spec: EnvSpec, settings: Settings) -> None:
        check_settings(trainer, spec, settings)
        self._trainer, self._calls = trainer, 0
        self._state: object = None
        self._bottlenecks = BottleneckLog()
        model = trainer.accelerator.unwrap_model(trainer.model)
        self._policy = TransformersPolicy(model, batch_size=_BATCH)
        self._policy.precision = precision_named(trainer.accelerator.mixed_precision)
        self._player = Player(
            spec, settings, self._policy, trainer.processing_class, trainer.args.chat_template_kwargs
        )
        block_on(self._player.open())
        # TRL never says that it is done, so the engine closes when the trainer is collected, or at exit.
        weakref.finalize(self, close_in_background, self._player.close)
        self._training = TasksByPrompt.of(spec, trainer.train_dataset)
        self._held_out = TasksByPrompt.of(spec, trainer.eval_dataset)
        extend(trainer, may_restart=self._player.engine.may_restart)

    def generate(self, prompts: Sequence[Any]) -> dict[str, Any]:
        model, training = self._trainer.model, self._trainer.model.training
        model.eval()
        try:
            played = block_on(self._play_all(prompts, training))
        finally:
            model.train(training)
        if self._player.shapes_groups:
            played = self._shaped_in_groups(played)
        batch = _Batch(self._trainer, played, self._player.filler, partial(self._record, training))
        self._trainer.rollgym_batches["train" if training else "eval"] = batch
        if training and self._trainer.accelerator.is_main_process:
            self._bottlenecks.note(batch.of_all)
        rows = [row for row, _ in batch.rows]
        return {
            "prompt_ids": [row.prompt for row in rows],
            "completion_ids": [row.response for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "rollgym": batch.statistics,
        }

    def _shaped_in_groups(self, played: list[_Played]) -> list[_Played]:
        """A group may span processes. The one that has its first episode shapes it for all."""
        from accelerate.utils import gather_object

        groups: defaultdict[str, list[Trajectory]] = defaultdict(list)
        for group, episode in gather_object([(one.group, one.episode) for one in played]):
            groups[group].append(episode)
        ours = [one for one in played if one.episode.sample == 0]
        shaped = block_on(
            gather_or_cancel(self._player.shape_group(one.task, groups[one.group]) for one in ours)
        )
        by_group = dict(gather_object([(one.group, own) for one, own in zip(ours, shaped, strict=True)]))
        return [one._replace(episode=by_group[one.group][one.episode.sample]) for one in played]

    def _record(self, training: bool, played: list[_Played]) -> None:
        step, split = self._trainer.state.global_step, "train" if training else "validation"

        async def record_each() -> None:
            for one in played:
                await self._player.record(one.episode, step=step, group=one.group, split=split)

        block_on(record_each())

    def _find(self, prompt: Any, training: bool) -> Task:
        # `evaluate` can be given the training set.
        for tasks in (self._training, self._held_out) if training else (self._held_out, self._training):
            if (task := tasks.get(prompt)) is not None:
                return task
        raise InputError(f"no row of the trainer's data sets has the prompt {prompt!r:.200}")

    async def _play_all(self, prompts: Sequence[Any], training: bool) -> list[_Played]:
        # Each call of `train` makes a new state, and may replay steps that this process has recorded.
        if self._trainer.state is not self._state:
            self._state = self._trainer.state
            await self._player.begin_launch()
        self._policy.weight_version = str(self._trainer.state.global_step)
        self._calls += 1
        # The prompts come repeated, and a group may span processes.
        first = _share_of(self._trainer, len(prompts)).start
        return await gather_or_cancel(
            self._play(prompt, position, training) for position, prompt in enumerate(prompts, first)
        )

    async def _play(self, prompt: Any, position: int, training: bool) -> _Played:
        trainer, args, player = self._trainer, self._trainer.args, self._player
        step = trainer.state.global_step
        number, sample = divmod(
            position, trainer.num_generations if training else trainer.num_generations_eval
        )
        group = f"{step}-{self._calls}-{number}"
        task = self._find(prompt, training)
        episode = await player.play(
            task,
            sample=sample,
            sampling=Sampling(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k or None),
            limits=Limits(tokens=args.max_completion_length or None),
            seed=derive_seed(args.seed, group),
        )
        return _Played(task, episode, group)


def reward_func(
    rollgym: Sequence[Mapping[str, Any]], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """The rewards to train on. TRL leaves a None, for a failed or masked episode, out of the baseline.

    Your own reward functions may stand beside it or in its place. The record and `rollgym/reward` then hold
    their weighted sum, and `env_reward` the environment's reward. One of them must have a parameter
    `rollgym`, which gets a mapping for each episode. There `reward` is None if the episode failed, and
    `left_out` is true if it was masked. What a function gives for such an episode is not used.
    """
    from accelerate.utils import gather_object

    # Over all processes, since a group may span them and they must all log the same names.
    for name, value in step_metrics(gather_object(list(rollgym))).items():
        log_metric(name, value)
    return [None if episode.get("left_out") else episode["reward"] for episode in rollgym]
