"""Plays one planned episode, and makes a trajectory of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.core.records import Action
from rollgym.core.task import gold_text, valid_text
from rollgym.envs.env import Env
from rollgym.envs.episode.loop import Graded, Interruption, play
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session
from rollgym.errors import InputError
from rollgym.rollout.context.chat import ChatApi, ChatContext
from rollgym.rollout.context.compaction import STRATEGIES
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model, TokenContext
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import EpisodeSequence
from rollgym.rollout.trajectory import Checkpoint, RewardParts, Trajectory, with_sequences
from rollgym.rollout.transcripts import question_of


class Paused(NamedTuple):
    """An episode that waits between two steps. Without a checkpoint it cannot go on."""

    episode: Trajectory


async def play_episode(
    model: Model | ChatApi, pool: Pool[Env], plan: EpisodePlan, resume: Trajectory | None
) -> Trajectory | Paused:
    """Play an episode until it ends, is aborted or pauses.

    `resume` goes on from its checkpoint. Without one, the episode starts over. An outage is raised.
    """
    saved, sequence = resume.checkpoint if resume else None, None
    if resume is not None and saved is not None:
        if saved.tokenizer != model.fingerprint:
            raise InputError(f"the episode of task {plan.task.label} was begun with another tokenizer")
        # A copy, since several branches may go on from one episode.
        sequence = TokenSequence.restore(resume.sequences, saved.pending, resume.prompt_cut)
        plan = plan._replace(sampling_seed=saved.seed)

    env = pool.new(plan.limits)
    session = Session(
        env,
        plan.task,
        seed=plan.env_seed,
        limits=plan.limits,
        saved=saved,
        timed=plan.timed,
        stopwatch=plan.progress.stopwatch,
    )
    tools = env.rollgym_binding.tools
    new_context: Callable[..., TokenContext | ChatContext] = model.new_context
    if isinstance(model, Model) and plan.limits.when_full in STRATEGIES:
        new_context = partial(STRATEGIES[plan.limits.when_full], model)
    context = new_context(plan, partial(env.markers, plan.task), lambda: tools.offered, sequence)
    plan.progress.session = session

    def so_far() -> Trajectory:
        return trajectory_of(plan, context.sequence.sequences(), session.actions, context.sequence.prompt.cut)

    plan.progress.so_far = so_far
    try:
        outcome = await play(session, context, plan.ticket.finish if plan.ticket else None)
    finally:
        plan.progress.session = None
        model.release(plan.key)

    if isinstance(outcome, Graded):
        return with_grade(so_far(), outcome)
    episode = so_far()
    if state := outcome.state:
        checkpoint = Checkpoint(
            **asdict(replace(state, thinking=state.thinking or context.opens_thought)),
            tokenizer=model.fingerprint,
            seed=plan.sampling_seed,
            pending=context.sequence.pending,
        )
        episode = replace(episode, checkpoint=checkpoint)
    return Paused(episode) if outcome.cause is Interruption.PAUSE else episode


def trajectory_of(
    plan: EpisodePlan,
    sequences: Sequence[EpisodeSequence] = (),
    actions: Sequence[Action] = (),
    prompt_cut: int = 0,
) -> Trajectory:
    """The episode as far as it has been played, which is `aborted` until it has a grade or has failed."""
    question = question_of(plan.task)
    episode = Trajectory(
        task_id=plan.task.id,
        source=plan.task.source,
        sample=plan.sample,
        status="aborted",
        prompt_cut=prompt_cut,
        actions=tuple(actions),
        question=question and valid_text(question),
        gold=gold_text(plan.task.answer),
        env_seed=plan.env_seed,
        environment=plan.environment,
    )
    return with_sequences(episode, sequences)


def with_grade(episode: Trajectory, graded: Graded) -> Trajectory:
    """The episode with the environment's reward, in place of any that it had."""
    reward = graded.reward
    return replace(
        episode,
        status=graded.ending.status,
        reason=graded.ending.reason,
        reward=reward.value,
        reward_parts=RewardParts(grade=graded.grade.value, environment=reward.value),
        metrics=reward.metrics,
        answer=reward.answer,
        notes=reward.notes,
        actions=graded.actions,
        turn_rewards=graded.turn_rewards,
        later_sequences=tuple(sequence for sequence in episode.later_sequences if sequence.segments),
    )


def with_seconds(episode: Trajectory, stopwatch: Stopwatch, earlier: Trajectory | None) -> Trajectory:
    """The episode with the time that it took, that of an `earlier` part which was aborted included."""
    seconds = stopwatch.seconds()
    if earlier:
        seconds |= {name: round(seconds.get(name, 0) + spent, 6) for name, spent in earlier.seconds.items()}
    return replace(episode, seconds=seconds)
