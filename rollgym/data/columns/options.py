"""The options of a multiple-choice question, and which of them a gold answer names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice, product
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from rollgym.data.columns.cells import as_typed, is_number
from rollgym.data.columns.names import Meaning
from rollgym.errors import InputError

#: What a whole number as the gold stands for: an index from 0, one from 1, or an option's own text.
Base = Literal[0, 1, "text"]

# As in "A) text", "(A) text", "A. text" and MathQA's "a ) text".
_LABEL = r"\(?{}\s?[).:]\s*"
_FIRST_LABEL = re.compile(_LABEL.format("[Aa]"))
_LABELLED_GOLD = re.compile(r"\(?(?P<label>\w{1,2})\s?(?:[).:]\s*(?P<text>.*))?", re.S)
_INDEX = re.compile(r"[0-9]{1,6}")
_NUMBER_LABEL = re.compile(r"\(?([0-9]{1,2})(?:\)|[.:]\s)\s*\S")
_DIGITS = re.compile(r"[0-9]+(?:\.[0-9]+)?")


class Gold(NamedTuple):
    """One of a row's answer columns."""

    column: str
    #: Usually one. Any of several is right.
    answers: list[Any]
    meaning: Meaning


class Index(NamedTuple):
    """A gold that is a whole number, and what its own row shows of how to read it."""

    column: str
    numbers: list[int]
    #: How many options there are.
    size: int
    #: Whether each number is also an option's text, as 4 is among "4" and "6", or "4 cm" and "6 cm".
    may_be_text: bool
    #: The reading, if the rest of the row settles it.
    settled: Base | None


class Options(NamedTuple):
    texts: list[str]
    #: The row's own labels, such as ARC's "1" to "4"; or else the letters.
    labels: list[str]
    #: Whether the row gives its options as numbers, so that a number as its gold may be one of them.
    numeric: bool = False

    @property
    def letters(self) -> list[str]:
        return _letters(len(self.texts))

    def listing(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(self.letters, self.texts, strict=True))

    def are_listed_in(self, prompt: str) -> bool:
        """Whether each option stands in the prompt after its letter."""
        prompt = " ".join(prompt.split())
        texts = [" ".join(text.split()) for text in self.texts]
        if not all(text in prompt for text in texts):
            return False  # the usual case, without compiling a pattern for each option
        return all(
            re.search(rf"\b(?i:{letter}) ?[^\w\s]\W{{0,8}}{re.escape(text)}", prompt)
            for letter, text in zip(self.letters, texts, strict=True)
        )

    def index_in(self, golds: Sequence[Gold]) -> Index | None:
        """The first column's gold, if it may be an index."""
        gold, *others = golds
        numbers = [int(text) for text in map(_text, gold.answers) if _INDEX.fullmatch(text)]
        is_index = gold.meaning == "index"
        if not (numbers or is_index) and is_number(gold.answers[0]) and _text(gold.answers[0]) in self.texts:
            return Index(gold.column, [], len(self.texts), True, "text")  # as 2.5 or -1, which no index is
        if not numbers or gold.meaning == "text" or (self.labels[0].isdecimal() and not is_index):
            return None
        may_be_text = not is_index and all(map(self._holding, numbers))
        if max(numbers) > len(self.texts):
            settled: Base | None = "text" if may_be_text else 0
        else:
            settled = self._reading_shown(numbers[0], others, may_be_text)
        return Index(gold.column, numbers, len(self.texts), may_be_text, settled)

    def _holding(self, number: int) -> set[int]:
        """The position of each option whose only number is this one."""
        digits = str(number)
        return {
            at for at, text in enumerate(self.texts) if digits in text and _DIGITS.findall(text) == [digits]
        }

    def _reading_shown(self, number: int, others: Sequence[Gold], may_be_text: bool) -> Base | None:
        """By another column that names the option, or by options such as "1) wood" and "2) tin"."""
        for other in others:
            if other.meaning != "text" and _INDEX.fullmatch(_text(other.answers[0])):
                continue
            named = self.named_by(other.answers[0], other.meaning)
            if named == {number}:
                return 0
            if may_be_text and named & self._holding(number):
                return "text"
            if named == {number - 1}:
                return 1
        labels = map(_NUMBER_LABEL.match, self.texts)
        return 1 if all(label and int(label[1]) == at for at, label in enumerate(labels, 1)) else None

    def letters_of(self, golds: Sequence[Gold], base: Base) -> str | list[str]:
        """The letters that the first column names. The others only settle what it leaves open."""
        gold, *others = golds
        letters = [self._letter_of(answer, gold, others, base) for answer in gold.answers]
        return letters[0] if len(letters) == 1 else letters

    def _letter_of(self, answer: Any, gold: Gold, others: Sequence[Gold], base: Base) -> str:
        positions = self.named_by(answer, gold.meaning, base)
        for other in others:
            agreed = positions & self.named_by(other.answers[0], other.meaning, base)
            positions = agreed or positions
        letters = [self.letters[position] for position in sorted(positions)]
        if len({self.texts[position] for position in positions}) > 1:
            other_reading = "answer_index" if _INDEX.fullmatch(_text(answer)) else "answer_letter"
            raise InputError(
                f"the answer {answer!r:.60} could be option {' or '.join(letters)}. Say how to read it, with "
                f"--column {other_reading}={gold.column} or --column answer_text={gold.column}"
            )
        if letters:
            return letters[0]
        if self._is_several_letters(_text(answer)):
            return _text(answer)
        first = 1 if base == 1 else 0
        raise InputError(
            f"the answer {answer!r:.60} is no letter, {first}-based index or text of the options "
            f"{self.texts!r:.200}. If they are not this question's options, rename their column, "
            "as with --column notes=options"
        )

    def _is_several_letters(self, answer: str) -> bool:
        """As "AC" or "A, C", where a question asks for all that apply."""
        letters = re.sub(r"[ ,]", "", answer)
        return len(letters) > 1 and self.labels == self.letters and set(letters) <= set(self.labels)

    def named_at_all_by(self, gold: Gold) -> set[int]:
        """The position of each option that one of the gold's answers names, under any base."""
        bases: tuple[Base, ...] = (0, 1, "text")
        readings = product(gold.answers, bases)
        return {at for answer, base in readings for at in self.named_by(answer, gold.meaning, base)}

    def named_by(self, gold: Any, meaning: Meaning, base: Base = 0) -> set[int]:
        """The position of each option that the gold could name: by label, by index or by text."""
        spelled = _text(gold)
        by_label = self._by_label(spelled)
        by_text = {position for position, text in enumerate(self.texts) if text == spelled}
        by_index = set()
        if base != "text" and _INDEX.fullmatch(spelled) and 0 <= int(spelled) - base < len(self.texts):
            by_index.add(int(spelled) - base)

        if meaning == "index":
            return by_index
        if meaning == "text":
            return by_text
        if meaning == "label" and by_label:
            return by_label
        if self.labels[0].isdecimal():
            by_index = set()  # the row numbers its options itself
        if by_index and is_number(gold) and not self.numeric:
            return by_index  # MMLU's 1 among "0", "4", "1" and "6"
        if found := by_label | by_index | by_text:
            return found
        return {position for position, text in enumerate(self.texts) if text.casefold() == spelled.casefold()}

    def _by_label(self, gold: str) -> set[int]:
        """For "B", "(b)" or "B) its text"."""
        match = _LABELLED_GOLD.fullmatch(gold)
        if match is None:
            return set()
        return {
            position
            for position, (label, text) in enumerate(zip(self.labels, self.texts, strict=True))
            if label.upper() == match["label"].upper() and match["text"] in (None, "", text)
        }


def parse_options(value: Any) -> Options | None:
    """None for a value that is no list of alternatives, such as a mapping of settings."""
    match value:
        case str():
            return _from_list(_split(value.strip()))
        case {"text": [*texts], "label": [*labels]} if len(texts) == len(labels):
            return _from_pairs(list(zip(labels, texts, strict=True)))
        case {"text": [*texts]}:
            return _from_list(texts)
        case Mapping():
            # Parquet gives every row the labels of the longest, with nulls.
            pairs = [(label, text) for label, text in value.items() if text is not None]
            return _from_pairs(sorted(pairs, key=lambda pair: _label_order(pair[0])))
        case [*items] if all(isinstance(item, Mapping) and "text" in item for item in items):
            if all("label" in item for item in items):
                return _from_pairs([(item["label"], item["text"]) for item in items])
            return _from_list([item["text"] for item in items])
        case [*items]:
            return _from_list(items)
    return None


def _from_pairs(pairs: Sequence[tuple[Any, Any]]) -> Options | None:
    labels = [_text(label).strip("().") for label, _ in pairs]
    options = _from_list([text for _, text in pairs])
    if options is None or not all(len(label) == 1 or label.isdecimal() for label in labels):
        return None
    return options._replace(labels=labels)


def _from_list(items: Sequence[Any]) -> Options | None:
    if len(items) < 2 or not all(isinstance(item, str | int | float | None) for item in items):
        return None
    texts = [_text(item) for item in items]
    letters = _letters(len(texts))
    texts = _without_labels(texts, letters)
    return Options(texts, list(letters), numeric=any(map(is_number, items)))


def _without_labels(texts: list[str], letters: list[str]) -> list[str]:
    """Only if each text starts with its own letter. AQuA has some twice, as in "A)A)21"."""
    if not _FIRST_LABEL.match(texts[0]):
        return texts  # the usual case, without building a pattern
    bare = []
    for text, letter in zip(texts, letters, strict=True):
        label = re.match(f"(?:{_LABEL.format(letter)})+", text, re.I)
        if label is None:
            return texts
        bare.append(text[label.end() :])
    return bare


def _split(text: str) -> list[str]:
    """Options that share one cell."""
    if first := _FIRST_LABEL.match(text):
        # A comma or line break before a label is surer than a space, which "f ( b )" has too.
        for gap in (r"[,;|\n]\s?", r"\s"):
            if len(items := _split_at_labels(text, first[0].rstrip(), gap)) > 1:
                return items
    for separator in ("\n", "|", ";", ", ", ","):
        if separator in text:
            return [item for item in text.split(separator) if item.strip()]
    return [text]


def _split_at_labels(text: str, first_label: str, gap: str) -> list[str]:
    items = []
    for letter in ascii_uppercase[1:]:
        label = first_label.replace("A", letter).replace("a", letter.lower())
        found = re.search(f"{gap}(?={re.escape(label)})", text)
        if found is None:
            break
        items.append(text[: found.start()])
        text = text[found.end() :]
    return [*items, text]


@lru_cache(64)
def _letters(length: int) -> list[str]:
    """A to Z, then AA, as a spreadsheet names its columns."""

    def endless() -> Iterator[str]:
        for width in count(1):
            yield from map("".join, product(ascii_uppercase, repeat=width))

    return list(islice(endless(), length))


def _label_order(label: Any) -> tuple[int, str]:
    return len(str(label)), str(label)


def _text(value: Any) -> str:
    return str(as_typed(value)).strip()
