"""A rollout function and a reward function for TRL's GRPOTrainer."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollgym.concurrency.background import block_on, start_in_background
from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.seeds import derive_seed
from rollgym.core.task import GeneratedTask, Task
from rollgym.data.columns import QUESTION, pick
from rollgym.errors import InputError
from rollgym.policies.hf.policy import TransformersPolicy
from rollgym.policies.policy import Sampling
from rollgym.policies.precision import precision_named
from rollgym.rollout.distinct import group_sizes, require_group_size
from rollgym.trainers.config import Config
from rollgym.trainers.outcome import statistics_of, step_metrics, tokens_of
from rollgym.trainers.player import Player
from rollgym.trainers.rows import to_task

__all__ = ["reward_func", "rollout_func"]


def rollout_func(prompts: Sequence[Any], trainer: Any, **settings: Any) -> dict[str, Any]:
    """Pass `functools.partial(rollout_func, env=..., options=...)`. It samples the trainer's model."""
    if not hasattr(trainer, "rollgym"):
        trainer.rollgym = _Rollouts(trainer, Config.parse(settings))
    rollouts: _Rollouts = trainer.rollgym
    training = trainer.model.training
    trainer.model.eval()
    try:
        return block_on(rollouts.play(prompts, training))
    finally:
        trainer.model.train(training)


def reward_func(
    rollgym: Sequence[Mapping[str, Any]], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """The environment's rewards. TRL leaves a None, which marks a failed episode, out of the baseline."""
    from accelerate.utils import gather_object

    # Over all processes, since a group may span them and they must all log the same names.
    for name, value in step_metrics(gather_object(list(rollgym))).items():
        log_metric(name, value)
    return [episode["reward"] for episode in rollgym]


class _Rollouts:
    def __init__(self, trainer: Any, config: Config) -> None:
        for name, why in _UNSUPPORTED.items():
            if getattr(trainer.args, name, None) or getattr(trainer, name, None):
                raise InputError(f"leave `{name}` unset: {why}")
        if trainer.args.repetition_penalty not in (None, 1) or trainer.args.min_p:
            raise InputError("rollgym samples with temperature, top_p and top_k only")
        if len(trainer.reward_funcs) > 1:
            raise InputError(
                "beside a second reward function TRL counts a failed episode as 0; "
                "add that reward in the environment instead"
            )
        deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        if trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3):
            raise InputError(
                "rollgym samples the trainer's own model, so it cannot be sharded by FSDP or ZeRO-3"
            )
        _check_groups(trainer, config)
        self._trainer = trainer
        model = trainer.accelerator.unwrap_model(trainer.model)
        self._policy = TransformersPolicy(model, batch_size=_BATCH)
        self._policy.precision = precision_named(trainer.accelerator.mixed_precision)
        self._player = Player(
            config, self._policy, trainer.processing_class, trainer.args.chat_template_kwargs
        )
        self._tasks = self._index_tasks()
        self._calls = 0
        block_on(self._player.open())
        # TRL never says that it is done, so the engine closes when the trainer is collected.
        weakref.finalize(self, _close_soon, self._player).atexit = False

    async def play(self, prompts: Sequence[Any], training: bool) -> dict[str, Any]:
        trainer, args, player = self._trainer, self._trainer.args, self._player
        step, size = (
            trainer.state.global_step,
            trainer.num_generations if training else trainer.num_generations_eval,
        )
        self._policy.weight_version = str(step)
        self._calls += 1
        sampling = Sampling(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k or None)

        async def play_one(at: int, prompt: Any) -> tuple[Any, dict[str, Any]]:
            if (task := self._tasks.get(repr(prompt))) is None:
                raise InputError(f"no row of the trainer's data sets has the prompt {prompt!r:.200}")
            # The prompts come repeated, and a group may span processes.
            number, sample = divmod(trainer.accelerator.process_index * len(prompts) + at, size)
            group = f"{step}-{self._calls}-{number}"
            seed = derive_seed(args.seed, group)
            limits = player.within(args.max_completion_length)
            episode = await player.play(task, sample=sample, sampling=sampling, limits=limits, seed=seed)
            await player.record(episode, step=step, group=group, split="train" if training else "validation")
            return tokens_of(episode, player.filler), statistics_of(episode, group)

        results = await gather_or_cancel(play_one(at, prompt) for at, prompt in enumerate(prompts))
        return {
            "prompt_ids": [tokens.prompt for tokens, _ in results],
            "completion_ids": [tokens.response for tokens, _ in results],
            "logprobs": [tokens.logprobs for tokens, _ in results],
            "env_mask": [tokens.mask for tokens, _ in results],
            "rollgym": [statistics for _, statistics in results],
        }

    def _index_tasks(self) -> dict[str, Task]:
        """TRL passes on only the prompts, so the other columns are looked up by them."""
        tasks: dict[str, Task] = {}
        for row in self._rows():
            key = repr(row["prompt"])
            if row["prompt"] == pick(row, QUESTION):
                # TRL requires the column; a mere copy of the question is no prompt of the row's own.
                row = {name: value for name, value in row.items() if name != "prompt"}
            task = to_task(self._player.task_maker, row, "trl")
            if _substance(tasks.setdefault(key, task)) != _substance(task):
                raise InputError(
                    f"two rows differ in their answer or other columns, but have the prompt {key:.200}"
                )
        return tasks

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        held_out = self._trainer.eval_dataset
        for dataset in (
            self._trainer.train_dataset,
            *(held_out.values() if isinstance(held_out, dict) else [held_out]),
        ):
            if dataset is not None:
                if not hasattr(dataset, "__len__"):
                    raise InputError(
                        "rollgym looks rows up by their prompt, so a streamed data set will not do"
                    )
                yield from dataset


def _check_groups(trainer: Any, config: Config) -> None:
    """The members of a distinct group share a draw, so one process must play them all."""
    if not any(group_sizes(config.spec).values):
        return
    require_group_size(config.spec, trainer.num_generations, "num_generations")
    args, processes = trainer.args, trainer.accelerator.num_processes
    if args.generation_batch_size // processes % trainer.num_generations:
        raise InputError(
            f"a group of {trainer.num_generations} shares one draw, so it cannot span processes; "
            f"make generation_batch_size a multiple of {processes * trainer.num_generations}"
        )


def _close_soon(player: Player) -> None:
    start_in_background(player.close())


def _substance(task: Task) -> tuple[Any, dict[str, Any]]:
    if isinstance(task, GeneratedTask):
        return task.seed, {}
    return task.answer, {
        name: value for name, value in task.extra.items() if name not in ("index", "extra_info")
    }


_BATCH = 32
_UNSUPPORTED = {
    "use_vllm": "rollgym samples from the trainer's own model",
    "tools": "TRL would ignore the environment's mask; list the tools in the environment",
    "mask_truncated_completions": "TRL takes every episode that ends on a stop tag for truncated",
}
