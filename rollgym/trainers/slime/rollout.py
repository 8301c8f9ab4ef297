"""slime's generate function: one of its samples in, and a sample for each of the episode's sequences out."""

import asyncio
import logging
import sys
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Limits, Sampling
from rollgym.core.task import Rendered, Task
from rollgym.data.survey import Survey
from rollgym.envs.spec import MixSpec, Route
from rollgym.errors import InputError
from rollgym.policies.sglang.policy import SGLangPolicy
from rollgym.rollout.distinct import require_group_size
from rollgym.rollout.shaping import with_trainers_reward
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.player import Player, once, read_trainer_settings
from rollgym.trainers.rows import to_task
from rollgym.trainers.slime import samples
from rollgym.trainers.slime.flags import add_log_hooks, check_flags, warn_of_flags
from rollgym.trainers.slime.origins import Origins, SampleOrigin
from rollgym.trainers.slime.rows import KeptColumns
from rollgym.trainers.slime.siblings import Groups, Siblings, WaitingGroups, each_sample
from rollgym.trainers.slime.teacher import Teacher, has_served_teacher, trains_on_teacher_alone

log = logging.getLogger(__name__)

# The engine sets the first five, and the rest shape only the reply's text, which it never reads.
_HANDLED = (
    *("temperature", "top_p", "top_k", "max_new_tokens", "sampling_seed"),
    *("skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens"),
)
#: The thread of slime's fully asynchronous rollout, which logs an exception and carries on.
_FULLY_ASYNC_THREAD = "fully-async-rollout"


async def generate(
    args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool = False
) -> Any:
    """Play one of slime's samples as an episode. Give it as `--custom-generate-function-path`.

    The settings are under `rollgym` in slime's custom config.

    In training, an environment whose episodes may have several sequences gives a list of samples.
    """

    async def begin() -> _SlimeRollouts:
        return _SlimeRollouts(args)

    key = "slime", _router_url(args), repr(getattr(args, "rollgym", None))
    rollouts = await once(key, begin)
    sample = each_sample(sample)[0]  # a partial rollout gives a failed episode's list back
    if threading.current_thread().name == _FULLY_ASYNC_THREAD:
        return await rollouts.generate_or_stop_training(sample, sampling_params)
    return await rollouts.generate(sample, sampling_params, evaluation)


class _SlimeRollouts:
    """What the episodes of one slime job share."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self._groups, self._waiting = Groups(args), WaitingGroups()
        self._returns_lists = False
        self._fatal: Exception | None = None

    async def generate(self, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool) -> Any:
        args = self._args
        player = await once(self, self._open)
        if evaluation:
            origin = self._origins.of_evaluation(sample, sampling_params)
        else:
            origin = self._origins.of_training(sample)
        task = _task(player, args, sample, origin, self._origins.survey)
        origin = origin._replace(group=origin.group or f"eval-{task.id}")
        episode = await self._play(player, task, sample, origin, sampling_params, evaluation)
        if episode.later_sequences and not (evaluation or self._returns_lists):
            raise InputError(
                f"an episode of task {task.label} restarted its context, and slime must know of that from "
                "the start. Have the environment's classmethod `may_restart` return True"
            )
        if not evaluation:
            episode = _with_keyed_reward(args, player.route(task).settings, episode)
        filled = samples.fill(
            sample, episode, args, filler=player.filler, group=origin.group, evaluation=evaluation
        )
        if player.route(task).group_shaping and episode.status != "aborted":
            await self._shape_with_group(player, task, episode, filled, origin, evaluation)
        else:
            await _record(player, episode, origin, evaluation)
        if evaluation or episode.status == "aborted":
            return sample
        if self._teacher:
            for sequence in filled:
                await self._teacher.score(sequence)
        # slime cannot flatten a batch in which only some episodes are lists.
        result = Siblings(filled) if self._returns_lists else sample
        if not trains_on_teacher_alone(args):
            self._groups.add(result, origin.number)
        return result

    async def _shape_with_group(
        self,
        player: Player,
        task: Task,
        episode: Trajectory,
        filled: list[Any],
        origin: SampleOrigin,
        evaluation: bool,
    ) -> None:
        samples.mark_awaiting_group(filled)
        step = _slimes_step() if getattr(self._args, "partial_rollout", False) else None
        if not (members := self._waiting.add(origin.group, origin.group_size, episode, filled, step)):
            return
        if evaluation:  # the next one has groups of the same names
            self._waiting.discard(origin.group)
        shaped = await player.shape_group(task, [one for one, _ in members])
        for one, (_, own) in zip(shaped, members, strict=True):
            samples.fill_outcome(own, one, self._args, group=origin.group, evaluation=evaluation)
        for one in shaped:
            await _record(player, one, origin, evaluation)

    async def generate_or_stop_training(self, sample: Any, sampling_params: Mapping[str, Any]) -> Any:
        """After an error, gives samples that raise it when the training step reads their reward.

        They come back at once, so the step that is waiting for a batch gets one.
        """
        if self._fatal is None:
            try:
                return await self.generate(sample, sampling_params, evaluation=False)
            except Exception as error:
                if self._fatal is None:
                    log.error("training will stop at its next step: %s", error)
                    self._fatal = error
        sample.status, sample.reward = type(sample).Status("failed"), 0.0
        sample.get_reward_value = partial(_raise, self._fatal)
        return Siblings([sample]) if self._returns_lists else sample

    async def _open(self) -> Player:
        args = self._args
        if getattr(args, "rollgym", None) is None:
            raise InputError(
                "no `rollgym` key: pass --custom-config-path a YAML file with rollgym: {env: ...}"
            )
        spec, settings = read_trainer_settings(args.rollgym, "slime")
        require_group_size(spec, getattr(args, "n_samples_per_prompt", 1), "--n-samples-per-prompt")
        replays_routing = getattr(args, "use_rollout_routing_replay", False)
        policy = SGLangPolicy(
            _router_url(args),
            api_key=getattr(args, "sglang_api_key", None),
            patience=settings.patience,
            extra={"return_routed_experts": True} if replays_routing else None,
            router_forwards=True,  # slime builds a router of its own; `fill` checks that the data came
        )
        tokenizer = getattr(_slimes_state(args), "tokenizer", None) or args.hf_checkpoint
        player = Player(spec, settings, policy, tokenizer, getattr(args, "apply_chat_template_kwargs", None))
        check_flags(args, settings, may_restart=player.engine.may_restart)
        if player.shapes_groups and trains_on_teacher_alone(args):
            raise InputError("`group_shape` would have no effect, since only the teacher is trained on")
        add_log_hooks(args)
        warn_of_flags(args, player)
        self._returns_lists = player.engine.may_restart
        self._teacher = Teacher(args, settings.patience) if has_served_teacher(args) else None
        self._origins = await asyncio.to_thread(Origins, args, routed=isinstance(player.engine.spec, MixSpec))
        return await player.open()

    async def _play(
        self,
        player: Player,
        task: Task,
        sample: Any,
        origin: SampleOrigin,
        sampling_params: Mapping[str, Any],
        evaluation: bool,
    ) -> Trajectory:
        args, state = self._args, _slimes_state(self._args)
        context = getattr(args, "eval_max_context_len" if evaluation else "rollout_max_context_len", None)
        # slime's seed for a sample is its number in its group, so a row would draw the same in every epoch.
        seed = sampling_params.get("sampling_seed")
        return await player.play(
            task,
            resume=samples.saved_episode(sample),
            sample=origin.number,
            should_abort=(lambda: bool(state.aborted)) if state else None,
            sampling=_sampling(sampling_params),
            limits=Limits(tokens=sampling_params.get("max_new_tokens") or None, context=context or None),
            key=sample.session_id,
            seed=None if seed is None else derive_seed(seed, origin.group),
            # slime numbers its groups across all steps, so a row that comes back gets a new game.
            group_seed=derive_seed(getattr(args, "rollout_seed", None), origin.group),
        )


def _router_url(args: Any) -> str:
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}"


def _slimes_state(args: Any) -> Any:
    """The singleton that holds the abort flag, if it is slime's own rollout that calls us."""
    module = sys.modules.get("slime.rollout.sglang_rollout")
    return module and module.GenerateState(args)


def _slimes_step() -> int | None:
    """slime tells a generate function nothing of the step, but keeps it for its sample hooks."""
    hooks = sys.modules.get("slime.rollout.sample_hooks")
    # Its distributed workers serve several steps at once, and keep each request's in a context variable.
    own = getattr(hooks, "_task_rollout_id", None)
    step: int | None = own and own.get()
    return getattr(hooks, "_current_rollout_id", None) if step is None else step


def _sampling(parameters: Mapping[str, Any]) -> Sampling:
    top_k = parameters.get("top_k") or -1
    return Sampling(
        temperature=parameters.get("temperature", 1.0),
        top_p=parameters.get("top_p", 1.0),
        top_k=top_k if top_k > 0 else None,
        extra={name: value for name, value in parameters.items() if value and name not in _HANDLED},
    )


def _task(player: Player, args: Any, sample: Any, origin: SampleOrigin, survey: Survey) -> Task:
    if any((getattr(sample, "multimodal_inputs", None) or {}).values()):
        raise InputError("the sample has images or other media, and rollgym plays text only")
    metadata = sample.metadata or {}
    if metadata.get("rm_type"):
        player.warn_once("a row's `rm_type` is not used: the environment grades, and `mix` routes by source")
    # Leave out what changes between an abort and its resume.
    own = {key: value for key, value in metadata.items() if key not in samples.ADDED_METADATA}
    is_rendered = isinstance(sample.prompt, str) and getattr(args, "apply_chat_template", False)
    columns = origin.file.columns if origin.file else KeptColumns.of(args)
    row = columns.as_row(Rendered(sample.prompt) if is_rendered else sample.prompt, sample.label, own)
    source = metadata.get("source_name") or origin.source
    return to_task(player.task_maker, row, source, survey, [origin.file])


def _with_keyed_reward(args: Any, route: Route, episode: Trajectory) -> Trajectory:
    """The episode with the metric that --reward-key trains on, if it names one.

    An environment names its metrics only when it grades, so this cannot be checked earlier.
    """
    key = getattr(args, "reward_key", None)
    if key not in episode.metrics:
        return episode
    if route.shape or route.group_shape:
        raise InputError(
            f"--reward-key {key} would train on that metric, and not on what `shape` gives. "
            "Leave the flag out, and have the `shape` function return the metric"
        )
    return with_trainers_reward(episode, episode.metrics[key], f"--reward-key {key}")


async def _record(player: Player, episode: Trajectory, origin: SampleOrigin, evaluation: bool) -> None:
    if origin.set_name:
        episode = replace(episode, source=f"{origin.set_name}/{episode.source}")
    await player.record(
        episode, step=_slimes_step(), group=origin.group, split="validation" if evaluation else "train"
    )


def _raise(error: Exception, args: Any) -> NoReturn:
    raise error
