"""Plays one planned episode, and makes a trajectory of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rollgym.core.gold import gold_text
from rollgym.core.task import valid_text
from rollgym.envs.env import Env
from rollgym.envs.episode.loop import Graded, Interruption, play
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.session import Session, SessionState
from rollgym.errors import InputError
from rollgym.rollout.context.chat import ChatApi, ChatContext
from rollgym.rollout.context.compaction import STRATEGIES
from rollgym.rollout.context.framing import TokenisedPrompt
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model, TokenContext
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import Checkpoint, Status
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import question_of


class Paused(NamedTuple):
    """An episode that waits between two steps. Without a checkpoint it cannot go on."""

    sequence: TokenSequence
    checkpoint: Checkpoint | None


async def play_episode(
    model: Model | ChatApi, pool: Pool[Env], plan: EpisodePlan, resume: Trajectory | Paused | None
) -> Trajectory | Paused:
    """`resume` goes on from its checkpoint. Without one, the episode starts over. An outage is raised."""
    state, sequence = None, None
    if resume is not None and (saved := resume.checkpoint) is not None:
        if saved.tokenizer != model.fingerprint:
            raise InputError(f"the episode of task {plan.task.label} was begun with another tokenizer")
        state = SessionState(
            saved.state,
            saved.actions,
            saved.turn,
            saved.thinking,
            saved.random,
            saved.turn_rewards,
            saved.tools,
        )
        sequence = _copy_sequence(resume, saved)
        plan = plan._replace(sampling_seed=saved.seed)

    env = pool.new(plan.limits)
    session = Session(
        env, plan.task, seed=plan.env_seed, max_turns=plan.limits.turns, saved=state, timed=plan.timed
    )
    tools = env.rollgym_binding.tools
    new_context: Callable[..., TokenContext | ChatContext] = model.new_context
    if isinstance(model, Model) and plan.limits.when_full in STRATEGIES:
        new_context = partial(STRATEGIES[plan.limits.when_full], model)
    context = new_context(plan, partial(env.markers, plan.task), lambda: tools.offered, sequence)
    plan.progress.session = session
    plan.progress.so_far = lambda: trajectory_of(plan, context.sequence, "aborted")
    try:
        outcome = await play(session, context)
    finally:
        plan.progress.session = None
        model.release(plan.key)

    if isinstance(outcome, Graded):
        return graded_trajectory(plan, context.sequence, outcome)
    checkpoint = outcome.state and _checkpoint(outcome.state, context, model, plan)
    if outcome.cause is Interruption.PAUSE:
        return Paused(context.sequence, checkpoint)
    return trajectory_of(plan, context.sequence, "aborted", checkpoint=checkpoint)


def trajectory_of(plan: EpisodePlan, sequence: TokenSequence, status: Status, **outcome: Any) -> Trajectory:
    question = question_of(plan.task)
    first, *later = sequence.sequences()
    if status != "aborted":  # which goes on from its last prompt
        later = [one for one in later if one.segments]
    return Trajectory(
        task_id=plan.task.id,
        source=plan.task.source,
        sample=plan.sample,
        status=status,
        prompt=first.prompt,
        prompt_cut=sequence.prompt.cut,
        messages=first.messages,
        tools=first.tools,
        segments=first.segments,
        later_sequences=tuple(later),
        question=question and valid_text(question),
        gold=gold_text(plan.task.answer),
        env_seed=plan.env_seed,
        environment=plan.environment,
        **outcome,
    )


def unplayed(plan: EpisodePlan) -> Trajectory:
    return trajectory_of(plan, TokenSequence(TokenisedPrompt()), "aborted")


def graded_trajectory(plan: EpisodePlan, sequence: TokenSequence, graded: Graded) -> Trajectory:
    ending, reward = graded.ending, graded.reward
    return trajectory_of(
        plan,
        sequence,
        ending.status,
        reason=ending.reason,
        reward=reward.value,
        metrics=reward.metrics,
        answer=reward.answer,
        notes=reward.notes,
        turn_rewards=graded.turn_rewards,
    )


def _checkpoint(
    state: SessionState, context: TokenContext | ChatContext, model: Model | ChatApi, plan: EpisodePlan
) -> Checkpoint:
    return Checkpoint(
        tokenizer=model.fingerprint,
        seed=plan.sampling_seed,
        state=state.snapshot,
        actions=state.actions,
        turn=state.turn,
        thinking=state.thinking or context.opens_thought,
        pending=context.sequence.pending,
        random=state.random,
        turn_rewards=state.turn_rewards,
        tools=state.tools,
    )


def _copy_sequence(resume: Trajectory | Paused, checkpoint: Checkpoint) -> TokenSequence:
    """A copy, since several branches may go on from one episode."""
    if isinstance(resume, Paused):
        sequences, cut = resume.sequence.sequences(), resume.sequence.prompt.cut
    else:
        sequences, cut = resume.sequences, resume.prompt_cut
    return TokenSequence.restore(sequences, checkpoint.pending, cut)
