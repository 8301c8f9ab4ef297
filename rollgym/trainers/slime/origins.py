"""Finds the row and the evaluation set that a sample comes from.

slime drops a row's top-level `data_source`, and does not tell a generate function which evaluation set
it is playing. So the files are read once more, and samples are matched to their rows by content.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollgym.data.columns import source_of
from rollgym.data.rows import Row
from rollgym.data.survey import Survey
from rollgym.errors import InputError
from rollgym.trainers.slime.rows import KeptColumns
from rollgym.trainers.slime.samples import ADDED_METADATA

#: The sampling parameters that tell two sets of the same rows apart, and a set's name for each.
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_new_tokens": "max_response_len",
}


class SampleOrigin(NamedTuple):
    #: The sample's group, which is empty if it is not known, and its number in that group.
    group: str
    number: int
    group_size: int
    #: The source that the task gets, if the sample's metadata names none.
    source: str
    #: Set if another evaluation set has the same source, so that the record must tell the two apart.
    set_name: str | None = None
    #: Its file, if that is known.
    file: "_Rows | None" = None


class Origins:
    """Reads the files when it is made. `routed` says that a row's source decides how it is played."""

    def __init__(self, args: Any, *, routed: bool) -> None:
        self._args, self._routed = args, routed
        self._training = _Rows(args, args, args.prompt_data) if _reads_prompt_data(args) else None
        sets = getattr(args, "eval_datasets", None) or ()
        self._sets = [_Rows(args, settings, settings.path) for settings in sets]
        self._sets_of_source = Counter(
            source or rows.settings.name for rows in self._sets for source in rows.all_sources
        )
        files = filter(None, [self._training, *self._sets])
        self.survey = Survey({rows: partial(rows.columns.read, rows.path) for rows in files})
        self._ties: Counter[tuple[bytes, int]] = Counter()

    def of_training(self, sample: Any) -> SampleOrigin:
        size = getattr(self._args, "n_samples_per_prompt", None) or 1
        source = self._source(self._training, sample) if self._training else ""
        if self._training and self._routed:
            source = source or Path(self._args.prompt_data.partition("@[")[0]).stem
        group = "" if sample.group_index is None else str(sample.group_index)
        return SampleOrigin(group, (sample.index or 0) % size, size, source or "slime", file=self._training)

    def of_evaluation(self, sample: Any, sampling_params: Mapping[str, Any]) -> SampleOrigin:
        index = sample.index or 0
        rows = self._set_of(sample, sampling_params)
        if rows is None:  # a rollout function of the user's own made the sample
            size = getattr(self._args, "n_samples_per_eval_prompt", None) or 1
            return SampleOrigin("", index % size, size, "slime")
        name = rows.settings.name
        row, number = divmod(index, rows.samples_per_row)
        source = self._source(rows, sample) or name
        set_name = name if self._sets_of_source[source] > 1 else None
        return SampleOrigin(f"eval-{name}-{row}", number, rows.samples_per_row, source, set_name, rows)

    def _set_of(self, sample: Any, sampling_params: Mapping[str, Any]) -> "_Rows | None":
        holding = [rows for rows in self._sets if rows.could_give(sample, sampling_params)]
        # Sets may overlap. Positions settle that, unless slime's length filter has shifted them.
        candidates = [rows for rows in holding if rows.has_at_its_index(sample)] or holding
        if len(candidates) < 2:
            return next(iter(candidates), None)
        # These sets ask for the very same sample, so it only matters that each gets one.
        tie = candidates[0].digest_of(sample), sample.index
        self._ties[tie] += 1
        return candidates[(self._ties[tie] - 1) % len(candidates)]

    def _source(self, rows: "_Rows", sample: Any) -> str:
        if named := _named_in(sample.metadata or {}):
            return named
        sources = rows.sources.get(rows.digest_of(sample), set())
        if len(sources) > 1 and self._routed:
            raise InputError(
                f"{rows.path}: rows of the sources {sorted(sources)} look the same once slime has read them, "
                "so they cannot be routed. Put `data_source` in each row's metadata column"
            )
        return next(iter(sources)) if len(sources) == 1 else ""


class _Rows:
    """One file's rows, each as a digest of what slime keeps of it. `settings` names the columns."""

    def __init__(self, args: Any, settings: Any, path: str) -> None:
        from slime.utils.data import read_file

        self.settings, self.path = settings, path
        self.samples_per_row = getattr(settings, "n_samples_per_eval_prompt", None) or 1
        self._overrides = getattr(settings, "metadata_overrides", None) or {}
        self._keeps_prompts = not (args.apply_chat_template or args.multimodal_keys)
        self._digests: list[bytes] = []
        #: The sources of the rows with each digest, where "" stands for none.
        self.sources: dict[bytes, set[str]] = {}
        self.columns = KeptColumns.of(settings)
        for number, row in enumerate(read_file(path), 1):
            metadata = row.get(settings.metadata_key) or {}
            if not isinstance(metadata, dict):
                raise InputError(
                    f"{path}: slime needs a mapping in the column {settings.metadata_key!r}, not "
                    f"{metadata!r:.60}. Pass --metadata-key another column, which may be an absent one"
                )
            with Row(f"{path}, row {number}", row).blame():
                self.columns.refuse_loss(row)
            metadata |= self._overrides
            digest = self._digest(row.get(settings.input_key), row.get(settings.label_key), metadata)
            self._digests.append(digest)
            self.sources.setdefault(digest, set()).add(_named_in(metadata) or source_of(row))

    @property
    def all_sources(self) -> set[str]:
        return set().union(*self.sources.values())

    def digest_of(self, sample: Any) -> bytes:
        return self._digest(sample.prompt, sample.label, sample.metadata or {})

    def could_give(self, sample: Any, sampling_params: Mapping[str, Any]) -> bool:
        return (
            all(sampling_params.get(key) == getattr(self.settings, name) for key, name in _SAMPLING.items())
            and sample.generate_function_path == self.settings.custom_generate_function_path
            and self.digest_of(sample) in self.sources
        )

    def has_at_its_index(self, sample: Any) -> bool:
        row = (sample.index or 0) // self.samples_per_row
        return self._digests[row : row + 1] == [self.digest_of(sample)]

    def _digest(self, prompt: str | Sequence[Any] | None, label: Any, metadata: Mapping[str, Any]) -> bytes:
        own = {key: value for key, value in metadata.items() if key not in (*ADDED_METADATA, "tools")}
        kept = prompt if self._keeps_prompts else None, label, own
        return hashlib.sha256(repr(kept).encode()).digest()


def _named_in(metadata: Mapping[str, Any]) -> str:
    return source_of(metadata) or metadata.get("source_name") or ""


def _reads_prompt_data(args: Any) -> bool:
    """A data source of the user's own may mean anything by --prompt-data."""
    data_source = getattr(args, "data_source_path", None) or "slime."
    return bool(getattr(args, "prompt_data", None)) and data_source.startswith("slime.")
