"""Turns a finished episode's reward into the one to train on, or masks the episode."""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.core.records import Action, BadReward, Reward
from rollgym.core.thoughts import ANSWER_END, CLOSE
from rollgym.errors import InputError, Problems
from rollgym.plugins import anchored, fingerprint, load, users_files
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


@dataclass(frozen=True)
class Shaping:
    """Shapes that are applied in order. Each sees the reward that the one before it gave."""

    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, given: Sequence[Any]) -> "Shaping | None":
        shapes = tuple(anchored(shape) if _names_a_function(shape) else shape for shape in given)
        problems = Problems()
        for shape in shapes:
            with problems.catch():
                _function(shape)
        problems.raise_any()
        return cls(shapes) if shapes else None

    def load(self) -> Callable[[Trajectory], Trajectory]:
        """The function that shapes an episode. One without a reward is left as it is."""
        return partial(self._apply, [_function(shape) for shape in self.shapes])

    @property
    def names(self) -> list[str]:
        """The same wherever the project's folder is, and however a built-in's arguments are spaced."""
        return list(map(_name, self.shapes))

    @property
    def code_fingerprint(self) -> str | None:
        """A digest of the user's files that define the shapes. None if all are built in."""
        files = users_files(_unwrapped(_function(shape)) for shape in self.shapes)
        return fingerprint(files) if files else None

    def _apply(self, functions: Sequence[ShapeFunction], episode: Trajectory) -> Trajectory:
        if episode.reward is None:
            return episode
        episode = with_reward_parts(episode, shaped=True)
        for shape, function in zip(self.shapes, functions, strict=True):
            if (reward := function(episode)) is None:
                return with_reward_parts(replace(episode.masked(), left_out=True))
            try:
                episode = replace(episode, reward=Reward(reward).value)
            except BadReward:
                raise InputError(
                    f"the shape {_name(shape)} returned {reward!r:.60}, and not a finite number or None"
                ) from None
        return episode


def taken_back_in(episode: Trajectory, *, shares_thought: bool) -> Trajectory:
    """The episode as it was before a shape masked it. What a group of distinct items shares stays masked."""
    if not episode.left_out:
        return episode

    def unmasked(turn: PolicySegment) -> PolicySegment:
        return turn if shares_thought and not turn.choices else replace(turn, masked_logprobs=None)

    return replace(with_turns(episode, unmasked), left_out=False)


def _names_a_function(shape: Any) -> bool:
    return isinstance(shape, str) and ":" in shape and not shape.rstrip().endswith(")")


def _function(shape: Any) -> ShapeFunction:
    if _names_a_function(shape):
        function = load(shape, "function")
    elif isinstance(shape, str):
        function = _built_in(shape)
    else:
        function = shape
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        raise InputError(f"a shape is a function of one episode, which {shape!r:.100} is not") from None
    if inspect.iscoroutinefunction(function):
        raise InputError(f"the shape {_name(shape)} must be a plain function; a scorer may be a coroutine")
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


def _name(shape: Shape) -> str:
    if isinstance(shape, partial):
        arguments = [*map(repr, shape.args), *(f"{k}={v!r}" for k, v in sorted(shape.keywords.items()))]
        return f"{_name(shape.func)}({', '.join(arguments)})"
    if not isinstance(shape, str):
        return str(getattr(shape, "__qualname__", type(shape).__qualname__))
    if _names_a_function(shape):
        return Path(shape).name
    name, given = _parse(shape)
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in sorted(given.items()))})" if given else name


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else function
