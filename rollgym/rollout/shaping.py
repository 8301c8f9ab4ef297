"""Turns a finished episode's reward into the one to train on, or masks the episode."""

import ast
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.core.records import Action, BadReward, Reward
from rollgym.core.thoughts import ANSWER_END, CLOSE
from rollgym.errors import InputError, Problems
from rollgym.plugins import load
from rollgym.rollout.roles import by_role, from_roles
from rollgym.rollout.segments import PolicySegment, as_played
from rollgym.rollout.trajectory import Trajectory, with_reward_parts, with_turns

ShapeFunction = Callable[[Trajectory], float | None]
#: A function, a built-in as in "overlong_penalty(limit=4096, buffer=512)", or "file.py:function".
Shape = str | ShapeFunction


def overlong_penalty(*, limit: int, buffer: int, penalty: float = 1.0) -> ShapeFunction:
    """DAPO's soft penalty. It grows from 0 to `penalty` over the last `buffer` tokens before `limit`."""
    if not (0 < buffer <= limit and penalty >= 0):
        raise InputError("overlong_penalty needs 0 < buffer <= limit, and a penalty of at least 0")

    def shape(episode: Trajectory) -> float | None:
        assert episode.reward is not None
        excess = episode.response_tokens - (limit - buffer)
        return episode.reward - penalty * min(max(excess, 0) / buffer, 1)

    return shape


def mask_truncated(episode: Trajectory) -> float | None:
    return None if episode.status == "truncated" else episode.reward


def mask_void_turns(episode: Trajectory) -> float | None:
    """Masks an episode with a turn that neither called a tool nor answered."""
    played = as_played(episode.sequences)
    # An observation that answers no call is a reminder.
    if not played or any(segment.origin == "env" and not segment.calls for segment in played):
        return None
    if episode.answer is not None:
        return episode.reward
    assert played[-1].origin == "policy"
    # An environment that reports neither an answer nor its format may take any finished turn.
    is_sound = played[-1].finish in ("tag", "eos") and (
        episode.metrics.get("format_valid", True) or _calls_a_tool(episode.actions[-1])
    )
    return episode.reward if is_sound else None


def _calls_a_tool(action: Action) -> bool:
    if action.calls:
        return not any(call.error for call in action.calls)
    return action.finish == "tag" and not action.text.endswith((ANSWER_END, CLOSE))


_BUILT_IN: dict[str, Callable[..., ShapeFunction]] = {
    "overlong_penalty": overlong_penalty,
    "mask_truncated": lambda: mask_truncated,
    "mask_void_turns": lambda: mask_void_turns,
}


def load_shapes(shapes: Sequence[Shape]) -> Callable[[Trajectory], Trajectory] | None:
    """The function that applies shapes in order, each to the reward that the one before it gave."""
    named, problems = [], Problems()
    for shape in shapes:
        with problems.catch():
            function = shape_function(shape)
            named.append((shape_name(shape), function))
    problems.raise_any()
    return partial(_shaped, named) if shapes else None


def _shaped(shapes: Sequence[tuple[str, ShapeFunction]], episode: Trajectory) -> Trajectory:
    if episode.reward is None:
        return episode
    return from_roles(episode, [_apply(shapes, own) for own in by_role(episode)])


def _apply(shapes: Sequence[tuple[str, ShapeFunction]], episode: Trajectory) -> Trajectory:
    episode = with_reward_parts(episode, shaped=True)
    for name, function in shapes:
        episode = trained_on(episode, function(episode), f"the shape {name}")
        if episode.left_out:
            break
    return episode


def trained_on(episode: Trajectory, reward: float | None, giver: str) -> Trajectory:
    """A graded episode with the reward to train on, or masked for None. Errors name the `giver`."""
    if reward is None:
        return with_reward_parts(replace(episode.masked(), left_out=True), shaped=True)
    try:
        return with_reward_parts(replace(episode, reward=Reward(reward).value), shaped=True)
    except BadReward:
        raise InputError(f"{giver} returned {reward!r:.60}, and not a finite number or None") from None


def with_trainers_reward(episode: Trajectory, reward: float | None, giver: str) -> Trajectory:
    """The episode with a reward that a trainer has put in place of its own. A failed one stays as it is."""
    if episode.reward is None:
        return episode
    # A trainer holds rewards in float32.
    if episode.left_out or (
        isinstance(reward, Real) and math.isclose(reward, episode.reward, rel_tol=1e-6, abs_tol=1e-7)
    ):
        return with_reward_parts(episode, shaped=True)
    if episode.role_rewards and reward is not None:
        raise InputError(
            f"{giver} gives an episode one reward, but its roles each have their own; "
            "change those with `shape`"
        )
    return trained_on(episode, reward, giver)


def taken_back_in(episode: Trajectory, *, shares_thought: bool) -> Trajectory:
    """The episode as it was before a shape masked it. What a group of distinct items shares stays masked."""
    if not episode.left_out:
        return episode

    def unmasked(turn: PolicySegment) -> PolicySegment:
        return turn if shares_thought and not turn.choices else replace(turn, masked_logprobs=None)

    return replace(with_turns(episode, unmasked), left_out=False)


def names_a_function(shape: Any) -> bool:
    return isinstance(shape, str) and ":" in shape and not shape.rstrip().endswith(")")


def shape_function(shape: Any) -> ShapeFunction:
    if names_a_function(shape):
        function = load(shape, "function")
    elif isinstance(shape, str):
        function = _built_in(shape)
    else:
        function = shape
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        raise InputError(f"a shape is a function of one episode, which {shape!r:.100} is not") from None
    if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise InputError(
            f"the shape {shape_name(shape)} must be a plain function; a scorer or a `group_shape` need not"
        )
    shaping: ShapeFunction = function
    return shaping


def _built_in(text: str) -> ShapeFunction:
    name, arguments = _parse(text)
    try:
        return _BUILT_IN[name](**arguments)
    except TypeError:
        takes = ", ".join(inspect.signature(_BUILT_IN[name]).parameters)
        wanted = f"the numbers {takes}" if takes else "no arguments"
        raise InputError(f"the shape {name} takes {wanted}; found {text!r}") from None


def _parse(text: str) -> tuple[str, dict[str, Any]]:
    """A built-in's name and arguments. Nothing is evaluated."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(name) if name in _BUILT_IN:
                return name, {}
            case ast.Call(ast.Name(name), [], keywords) if name in _BUILT_IN:
                return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(
        f"no shape {text!r}: use overlong_penalty(limit=N, buffer=N), mask_truncated, mask_void_turns or "
        "file.py:function. In a YAML list, quote a shape that holds a comma."
    )


def shape_name(shape: Shape) -> str:
    if isinstance(shape, partial):
        arguments = [*map(repr, shape.args), *(f"{k}={v!r}" for k, v in sorted(shape.keywords.items()))]
        return f"{shape_name(shape.func)}({', '.join(arguments)})"
    if not isinstance(shape, str):
        return str(getattr(shape, "__qualname__", type(shape).__qualname__))
    if names_a_function(shape):
        return Path(shape).name
    name, given = _parse(shape)
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in sorted(given.items()))})" if given else name


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, partial) else function
