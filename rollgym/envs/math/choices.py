"""Reads a multiple-choice question's options, and an answer that names one."""

import re
import string
from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import Struct

from rollgym.envs.math.notation import TEXT, readable
from rollgym.envs.math.questions import asks_for_an_order

_LETTER = r"(?:\((?P<round>[A-Z])\)|(?<!\S)(?P<plain>[A-Z])[.):](?=\s))"
_OPTION = re.compile(rf"(?:\\(?:text[a-z]*|mathrm)\s*\{{\s*|(?<![\w\\])){_LETTER}(?:\s*\}})?")
_LEADING = re.compile(
    rf"(?i:{TEXT}?(?:option|choice) )?(?:"
    rf"\({TEXT}?(?P<round>[A-Za-z])\)(?:[.:]? (?P<after_round>.+)|(?P<number>(?:-?\d|\\frac|\\sqrt).*))?"
    rf"|{TEXT}?(?P<plain>[A-Za-z])(?:\)| ?[.:)] (?P<after_plain>.+)| \((?P<bracketed>-?[^+-]+)\))?)"
)
_TRAILING = re.compile(rf"(?P<text>.+) \((?i:{TEXT}?(?:option|choice) )?{TEXT}?(?P<letter>[A-J])\)")
_NUMBERS = re.compile(r"(?:\([1-9]\) ?){2,}")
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


def read_choice(answer: str, options: Mapping[str, str]) -> Choice | None:
    """Reads `D`, `(D)`, `\\textbf{(D)}\\ 48`, `D. 48`, `Option D` and `48 (D)`, of the options if known."""
    # An upright capital before a number, as in \textbf{D}\ 48, is a label.
    text = re.sub(rf"^{TEXT}([A-J]) (?=\d)", r"(\1) ", readable(answer) or "")
    if options:  # Then the text must be the letter's own, so `B - 48` cannot be a difference.
        text = re.sub(rf"^\(?{TEXT}?([A-J])\)?(?: ?- | - ?|-(?={TEXT}?[a-z]{{3}})|, )", r"(\1) ", text)
        text = re.sub(rf"(?<=^\(.\)) {TEXT}?(?:because|since) [^A-J]*$", "", text)
    if match := _LEADING.fullmatch(text):
        letter = match["round"] or match["plain"]
        after = match["after_round"] or match["number"] or match["after_plain"] or match["bracketed"] or ""
        is_ratio_or_list = re.match(rf"\w ?: [A-Za-z] ?(?:[:=]|$)|.*[,;] {TEXT}?[A-J]: ", text)
        labels = "ABCDEFGHIJ" if match["plain"] else "ABCDEFGHIJabcde"
        if after and (is_ratio_or_list or letter not in labels):
            return None
        choice = Choice(letter, _as_latex(after), marked=text != letter and letter.upper() <= "J")
    elif match := _TRAILING.fullmatch(text):
        choice = Choice(match["letter"], _as_latex(match["text"]), marked=True)
    return choice if match and (choice.letter.upper() in options or not options) else None


def same_picks(gold: str, answer: str, question: str, options: Mapping[str, str]) -> bool | None:
    """Compares picks of several options, as `ABD`, or statements, as `(1)(3)`. None for other answers."""
    texts = [readable(text) or "" for text in (gold, answer)]
    wanted, given = (list(re.sub(rf"\band\b|[][{TEXT}(),;& ]|\\[{{}}]", "", text)) for text in texts)
    are_letters = len(wanted) > 1 and set(wanted) <= options.keys() and gold not in options.values()
    is_numbered = "(1)" in question or "①" in question or texts[1].startswith("(1)")
    if not (are_letters or _NUMBERS.fullmatch(texts[0]) or (is_numbered and _NUMBERS.fullmatch(texts[1]))):
        return None
    is_ranking = wanted != sorted(wanted) or asks_for_an_order(question) or "rank" in question.lower()
    return wanted == (given if is_ranking else sorted(given))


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
