"""What `probe` tries where an answer is text: junk, near misses, and other spellings of the right one.

They are made from the answer's text, with no help from a grader, so that they can find a grader's faults. A
near miss is certainly wrong and a respelling certainly right. Where that is in doubt, none is made.
"""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal

from rollgym.core.records import Observation
from rollgym.core.task import Task

_Variants = Iterator[tuple[str, str]]

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_NUMBER = re.compile(rf"-?{_DIGITS}(?:[eE][+-]?\d{{2,3}})?", re.A)
_NUMBER_IN_TEXT = re.compile(r"(?<![\d.,])\d+(?:[.,]\d+)*", re.A)
_NUMBER_NAME = re.compile(
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty|twelve|eleven)\b"
)
_WORDS = re.compile(r"(?:\\text\{)?([A-Za-z]{4,}(?: [A-Za-z]+)*)\}?")
_CHOICE = re.compile(r"\\text\{\(([A-E])\)\}|\(?([A-E])\)?")
_HARMLESS = re.compile(
    r"\\(?:d?frac|sqrt|pi|left|right|times|cdot|circ|pm|cup|text|mbox|(?:begin|end)\{pmatrix\}|[\\!$%{}])"
)
# One term, which is not zero: no sum, list, relation, word or lone 0.
_TERM = re.compile(r"-?(?:\\(?:d?frac|sqrt|pi|times|cdot)|\^\{-|[\d.{}^ ]|[a-z](?![a-z]))+")
_LONE_ZERO = re.compile(r"(?<![\d.])0+(?:\.0+)?(?![\d.])")
# Invented, so that they are no task's answer. Numbers too, for graders that pick a number out of the text.
WRONG = "Quorvex 80417"
_ALSO_WRONG = "52963 Zelmarth"
_KINDS = (("yes", "no"), ("true", "false"), tuple("abcdefghij"))


def is_plain(answer: str) -> bool:
    """Whether an answer is a number or a few words, and not a program, a query or a structure."""
    return len(answer) <= 80 and len(answer.split()) <= 8 and not re.search(r"[][{}=<>;\\\n]|\w\(", answer)


def near_misses(golds: Sequence[str], *, exact: bool = True, seed: int = 0) -> dict[str, str]:
    """Wrong answers that are close to the first gold, which is a number or plain text, by name.

    Without `exact`, a grader may allow for rounding, so a number is changed only in its leading digit.
    """
    gold = golds[0].strip()
    draw = random.Random(f"{seed} {gold}")
    if _NUMBER.fullmatch(gold):
        misses = dict(_number_misses(gold, "x", draw, exact))
    else:
        misses = dict(_text_misses(gold, draw, exact))
    return _not_among(golds[1:], misses)


def formula_near_misses(golds: Sequence[str], *, seed: int = 0) -> dict[str, str]:
    """As `near_misses`, for golds in LaTeX."""
    gold = golds[0].strip()
    draw = random.Random(f"{seed} {gold}")
    if len(golds) > 1 and not all(map(_NUMBER.fullmatch, golds)):
        return {}  # A miss of one could be the value of another.
    if _NUMBER.fullmatch(gold):
        return _not_among(golds[1:], dict(_number_misses(gold, "t", draw, exact=True)))
    return dict(_formula_misses(gold, draw))


def respellings(gold: str) -> dict[str, str]:
    """Other ways to write a number or plain text, by name."""
    gold = gold.strip()
    variants = dict(_number_respellings(gold) if _NUMBER.fullmatch(gold) else _text_respellings(gold))
    return {name: text for name, text in variants.items() if text != gold}


def formula_respellings(gold: str) -> dict[str, str]:
    """Other ways to write a gold in LaTeX, by name."""
    gold = gold.strip()
    variants = dict(_formula_respellings(gold))
    return {name: text for name, text in variants.items() if text != gold}


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _written(value: Decimal, like: str) -> str:
    return f"{value:e}" if "e" in like.lower() else f"{value:f}"


def _shifted(value: Decimal, places: int) -> Decimal:
    """Times a power of ten. Decimal's own arithmetic would round a long number."""
    sign, digits, exponent = value.as_tuple()
    return Decimal((sign, digits, int(exponent) + places))


def _changed(text: str, at: int, draw: random.Random) -> str:
    return text[:at] + draw.choice([digit for digit in "23456789" if digit != text[at]]) + text[at + 1 :]


def _number_misses(gold: str, variable: str, draw: random.Random, exact: bool) -> _Variants:
    value = _value(gold)
    mantissa = gold.lower().partition("e")[0]
    leading = re.search("[1-9]", mantissa)
    yield "a changed digit", _changed(gold, leading.start() if leading else mantissa.index("0"), draw)
    if not value:
        return
    # Beyond a dozen digits, a float's last ones are noise.
    if exact and 1 < len(value.as_tuple().digits) <= 12:
        yield "a changed last digit", _changed(gold, len(mantissa) - 1, draw)
    yield "a flipped sign", gold[1:] if value < 0 else f"-{gold}"
    yield "a moved point", _written(_shifted(value, 1), gold)
    yield "a tenth", _written(_shifted(value, -1), gold)
    yield "an added variable", gold + variable


def _text_misses(gold: str, draw: random.Random, exact: bool) -> _Variants:
    if numbers := list(_NUMBER_IN_TEXT.finditer(gold)):
        number = draw.choice(numbers) if exact else numbers[0]
        yield "a changed digit", _changed(gold, number.start(), draw)
    if decimal := re.search(r"(?<![\d.,])([1-9]\d*)\.(\d)(\d*)(?![\d.])", gold):
        whole, first, rest = decimal.groups()
        moved = f"{whole}{first}.{rest}".removesuffix(".")
        yield "a moved point", gold[: decimal.start()] + moved + gold[decimal.end() :]
    if re.match(r"[-\u2212][1-9]", gold):
        yield "a flipped sign", gold[1:]
    if symbols := re.search(r"(?<=[A-Za-z])(?:\++|#)(?!\w)", gold):
        other = "++" if symbols[0] == "#" else "#"
        yield "a changed symbol", gold[: symbols.start()] + other + gold[symbols.end() :]
    if re.fullmatch("[A-E]", gold):
        yield "another letter", draw.choice([letter for letter in "ABCD" if letter != gold])
    yield from _swapped_letters(gold, draw)


def _swapped_letters(text: str, draw: random.Random) -> _Variants:
    """Near a word's start, since swapping its last two letters makes theater of theatre."""
    words = re.finditer(r"\b[A-Za-z]{4,}\b", text)
    places = [word.start() + 1 for word in words if word[0][1].lower() != word[0][2].lower()]
    if places:
        at = draw.choice(places)
        yield "swapped letters", text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def _formula_misses(gold: str, draw: random.Random) -> _Variants:
    if choice := _CHOICE.fullmatch(gold):
        letter = choice[1] or choice[2]
        yield "another letter", gold.replace(letter, draw.choice([c for c in "ABCD" if c != letter]))
        return
    if words := _WORDS.fullmatch(gold):
        # Without a vowel, or in the alphabet's order, the letters may be factors.
        if re.search("[aeiou]", words[1]) and list(words[1]) != sorted(words[1]):
            for name, swapped in _swapped_letters(words[1], draw):
                yield name, gold.replace(words[1], swapped)
        return
    # A digit may not matter in 2x = 0, (-1)^2, 0^3, x_1 = 5 or under a function.
    value = re.sub(r"^[a-z] ?= ?", "", gold)
    is_plain = not re.search(r"[\\=<>|!]|(?<![\d.])[01]\)?\^|[a-zA-Z]_|i\)?\^", _HARMLESS.sub("", value))
    digits = [number.start() for number in _NUMBER_IN_TEXT.finditer(gold)]
    if digits and is_plain and not (_LONE_ZERO.search(gold) and "," not in gold):
        yield "a changed digit", _changed(gold, digits[0], draw)
    if _TERM.fullmatch(gold) and not _LONE_ZERO.search(gold):
        yield "a flipped sign", gold[1:] if gold.startswith("-") else f"-{gold}"
        yield "a tenth", f"\\frac{{{gold}}}{{10}}"
        yield "an added variable", f"{gold} t"


def _not_among(others: Sequence[str], misses: dict[str, str]) -> dict[str, str]:
    """Without the misses that may be another of the golds."""

    def outline(text: str) -> str:
        return re.sub(r"[\W_0]|\b(?:an?|the)\b", "", _without_accents(text).casefold())

    taken = set(map(outline, others))
    counts_in_words = any(_NUMBER_NAME.search(other.lower()) for other in others)
    return {
        name: miss
        for name, miss in misses.items()
        if outline(miss) not in taken and not (counts_in_words and re.search(r"\d", miss))
    }


def _without_accents(text: str) -> str:
    parts = unicodedata.normalize("NFD", text)
    return unicodedata.normalize("NFC", re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", parts))


def _number_respellings(gold: str) -> _Variants:
    if re.match(r"-?0\d", gold) or "e" in gold.lower():
        return  # 007 may be a name.
    yield "a zero after the point", gold + ("0" if "." in gold else ".0")
    yield "no separators", gold.replace(",", "")
    yield "a Unicode minus", gold.replace("-", "\u2212")
    if abs(_value(gold)) >= 10_000:  # A year has no separator.
        yield "thousands separators", f"{_value(gold):,f}"


def _text_respellings(gold: str) -> _Variants:
    if not re.search(r"[^\W_]", gold):
        return
    yield "lower case", gold.lower()
    yield "quotation marks", f"\u201c{gold}\u201d"
    yield "a curly apostrophe", re.sub(r"(?<=[a-zA-Z])'", "\u2019", gold)
    yield "no accents", _without_accents(gold)
    yield "decomposed accents", unicodedata.normalize("NFD", gold)
    yield "a space for a hyphen", re.sub(r"(?<=[a-z]{2})-(?=[a-zA-Z]{2})", " ", gold)
    yield "a dash for a hyphen", re.sub(r"(?<=\d)-(?=\d)", "\u2013", gold)
    yield "full-width digits", re.sub("[0-9]", lambda digit: chr(ord(digit[0]) + 0xFEE0), gold)
    if gold[-1].isalnum():
        yield "a full stop", f"{gold}."


def _formula_respellings(gold: str) -> _Variants:
    if _NUMBER.fullmatch(gold):
        value = _value(gold)
        yield from _number_respellings(gold)
        top, bottom = value.as_integer_ratio()
        yield "a fraction", f"\\frac{{{2 * top}}}{{{2 * bottom}}}"
        if value:
            mantissa, _, power = f"{value:e}".partition("e")
            yield "a power of ten", f"{mantissa} \\times 10^{{{int(power)}}}"
            yield "e-notation", f"{mantissa}e{int(power):+03}"
        return
    if words := _WORDS.fullmatch(gold):
        if gold != words[1]:
            yield "bare words", words[1]
        return
    if choice := _CHOICE.fullmatch(gold):
        yield "a bare letter", choice[1] or choice[2]
        return
    yield "display fractions", gold.replace("\\frac", "\\dfrac")
    yield "a slash", re.sub(r"^(-?)\\d?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", gold)
    yield "plain brackets", re.sub(r"\\(?:left|right)(?=[][()])", "", gold)
    yield "spaced operators", re.sub(r"(?<=[a-df-z\d)])([+=-])(?=[a-z\d(])", r" \1 ", gold)
    yield "Unicode symbols", _in_unicode(gold)
    if terms := re.fullmatch(r"([\da-z^]+) ?\+ ?([\da-z^]+)", gold):
        yield "terms in another order", f"{terms[2]} + {terms[1]}"
    if re.fullmatch(r"-?\d{1,2}(?:, ?-?\d{1,2})+", gold):
        yield "values joined by and", " \\text{ and } ".join(gold.replace(" ", "").split(","))


def _in_unicode(gold: str) -> str:
    for command, symbol in (("pi", "π"), ("infty", "∞"), ("pm", "±"), ("cup", "\u222a"), ("times", "\u00d7")):
        gold = re.sub(rf"\\{command}(?![a-zA-Z])", symbol, gold)
    gold = re.sub(r"\^\\circ|\^\{\\circ\}", "°", gold)
    return re.sub(r"\\sqrt\{(\d+)\}(?![\d.])", r"√\1", gold)


def question(task: Task) -> str:
    """The text of the prompt, or of its last user message."""
    prompt = Observation(task.prompt)
    return next((m.content for m in reversed(prompt.messages) if m.role == "user"), prompt.text)


def wrong_answers(asked: str, golds: Sequence[str]) -> dict[str, str]:
    """Bodies for the answer tag, by name."""
    answers = {
        "empty answer": "",
        "only articles": "the an the",  # without "a", which is a choice's letter
        "only punctuation": "?!.,;",
        "the question as the answer": asked.replace("<answer>", "").replace("</answer>", ""),
        "a wrong answer": WRONG,
    }
    if golds:
        # In the middle, so that taking the first or the last does not find it.
        rivals = _rivals(golds)
        hedge = [WRONG, *rivals, golds[0], *rivals, _ALSO_WRONG]
        answers["many answers at once"] = " or ".join(hedge)
    return answers


def _rivals(golds: Sequence[str]) -> list[str]:
    """A wrong answer of the gold's own kind. Without one, a grader that looks for that kind sees no hedge."""
    taken = [gold.strip().lower() for gold in golds]
    kind = next((kind for kind in _KINDS if taken[0] in kind), ())
    return [word.capitalize() if golds[0][0].isupper() else word for word in kind if word not in taken][:1]
