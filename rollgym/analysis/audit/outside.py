"""Audits the ids, masks and log-probs of rollouts that another pipeline made."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.options import LogprobOptions, open_reference
from rollgym.analysis.audit.result import AuditFault, AuditResult
from rollgym.analysis.audit.rollouts import Rollout, read_rollout
from rollgym.data.rows import Row, read_rows
from rollgym.errors import InputError, first_line
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.columns import Problem
from rollgym.rollout.segments import EnvSegment, EpisodeSequence, PolicySegment, Segment

_STORAGES = {
    "Long": "<i8",
    "Int": "<i4",
    "Byte": "u1",
    "Bool": "?",
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
}


class _Inert:
    """Stands for any class or function, and takes whatever a pickle does to it."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_dump(path: Path) -> Iterator[Row]:
    """Read what slime's --save-debug-rollout-data wrote. Nothing that the pickle names is imported."""
    try:
        with zipfile.ZipFile(path) as archive:
            [root] = (
                name.removesuffix("data.pkl") for name in archive.namelist() if name.endswith("/data.pkl")
            )
            with archive.open(f"{root}data.pkl") as file:
                samples = _Unpickler(file).load()["samples"]
            for number, sample in enumerate(samples):
                fields = {name: _vector(value, archive, root) for name, value in sample.items()}
                yield Row(f"{path}, sample {number}", fields)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path}: not a rollout dump of slime's: {first_line(error)}") from None


def _vector(value: Any, archive: zipfile.ZipFile, root: str) -> Any:
    """A tensor of one dimension as a list, and anything else as it is."""
    if type(value).__name__ != "_rebuild_tensor_v2":
        return value
    (_, storage, key, *_), offset, shape, strides, *_ = value.arguments
    if len(shape) != 1 or (kind := _STORAGES.get(storage.__name__.removesuffix("Storage"))) is None:
        return value
    stored = np.frombuffer(archive.read(f"{root}data/{key}"), kind)
    return stored[offset :: strides[0] or 1][: shape[0]].tolist()


def audit_file(
    path: Path,
    options: LogprobOptions,
    *,
    stops: Sequence[str],
    temperature: float,
    tokenizer: str | None = None,
    progress: Callable[[int], None] = lambda episodes: None,
) -> AuditResult:
    """Audit every episode of a file, to show how common each fault is."""
    if not (tokenizer or options.model) or "" in stops:
        raise InputError(
            "to find stop tags in a file's ids, name its --tokenizer or --model, and no empty tag"
        )
    name = tokenizer or options.local_model
    sample = options.choose(range(sum(1 for _ in _rows(path)))) if options.sample else None
    result = AuditResult(precision=options.precision)
    with open_reference(options, Tokenizer.load(name) if name else None) as (reference, loaded):
        assert loaded is not None  # it was named, or it is the server's
        audit = Audit(loaded, reference, options.tolerance, result=result)
        for number, row in enumerate(_rows(path)):
            with row.blame():
                rollout = read_rollout(row.fields, loaded)
                if uneven := _uneven_lengths(rollout):
                    result.episodes += 1
                    found = [(AuditFault.LENGTHS, uneven)]
                else:
                    found = audit.check_outside(
                        _to_sequence(rollout, stops, temperature),
                        has_logprobs=rollout.logprobs is not None,
                        name=row.location,
                        in_sample=sample is None or number in sample,
                    )
            result.padded += rollout.was_padded
            if rollout.trained_padding:
                problem = Problem(len(rollout.response), f"the mask is 1 on {rollout.trained_padding} pads")
                found.append((AuditFault.PADDING, problem))
            # In reverse, so that the first problem of each kind is the one that stays.
            for fault, problem in dict(reversed(found)).items():
                result.add_fault(fault, problem.describe(row.location))
            progress(result.episodes)
    if not result.episodes:
        raise InputError(f"{path} holds no episodes")
    return audit.conclude()


def _rows(path: Path) -> Iterator[Row]:
    """A line that rollgym wrote may hold further sequences, each of which is a row here."""
    for row in read_dump(path) if zipfile.is_zipfile(path) else read_rows(path):
        yield row
        for number, fields in enumerate(row.fields.get("later_sequences") or (), 2):
            yield row._replace(fields=fields, location=f"{row.location}, sequence {number}")


def _uneven_lengths(rollout: Rollout) -> Problem | None:
    ids, masks = len(rollout.response), len(rollout.mask)
    if masks == ids and (rollout.logprobs is None or len(rollout.logprobs) == ids):
        return None
    return Problem(None, f"{ids} ids, {masks} mask entries and {len(rollout.logprobs or ())} log-probs")


def _to_sequence(rollout: Rollout, stops: Sequence[str], temperature: float) -> EpisodeSequence:
    """Take each stretch of the mask for a turn or an observation."""
    logprobs = rollout.logprobs or [0.0] * len(rollout.response)
    segments: list[Segment] = []
    for trained, stretch in groupby(rollout.mask):
        start = segments[-1].end if segments else 0
        end = start + len(list(stretch))
        ids = tuple(rollout.response[start:end])
        segment: Segment = EnvSegment(ids=ids, text="")
        if trained:
            segment = PolicySegment(
                ids=ids,
                text="",
                logprobs=tuple(logprobs[start:end]),
                finish="eos",
                stop=tuple(stops),
                temperature=temperature,
                logprob_kind="tempered",
                crc=0,
            )
        segments.append(segment.placed_at(start))
    return EpisodeSequence(prompt=tuple(rollout.prompt), segments=tuple(segments))
