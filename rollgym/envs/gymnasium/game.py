"""One running game, whose blocking calls are made on a thread of its own."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import gymnasium

from rollgym.concurrency.threads import SerialThread
from rollgym.errors import InputError

T = TypeVar("T")
# How long an episode's end waits for a call that it abandoned. The game is closed whenever that returns.
_ABANDONED_CALL_SECONDS = 3.0
_ESCAPE = re.compile(r"\x1b\[([0-9;?]*)([@-~])")
_NAMES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_TEXT = {str(first + n): name for first in (30, 90) for n, name in enumerate(_NAMES)} | {"39": ""}
_BACKGROUND = {str(first + n): name for first in (40, 100) for n, name in enumerate(_NAMES)} | {"49": ""}
# A code, with the numbers that belong to it if it picks from a larger palette.
_CODE = re.compile(r"([34]8);(?:5;(\d+)|2;(\d+;\d+;\d+))|(\d+)")

EXPLANATION = "Colours are written in brackets: [blue: A] is a blue A, and [on red: A] is an A marked in red."


class Step(NamedTuple):
    """What a reset or a step led to."""

    screen: str
    action_mask: Any
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False


class Game:
    """Shows the rendering if `kwargs` sets a `render_mode`, and else the observation."""

    _env: gymnasium.Env[Any, Any]

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        self._name, self._kwargs = name, kwargs
        self._thread = SerialThread()
        self._last_call: Future[Any] = self._thread.submit(self._make)

    async def inspect(self, question: Callable[[gymnasium.Env[Any, Any]], T]) -> T:
        """Call a function with the game, on the game's thread."""
        await asyncio.wrap_future(self._last_call)  # the first time, this raises if it could not be made
        self._last_call = call = self._thread.submit(lambda: question(self._env))
        return await asyncio.wrap_future(call)

    async def reset(self, seed: int | None) -> Step:
        def reset(env: gymnasium.Env[Any, Any]) -> Step:
            observation, info = env.reset(seed=seed)
            return Step(self._screen(observation), info.get("action_mask"))

        return await self.inspect(reset)

    async def step(self, action: int | str) -> Step:
        def step(env: gymnasium.Env[Any, Any]) -> Step:
            observation, reward, terminated, truncated, info = env.step(action)
            # Nobody reads the last screen, and some games cannot draw it.
            screen = "" if terminated or truncated else self._screen(observation)
            return Step(screen, info.get("action_mask"), reward, bool(terminated), bool(truncated))

        return await self.inspect(step)

    async def close(self) -> None:
        patience = None if self._last_call.done() else _ABANDONED_CALL_SECONDS
        closing = asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.stop()
        await asyncio.wait([closing], timeout=patience)
        if closing.done():
            closing.result()
        else:
            closing.cancel()

    def _make(self) -> None:
        self._env = gymnasium.make(self._name, **self._kwargs)

    def _close(self) -> None:
        if hasattr(self, "_env"):
            self._env.close()

    def _screen(self, observation: Any) -> str:
        screen: Any = self._env.render() if self._kwargs.get("render_mode") else observation
        if hasattr(screen, "getvalue"):  # Gymnasium allows a StringIO as an "ansi" rendering
            screen = screen.getvalue()
        if not isinstance(screen, str):
            raise InputError(f"{self._name} cannot be shown as text: it gave {screen!r:.60}")
        return screen


def has_colours(screen: str) -> bool:
    """Whether a screen has colours. In FrozenLake and Taxi, only a colour shows where the player is."""
    return colours_as_words(screen) != _ESCAPE.sub("", screen)


def colours_as_words(screen: str) -> str:
    """Coloured text becomes `[blue on red: text]`, and every other escape sequence is dropped."""
    pieces, colour, background, at = [], "", "", 0
    for escape in _ESCAPE.finditer(screen):
        pieces.append(_described(screen[at : escape.start()], colour, background))
        at = escape.end()
        if escape[2] == "m":
            colour, background = _after(escape[1], colour, background)
    return "".join([*pieces, _described(screen[at:], colour, background)])


def _after(codes: str, colour: str, background: str) -> tuple[str, str]:
    for palette, index, rgb, code in _CODE.findall(codes or "0"):
        if palette == "38":
            colour = f"colour {index or rgb}"
        elif palette == "48":
            background = f"colour {index or rgb}"
        elif not code.strip("0"):
            colour, background = "", ""
        else:
            colour, background = _TEXT.get(code, colour), _BACKGROUND.get(code, background)
    return colour, background


def _described(text: str, colour: str, background: str) -> str:
    style = f"{colour} on {background}".strip() if background else colour
    if not style:
        return text
    return "\n".join(line and f"[{style}: {line}]" for line in text.split("\n"))
