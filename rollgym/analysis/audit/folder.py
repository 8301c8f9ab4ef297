"""Audits a run folder."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from rollgym.analysis.audit.checks import Audit, Problem
from rollgym.errors import InputError
from rollgym.policies.hf.loading import load_model
from rollgym.policies.tokenizer import Tokenizer
from rollgym.runs.folder import TRAJECTORIES, read_choices, read_lines, read_settings
from rollgym.runs.json_lines import BadLine


@dataclass
class Verdict:
    audit: Audit
    failure: str | None = None
    notes: list[str] = field(default_factory=list)


def audit_folder(
    folder: Path,
    *,
    model: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    tolerance: float = 1e-3,
    versions: Collection[str] = (),
    on_episode: Callable[[], None] = lambda: None,
) -> Verdict:
    """Stops at the first bad episode."""
    if not tolerance >= 0:
        raise InputError(f"the tolerance must be 0 or more, not {tolerance}")
    verdict = Verdict(audit := Audit(tolerance=tolerance, tries=read_choices(folder)))
    audit.tokenizer = find_tokenizer(folder, tokenizer, model, verdict.notes)
    try:
        if model:
            audit.versions = _versions_to_check(folder, versions, verdict.notes)
            audit.model = load_model(model, device)
        seen = set()
        for number, _, record in read_lines(folder):
            if record is None:
                verdict.notes.append(f"unchecked: line {number}, which is only partly written")
                continue
            problem = (
                Problem(None, "the episode is stored twice") if record.key in seen else audit.check(record)
            )
            if not record.split:  # training comes back to its tasks
                seen.add(record.key)
            if problem:
                place = "" if problem.position is None else f", position {problem.position}"
                name = f"source {record.source}, task {record.task_id}, sample {record.sample}"
                name += f", step {record.step}" if record.split else ""
                verdict.failure = f"{name} (line {number}){place}: {problem.text}"
                return verdict
            on_episode()
    except BadLine as error:
        verdict.failure = str(error)
        return verdict
    if not audit.episodes:
        raise InputError(f"{folder / TRAJECTORIES} holds no episodes")
    return verdict


def find_tokenizer(folder: Path, given: str | None, model: str | None, notes: list[str]) -> Tokenizer | None:
    stored = read_settings(folder)
    fingerprint = stored.get("fingerprints", {}).get("tokenizer")
    why = "the run names no tokenizer"
    for name in [given] if given else filter(None, (stored.get("tokenizer"), model)):
        try:
            tokenizer = Tokenizer.load(name)
            if fingerprint in (None, tokenizer.fingerprint):
                return tokenizer
            raise InputError(f"the tokenizer {name!r} is not the one that the run used")
        except InputError as error:
            if given:
                raise
            why = str(error)
    notes.append(f"unchecked: text and stop tags, since {why}; name a copy with --tokenizer")
    return None


def _versions_to_check(folder: Path, given: Collection[str], notes: list[str]) -> Collection[str] | None:
    segments = (segment for _, _, record in read_lines(folder) if record for segment in record.segments)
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
