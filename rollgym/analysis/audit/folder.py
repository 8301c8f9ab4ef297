"""Reads a run folder, and audits its episodes."""

from collections.abc import Callable, Collection
from pathlib import Path

from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.result import AuditResult, Fault, Problem
from rollgym.errors import InputError
from rollgym.policies.hf.loading import load_model
from rollgym.rollout.record import Record
from rollgym.runs.folder import TRAJECTORIES, read_choices, read_lines, read_records, read_settings
from rollgym.runs.json_lines import BadLine
from rollgym.runs.settings.description import has_chat_api
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer


def audit_folder(
    folder: Path,
    *,
    model: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    tolerance: float = 1e-3,
    versions: Collection[str] = (),
    progress: Callable[[int], None] = lambda episodes: None,
) -> AuditResult:
    """Audit a run's episodes as far as the first bad one."""
    if has_chat_api(read_settings(folder)):
        raise InputError(
            f"{folder} is unchecked: a chat API played it, so it holds text and no token ids to audit"
        )
    audit = Audit(tolerance=tolerance, tries=read_choices(folder))
    result = audit.result
    try:
        audit.tokenizer = load_run_tokenizer(folder, tokenizer, fallback=model)
    except NoTokenizer as why:
        result.notes.append(f"unchecked: text and stop tags, since {why}; name a copy with --tokenizer")
    try:
        if model:
            audit.versions = _versions_to_check(folder, versions, result.notes)
            audit.model = load_model(model, device)
        failure = _first_failure(folder, audit, progress)
    except BadLine as error:
        failure = str(error)
    if failure:
        result.add_fault(Fault.BAD_RECORD, failure)
    elif not result.episodes:
        raise InputError(f"{folder / TRAJECTORIES} holds no episodes")
    return result


def _first_failure(folder: Path, audit: Audit, progress: Callable[[int], None]) -> str | None:
    seen = set()
    for number, _, record in read_lines(folder):
        if record is None:
            audit.result.notes.append(f"unchecked: line {number}, which is only partly written")
            continue
        problem = Problem(None, "the episode is stored twice") if record.key in seen else audit.check(record)
        if problem:
            return problem.describe(f"{_name(record)} (line {number})")
        if not record.split:  # training comes back to its tasks
            seen.add(record.key)
        progress(audit.result.episodes)
    return None


def _name(record: Record) -> str:
    name = f"source {record.source}, task {record.task_id}, sample {record.sample}"
    return f"{name}, step {record.step}" if record.split else name


def _versions_to_check(folder: Path, given: Collection[str], notes: list[str]) -> Collection[str] | None:
    """The weight versions that the model stands for. None is all of them."""
    segments = (segment for record in read_records(folder) for segment in record.segments)
    present = sorted({span.version for segment in segments for span in segment.weight_versions or ()})
    if unknown := sorted(set(given).difference(present)):
        raise InputError(
            f"the run has no weight version {unknown[0]!r}; it has {', '.join(present) or 'none'}"
        )
    if given:
        return given
    if len(present) <= 1:
        return None
    notes.append(
        f"the run holds weight versions {', '.join(present)}; say which the model is with --weight-version"
    )
    return ()
