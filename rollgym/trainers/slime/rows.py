"""slime's rows: it keeps three columns of each, which must hold all of the problem."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollgym.core.task import Rendered
from rollgym.data.columns import PROMPT, QUESTION, bare_task, is_blank, plain, source_of, with_source
from rollgym.data.columns.choices import index_of, options_of
from rollgym.data.columns.media import refuse_media_columns
from rollgym.data.columns.names import AROUND_QUESTION, INDEX_FROM, has_column
from rollgym.data.columns.prompts import text_of, whole_prompt
from rollgym.data.rows import Row, read_rows
from rollgym.envs.code.formats import read_suite
from rollgym.envs.code.judging import read_checker
from rollgym.envs.code.languages import other_language
from rollgym.errors import InputError


class KeptColumns:
    """The columns that slime's flags name."""

    def __init__(self, prompt: str | None, label: str | None, metadata: str | None) -> None:
        self._prompt, self._label, self._metadata = prompt, label, metadata

    @classmethod
    def of(cls, settings: Any) -> "KeptColumns":
        """From slime's flags, or an evaluation set's settings."""
        return cls(*(getattr(settings, f"{kind}_key", None) for kind in ("input", "label", "metadata")))

    def as_row(self, prompt: Any, label: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Their values, under our names. A prompt in the metadata would outrank the real one."""
        row = {key: value for key, value in metadata.items() if key not in PROMPT}
        is_question = self._prompt in QUESTION and not isinstance(prompt, Rendered)
        row["question" if is_question else "prompt"] = prompt
        if label is not None:
            row[self._label if self._label in INDEX_FROM else "reward_model"] = label
        return row

    def _of(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        metadata = row.get(self._metadata)
        metadata = metadata if isinstance(metadata, Mapping) else {}
        return self.as_row(row.get(self._prompt), row.get(self._label), metadata)

    def read(self, path: str) -> Iterator[Row]:
        """All of a file, even where the path ends in a slice such as `@[:100]`."""
        for row in read_rows(Path(path.partition("@[")[0])):
            yield row._replace(fields=dict(with_source(self._of(row.fields), source_of(row.fields))))

    def refuse_loss(self, row: Mapping[str, Any]) -> None:
        """Refuse a row that has part of its problem in a column that slime drops."""
        kept = self._of(row)
        named = (self._prompt, self._label, self._metadata, *PROMPT, *kept)
        dropped = {key: value for key, value in row.items() if key not in named and not is_blank(value)}
        refuse_media_columns(dropped)
        has_parts = has_column(dropped, (*QUESTION, *AROUND_QUESTION)) or options_of(dropped | kept)
        lacks_parts = has_parts and not is_blank(row.get(self._prompt or "")) and _lacks_parts(kept, dropped)
        if lacks_parts or _changes_how_code_is_judged(kept, dropped):
            raise InputError(
                f"slime drops the columns {list(dropped)}, and part of the problem with them. Move its "
                "question, context, options, language and checker into the column "
                f"{self._metadata or 'metadata'!r}"
            )


def _lacks_parts(kept: Mapping[str, Any], dropped: Mapping[str, Any]) -> bool:
    kept, whole = plain(dict(kept)), plain({**dropped, **kept})
    prompt = bare_task(kept, 0).prompt
    shown = whole_prompt(prompt, kept, searches=True)
    options = None if options_of(kept) else options_of(whole)
    lacks_options = options and (index_of(whole) or not options.are_listed_in(text_of(shown)))
    return bool(lacks_options) or whole_prompt(prompt, whole, searches=True) != shown


def _changes_how_code_is_judged(kept: Mapping[str, Any], dropped: Mapping[str, Any]) -> bool:
    """Whether the row has a program's tests, and loses its language, its checker or the like."""
    with suppress(InputError):  # which is for a way of judging that cannot be honoured
        if not (other_language(dropped) or read_checker(dropped, "stdin")):
            return False
    try:
        return bool(read_suite(kept).cases)
    except InputError:
        return False
