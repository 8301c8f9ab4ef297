"""Rewrites a terminal's colours as words. In FrozenLake and Taxi, only a colour shows where the player is."""

import re

_ESCAPE = re.compile(r"\x1b\[([0-9;?]*)([@-~])")
_NAMES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_TEXT = {str(first + n): name for first in (30, 90) for n, name in enumerate(_NAMES)} | {"39": ""}
_BACKGROUND = {str(first + n): name for first in (40, 100) for n, name in enumerate(_NAMES)} | {"49": ""}
# A code, with the numbers that belong to it if it picks from a larger palette.
_CODE = re.compile(r"([34]8);(?:5;(\d+)|2;(\d+;\d+;\d+))|(\d+)")

EXPLANATION = "Colours are written in brackets: [blue: A] is a blue A, and [on red: A] is an A marked in red."


def has_colours(screen: str) -> bool:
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
