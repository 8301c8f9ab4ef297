"""What is known around the row that is being read: from its file, its environment and its user.

A row passes through `task_from_row(row, index)`, which users override, and which may copy it or change it.
So this travels beside the row and not in it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from rollgym.data.columns.options import Base, Index


class OtherRows(Protocol):
    """What the rest of a row's file shows."""

    def base_of(self, index: Index) -> Base:
        """Raises `InputError` if the file does not show it."""

    def share_the_prompt(self) -> bool:
        """Whether rows with different questions have this row's prompt."""


class Scope(NamedTuple):
    #: The plain names of columns that are somebody else's to read.
    left_alone: frozenset[str] = frozenset()
    #: None for a row that stands by itself.
    other_rows: OtherRows | None = None


_NO_SCOPE = Scope()
_scope = ContextVar("scope", default=_NO_SCOPE)


def current() -> Scope:
    return _scope.get()


@contextmanager
def within(*, left_alone: Iterable[str] = (), other_rows: OtherRows | None = None) -> Iterator[None]:
    """Add to what is known, for the length of a block."""
    outer = _scope.get()
    token = _scope.set(Scope(outer.left_alone.union(left_alone), other_rows or outer.other_rows))
    try:
        yield
    finally:
        _scope.reset(token)
