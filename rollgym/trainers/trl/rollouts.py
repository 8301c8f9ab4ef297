"""TRL's rollout function: plays an episode for each prompt, on the trainer's own model."""

import weakref
from collections.abc import Callable, Mapping, Sequence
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
from rollgym.trainers.outcome import Tokens, statistics_of, step_metrics
from rollgym.trainers.player import Player, read_trainer_settings
from rollgym.trainers.trl.rows import Span, TasksByPrompt, to_row
from rollgym.trainers.trl.settings import check_settings
from rollgym.trainers.trl.trainer import Batches, extend

_BATCH = 32


def rollout_func(prompts: Sequence[Any], trainer: Any, **settings: Any) -> dict[str, Any]:
    """Play an episode for each of TRL's prompts, sampling from the trainer's own model.

    Pass it as `functools.partial(rollout_func, env=..., options=...)`.
    """
    if not hasattr(trainer, "rollgym"):
        trainer.rollgym = _TrlRollouts(trainer, *read_trainer_settings(settings, "trl"))
    rollouts: _TrlRollouts = trainer.rollgym
    return rollouts.generate(prompts)


class _Played(NamedTuple):
    row: Tokens
    spans: list[Span]
    statistics: dict[str, Any]


class _TrlRollouts:
    def __init__(self, trainer: Any, spec: EnvSpec, settings: Settings) -> None:
        check_settings(trainer, spec, settings)
        self._trainer, self._batches, self._calls = trainer, Batches(), 0
        self._state: object = None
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
        extend(trainer, self._batches, may_restart=self._player.engine.may_restart)

    def generate(self, prompts: Sequence[Any]) -> dict[str, Any]:
        from accelerate.utils import gather_object

        model, training = self._trainer.model, self._trainer.model.training
        model.eval()
        try:
            played = block_on(self._play_all(prompts, training))
        finally:
            model.train(training)
        rows, statistics = [each.row for each in played], [each.statistics for each in played]
        split = {(*row.prompt, *row.response): spans for row, spans, _ in played if len(spans) > 1}
        self._batches.add("train" if training else "eval", split, gather_object(statistics))
        return {
            "prompt_ids": [row.prompt for row in rows],
            "completion_ids": [row.response for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "rollgym": statistics,
        }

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
        first = self._trainer.accelerator.process_index * len(prompts)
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
        episode = await player.play(
            self._find(prompt, training),
            sample=sample,
            sampling=Sampling(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k or None),
            limits=Limits(tokens=args.max_completion_length or None),
            seed=derive_seed(args.seed, group),
        )
        await player.record(episode, step=step, group=group, split="train" if training else "validation")
        return _Played(*to_row(episode, player.filler), statistics_of(episode, group))


def reward_func(
    rollgym: Sequence[Mapping[str, Any]], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """The rewards to train on. TRL leaves a None, for a failed or masked episode, out of the baseline."""
    from accelerate.utils import gather_object

    # Over all processes, since a group may span them and they must all log the same names.
    for name, value in step_metrics(gather_object(list(rollgym))).items():
        log_metric(name, value)
    return [None if episode.get("left_out") else episode["reward"] for episode in rollgym]
