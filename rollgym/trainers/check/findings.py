"""What a check has found so far."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rollgym.errors import InputError, RollgymError, first_line


@dataclass
class Findings:
    passed: list[str] = field(default_factory=list)
    #: What may be meant, or could not be checked.
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    #: How many rows each source has, and the route that plays it.
    rows: Counter[tuple[str, str]] = field(default_factory=Counter)

    @contextmanager
    def catch(self, subject: str) -> Iterator[None]:
        """Note an error as a problem of `subject`, so that the other checks go on."""
        try:
            yield
        except Exception as error:
            each = error.args if isinstance(error, InputError) else [explain(error)]
            self.problems += (f"{subject}: {problem}" for problem in each)


def explain(error: Exception) -> str:
    if isinstance(error, RollgymError | OSError):
        return str(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(where.filename).name}, line {where.lineno}: {first_line(error)}"
