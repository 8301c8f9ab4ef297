"""A table that picks a value by a task's source."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from rollgym.errors import InputError

T = TypeVar("T")
U = TypeVar("U")
#: The pattern that takes every source which no other does.
OTHERS = "*"


class BySource(Generic[T]):
    """A value for each pattern, which is a source's name or a glob. Patterns may share a value.

    A name outranks a glob, and any other glob outranks `*`. Between two globs there is no rank.
    """

    def __init__(self, patterns: Mapping[str, T]) -> None:
        self.patterns = dict(patterns)
        #: Each value once, in the order of the patterns.
        self.values = list({id(value): value for value in self.patterns.values()}.values())
        self._found: dict[str, T] = {}

    @classmethod
    def merging(cls, patterns: Mapping[str, T]) -> "BySource[T]":
        """A table in which patterns with equal values share one."""
        values = list(patterns.values())
        return cls({pattern: values[values.index(value)] for pattern, value in patterns.items()})

    def pick(self, source: str) -> T:
        if source not in self._found:
            self._found[source] = self.patterns[self._pattern_for(source)]
        return self._found[source]

    def map(self, convert: Callable[[T], U]) -> "BySource[U]":
        """The same table, with each value converted once."""
        return self.with_values([convert(value) for value in self.values])

    def with_values(self, values: list[U]) -> "BySource[U]":
        """The same table, with these in the places of its `values`."""
        new = dict(zip(map(id, self.values), values, strict=True))
        return BySource({pattern: new[id(value)] for pattern, value in self.patterns.items()})

    def _pattern_for(self, source: str) -> str:
        if source in self.patterns:
            return source
        globs = [glob for glob in self.patterns if glob != OTHERS and fnmatchcase(source, glob)]
        for rival in globs[1:]:
            if self.patterns[rival] is not self.patterns[globs[0]]:
                raise InputError(
                    f"the source {source!r} matches both the routes {globs[0]!r} and {rival!r}. "
                    "Narrow one of them, or give this source a route under its own name"
                )
        if globs:
            return globs[0]
        if OTHERS in self.patterns:
            return OTHERS
        raise InputError(
            f"no route for the source {source!r}; the routes are {', '.join(map(repr, self.patterns))}. "
            "A row without a `data_source` or `source` column gets its file's name, or its trainer's"
        )


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
