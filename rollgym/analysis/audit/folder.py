"""Reads a run folder, and audits its episodes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.options import LogprobOptions, open_reference
from rollgym.analysis.audit.result import AuditFault, AuditResult
from rollgym.errors import InputError
from rollgym.policies.precision import precision_named
from rollgym.rollout.trajectory import Trajectory, with_turns
from rollgym.runs.describing import choices_key
from rollgym.runs.description import read_description
from rollgym.runs.folder import TRAJECTORIES, planned_episodes, read_choices, read_lines
from rollgym.runs.json_lines import Damaged
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer


def audit_folder(
    folder: Path,
    options: LogprobOptions,
    *,
    tokenizer: str | None = None,
    versions: Collection[str] = (),
    progress: Callable[[int], None] = lambda episodes: None,
) -> AuditResult:
    """Audit a run's episodes as far as the first bad one."""
    description = read_description(folder)
    if description.known.chat_api:
        raise InputError(
            f"{folder} is unchecked: a chat API played it, so it holds text and no token ids to audit"
        )
    options = dataclasses.replace(
        options, precision=options.precision or precision_named(description.precision)
    )
    result = AuditResult(precision=options.precision)
    try:
        loaded = load_run_tokenizer(folder, tokenizer, fallback=options.local_model)
    except NoTokenizer as why:
        loaded = None
        result.notes.append(f"unchecked: text and stop tags, since {why}; name a copy with --tokenizer")
    try:
        checked, sample = _choose_episodes(folder, options, versions, result.notes)
    except Damaged as error:
        result.add_fault(AuditFault.BAD_RECORD, str(error))
        return result
    with open_reference(options, loaded) as (reference, _):
        audit = Audit(loaded, reference, options.tolerance, checked, read_choices(folder), result)
        failures = []
        for failure in _failures(folder, audit, sample):
            if failure:
                failures.append(failure)
            # One short episode may be too little to name the cause, so a few more are read.
            if failures and not audit.logprobs.needs_more_to_diagnose:
                break
            progress(result.episodes)
    if failures:
        result.add_fault(AuditFault.BAD_RECORD, failures[0])
    elif not result.episodes:
        raise InputError(f"{folder / TRAJECTORIES} holds no episodes")
    elif result.episodes < (planned := planned_episodes(folder, description) or 0):
        result.notes.append(f"the run is unfinished: it has {result.episodes} of {planned} episodes")
    return audit.conclude()


def _failures(folder: Path, audit: Audit, sample: Collection[int] | None) -> Iterator[str | None]:
    """For each episode, its first problem in words, or None. `sample` holds line numbers."""
    try:
        for number, _, record in read_lines(folder):
            if record is None:
                audit.result.notes.append(f"unchecked: line {number}, which is only partly written")
                continue
            name = f"{record.label} (line {number})"
            problem = audit.check(
                _with_stored_choices(record), name=name, in_sample=sample is None or number in sample
            )
            yield problem.describe(name) if problem else None
    except Damaged as error:
        yield str(error)


def _with_stored_choices(episode: Trajectory) -> Trajectory:
    """The episode with each constrained turn's choices under the name that its folder stores them by."""
    return with_turns(
        episode,
        lambda turn: replace(turn, choices=turn.choices and choices_key(episode.environment, turn.choices)),
    )


def _choose_episodes(
    folder: Path, options: LogprobOptions, given: Collection[str], notes: list[str]
) -> tuple[Collection[str] | None, Collection[int] | None]:
    """The weight versions that the model stands for, and the lines to recompute. None is all of them."""
    if not options.model:
        return None, None
    lines: dict[str | None, list[int]] = {}
    for number, _, record in read_lines(folder):
        for version in _versions_in(record) if record else ():
            lines.setdefault(version, []).append(number)
    versions = _versions_to_check(sorted(filter(None, lines)), given, notes)
    if options.sample is None:
        return versions, None
    checkable = {number for version in (lines if versions is None else versions) for number in lines[version]}
    return versions, options.choose(sorted(checkable))


def _versions_in(record: Trajectory) -> set[str | None]:
    """The weight versions that sampled an episode. None stands for tokens that have no version."""
    versions: set[str | None] = set()
    for segment in (segment for sequence in record.sequences for segment in sequence.segments):
        if segment.origin == "policy":
            versions.update([span.version for span in segment.weight_versions] or [None])
    return versions


def _versions_to_check(
    present: list[str], given: Collection[str], notes: list[str]
) -> Collection[str] | None:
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
