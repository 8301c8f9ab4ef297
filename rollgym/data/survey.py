"""What only a whole file shows of its rows: where its indexes start, and which prompts are instructions.

A file is read for this only once one of its rows raises the question, and then only once.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from rollgym.data.columns import PROMPT, QUESTION, pick, plain, plain_name, source_of
from rollgym.data.columns.choices import index_of
from rollgym.data.columns.names import INDEX_FROM
from rollgym.data.columns.options import Base, Index
from rollgym.data.rows import Row
from rollgym.errors import InputError

#: Rows that lack both the first and the last index are refused once chance would do that this seldom.
_UNLIKELY = 0.05


@dataclass
class _Tally:
    """The whole-number golds of one source in one file."""

    #: The first row that shows each reading.
    shown: dict[Base, str] = field(default_factory=dict)
    #: The first row whose gold is the number of its options, but also the text of one.
    doubtful: str | None = None
    #: Whether some gold is no option's text, and so must be an index.
    has_index: bool = False
    #: That the right option would never be the first. It is the same for the last.
    chance: float = 1.0

    def add(self, index: Index, location: str) -> None:
        if index.settled == 0 and max(index.numbers) > index.size:
            return  # it names no option, whatever the base
        self.chance *= 1 - 1 / index.size
        self.has_index |= not index.may_be_text
        if index.settled is not None:
            self.shown.setdefault(index.settled, location)
            return
        if 0 in index.numbers:
            self.shown.setdefault(0, location)
        if index.size in index.numbers and index.may_be_text:
            self.doubtful = self.doubtful or location
        elif index.size in index.numbers:
            self.shown.setdefault(1, location)

    @property
    def bases(self) -> dict[Base, str]:
        return {base: location for base, location in self.shown.items() if base != "text"}


class _File:
    """The rows of a file or a data set."""

    def __init__(self, read: Callable[[], Iterable[Row]]) -> None:
        self._read = read
        #: Why the rows could not be read to their end.
        self.broken: InputError | None = None

    @cached_property
    def tallies(self) -> dict[str, _Tally]:
        """By the source that the rows name."""
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        for row in self._rows():
            with suppress(InputError):  # a row is refused when its own turn comes
                if (index := index_of(row.fields)) and plain_name(index.column) not in INDEX_FROM:
                    tallies[source_of(row.fields)].add(index, row.location)
        return dict(tallies)

    @cached_property
    def bases(self) -> dict[Base, str]:
        return _bases_of(self.tallies.values())

    @cached_property
    def has_index(self) -> bool:
        return any(tally.has_index for tally in self.tallies.values())

    @cached_property
    def shared_prompts(self) -> set[int]:
        """The hash of each prompt that rows with different questions have."""
        first: dict[int, int] = {}
        shared = set()
        for row in self._rows():
            with suppress(InputError):
                prompt, question = _hash_of(row.fields, PROMPT), _hash_of(row.fields, QUESTION)
                if first.setdefault(prompt, question) != question:
                    shared.add(prompt)
        return shared

    def _rows(self) -> Iterator[Row]:
        try:
            yield from self._read()
        except InputError as error:
            self.broken = error


class Survey:
    """Of the files or data sets that are read together. Each has a name, and a function that reads it."""

    def __init__(self, files: Mapping[Any, Callable[[], Iterable[Row]]]) -> None:
        self._files = {name: _File(read) for name, read in files.items()}

    def around(self, row: Mapping[str, Any], names: Collection[Hashable], source: str = "") -> "_Around":
        """The other rows, for a row that comes from one of these files, and perhaps from a known source."""
        return _Around(self, [self._files[name] for name in names if name in self._files], row, source)

    def base(self, file: _File, source: str) -> Base:
        """By the source's own rows, or else by those nearest to them. Raises `InputError` if in doubt."""
        own = file.tallies[source]
        if not own.has_index and ("text" in own.shown or (own.doubtful and not file.has_index)):
            return "text"
        if own.bases:
            return _agreed(own.bases)
        if file.broken:
            raise InputError(f"the rows that would show it cannot be read: {file.broken}")
        if near := file.bases or self._bases_by_source.get(source):
            base = _agreed(near)
        elif 1 in self._bases:
            raise InputError(f"no row of this file shows it, and {self._bases[1]} counts from 1")
        elif own.doubtful:
            raise InputError(f"{own.doubtful} has either an index from 1 or an option's text")
        else:
            base = 0
        # Among many sources, some lack an index by chance.
        chance = own.chance * len(self._tallies) if near or self._bases else self._chance
        if chance < _UNLIKELY:
            raise InputError("of its many rows, none has a 0, and none has the number of its options")
        return base

    @cached_property
    def _tallies(self) -> list[tuple[str, _Tally]]:
        return [each for file in self._files.values() for each in file.tallies.items()]

    @cached_property
    def _bases(self) -> dict[Base, str]:
        return _bases_of(tally for _, tally in self._tallies)

    @cached_property
    def _bases_by_source(self) -> dict[str, dict[Base, str]]:
        found: dict[str, dict[Base, str]] = {}
        for source, tally in self._tallies:
            if source:
                found[source] = tally.bases | found.get(source, {})
        return found

    @cached_property
    def _chance(self) -> float:
        return prod(tally.chance for _, tally in self._tallies)


class _Around(NamedTuple):
    survey: Survey
    files: list[_File]
    row: Mapping[str, Any]
    source: str

    def base_of(self, index: Index) -> Base:
        try:
            base = self._base(index)
            return base if base == 0 or self._is_as_stored(index) else 0
        except InputError as error:
            if not self._is_as_stored(index):
                return 0
            raise InputError(
                f"the answer {index.numbers[0]} could be an index from 0 or from 1: {error}. Say which, with "
                f"--column index_from_0={index.column} or --column index_from_1={index.column}, or by giving "
                "the column that name"
            ) from None

    def _is_as_stored(self, index: Index) -> bool:
        """False if the environment's own code made or shifted the index."""
        stored = index_of(self.row)
        return stored is not None and stored.numbers == index.numbers

    def _base(self, index: Index) -> Base:
        source = source_of(self.row) or self.source
        places = [(file, source) for file in self.files if source in file.tallies]
        places = places or [(file, other) for file in self.files for other in file.tallies]
        bases = {self.survey.base(*place) for place in places}
        if len(bases) == 1:
            return bases.pop()
        if bases:
            raise InputError("the files that it may come from count in different ways")
        if 0 in index.numbers:
            return 0
        broken = next((file.broken for file in self.files if file.broken), None)
        raise InputError(f"the other rows of its file are not at hand{f' ({broken})' if broken else ''}")

    def stated_base(self) -> dict[str, Any]:
        """The column that says so, if the row's gold is an index from 1 that only other rows show as one."""
        with suppress(InputError):
            index = index_of(self.row)
            if index and index.settled is None and index.column not in INDEX_FROM and self._base(index) == 1:
                return {"index_from_1": self.row[index.column]}
        return {}

    def share_the_prompt(self) -> bool:
        prompt = _hash_of(self.row, PROMPT)
        return any(prompt in file.shared_prompts for file in self.files)


def _bases_of(tallies: Iterable[_Tally]) -> dict[Base, str]:
    found: dict[Base, str] = {}
    for tally in tallies:
        found = tally.bases | found
    return found


def _agreed(bases: Mapping[Base, str]) -> Base:
    if len(bases) > 1:
        raise InputError(f"{bases[0]} counts from 0, and {bases[1]} from 1")
    return next(iter(bases))


def _hash_of(row: Mapping[str, Any], names: tuple[str, ...]) -> int:
    match plain(pick(row, names)):
        case [*messages] if all(isinstance(message, Mapping) for message in messages):
            return hash(repr([message.get("content") for message in messages]))
        case other:
            return hash(repr(other))
