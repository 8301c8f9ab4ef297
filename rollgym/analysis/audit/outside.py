"""Audits the ids, masks and log-probs of rollouts that another pipeline made."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.logprobs.loading import open_reference
from rollgym.analysis.audit.options import LogprobOptions
from rollgym.analysis.audit.result import AuditResult, Fault
from rollgym.analysis.audit.rollouts import Rollout, read_rollout
from rollgym.analysis.audit.slime_dump import read_dump
from rollgym.data.rows import Row, read_rows
from rollgym.errors import InputError
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import SegmentRecord, SequenceRecord
from rollgym.runs.structure import Problem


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
                found = audit.check_outside(
                    _to_sequence(rollout, stops, temperature),
                    has_logprobs=rollout.logprobs is not None,
                    name=row.place,
                    in_sample=sample is None or number in sample,
                )
            result.padded += rollout.was_padded
            if rollout.trained_padding:
                problem = Problem(len(rollout.response), f"the mask is 1 on {rollout.trained_padding} pads")
                found.append((Fault.PADDING, problem))
            # In reverse, so that the first problem of each kind is the one that stays.
            for fault, problem in dict(reversed(found)).items():
                result.add_fault(fault, problem.describe(row.place))
            progress(result.episodes)
    if not result.episodes:
        raise InputError(f"{path} holds no episodes")
    return audit.conclude()


def _rows(path: Path) -> Iterator[Row]:
    """A line that rollgym wrote may hold further sequences, each of which is a row here."""
    for row in read_dump(path) if zipfile.is_zipfile(path) else read_rows(path):
        yield row
        for number, fields in enumerate(row.fields.get("later_sequences") or (), 2):
            yield row._replace(fields=fields, place=f"{row.place}, sequence {number}")


def _to_sequence(rollout: Rollout, stops: Sequence[str], temperature: float) -> SequenceRecord:
    """Take each stretch of the mask for a turn or an observation. Lengths that disagree give neither."""
    prompt, response, mask, logprobs = rollout.prompt, rollout.response, rollout.mask, rollout.logprobs
    segments = []
    if len(mask) == len(response) and (logprobs is None or len(logprobs) == len(response)):
        start = 0
        for trained, stretch in groupby(mask):
            end = start + len(list(stretch))
            segment = SegmentRecord("policy" if trained else "env", start, end, text="", stop=tuple(stops))
            segment.temperature, segment.logprob_kind = temperature, "tempered"
            segments.append(segment)
            start = end
    return SequenceRecord(
        prompt_ids=prompt, response_ids=response, loss_mask=mask, logprobs=logprobs or [], segments=segments
    )
