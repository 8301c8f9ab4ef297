"""Reads a multiple-choice question's options, and an answer that names one."""

import re
import string
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from rollgym.envs.math.notation import TEXT, readable

_LETTER = r"(?:\((?P<round>[A-Z])\)|(?<!\S)(?P<plain>[A-Z])[.):](?=\s))"
_OPTION = re.compile(rf"(?:\\(?:text[a-z]*|mathrm)\s*\{{\s*|(?<![\w\\])){_LETTER}(?:\s*\}})?")
_LEADING = re.compile(
    rf"(?i:{TEXT}?(?:option|choice) )?(?:"
    rf"\({TEXT}?(?P<round>[A-Za-z])\)(?:[.:]? (?P<after_round>.+)|(?P<number>(?:-?\d|\\frac|\\sqrt).*))?"
    rf"|{TEXT}?(?P<plain>[A-Za-z])(?:\)| ?[.:)] (?P<after_plain>.+)| \((?P<bracketed>-?[^+-]+)\))?)"
)
_TRAILING = re.compile(rf"(?P<text>.+) \((?i:{TEXT}?(?:option|choice) )?{TEXT}?(?P<letter>[A-J])\)")
_HEDGE = re.compile(
    rf"^[,;/+=&]|^{TEXT}?(?:or|and)\b|\b(?:or|maybe)\b|(?<!\w)\({TEXT}?[A-J]\)"
    rf"|(?:^|[ ,/]){TEXT}?[A-J](?:$|[.):,])"
)


class Choice(Struct, frozen=True):
    """A letter and the text after it, if any. It is `marked` when it cannot be a variable."""

    letter: str
    text: str
    marked: bool

    @property
    def may_hedge(self) -> bool:
        """Whether the text may name a second option."""
        return bool(_HEDGE.search(readable(self.text) or ""))


def read_choice(answer: str) -> Choice | None:
    """Reads `D`, `(D)`, `\\textbf{(D)}\\ 48`, `D. 48`, `Option D` and `48 (D)`."""
    text = readable(answer) or ""
    # An upright capital before a number, as in \textbf{D}\ 48, is a label.
    text = re.sub(rf"^{TEXT}([A-J]) (?=\d)", r"(\1) ", text)
    if match := _LEADING.fullmatch(text):
        letter = match["round"] or match["plain"]
        after = match["after_round"] or match["number"] or match["after_plain"] or match["bracketed"] or ""
        is_ratio = bool(re.match(r"\w ?: [A-Za-z] ?(?:[:=]|$)", text))
        if after and (is_ratio or letter not in ("ABCDEFGHIJ" if match["plain"] else "ABCDEFGHIJabcde")):
            return None
        return Choice(letter, _as_latex(after), marked=text != letter and letter.upper() <= "J")
    if match := _TRAILING.fullmatch(text):
        return Choice(match["letter"], _as_latex(match["text"]), marked=True)
    return None


def options_of(question: str, listed: object = None) -> dict[str, str]:
    """Each option's text by its letter: those that the row lists, or else those in the question."""
    if isinstance(listed, Sequence) and not isinstance(listed, str) and listed:
        return dict(zip(string.ascii_uppercase, map(str, listed), strict=False))
    labels: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for label in _OPTION.finditer(question):
        letter = label["round"] or label["plain"]
        if letter == "A":
            run = [label]
        elif run and ord(letter) == ord("A") + len(run):
            run.append(label)
            labels = run
    ends = [following.start() for _, following in pairwise(labels)] + [len(question)]
    texts = [_option_text(question[label.end() : end]) for label, end in zip(labels, ends, strict=False)]
    return dict(zip(string.ascii_uppercase, texts, strict=False))


def _option_text(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return re.sub(r"\\q?quad|\\ |\\\\$", " ", line).strip(" ,;:")


def _as_latex(text: str) -> str:
    """Puts marked words back in `\\text`, so that the text can be read as an answer of its own."""
    return re.sub(rf"{TEXT}([a-zA-Z]+)", r"\\text{\1}", text)
