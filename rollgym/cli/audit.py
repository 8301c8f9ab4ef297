"""rollgym audit"""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rollgym.cli.terminal import progress_bar, say
from rollgym.errors import InputError

_STOPS = ("</search>", "</answer>")


def audit(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="DIR|FILE", help="A run folder, or another pipeline's JSON lines or slime dump."
        ),
    ],
    model: Annotated[
        str | None, Option(help="Recompute each sampled token's log-prob with this model.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="By default, the run's or the model's.")] = None,
    tolerance: Annotated[float, Option(min=0, help="The largest difference in log-prob that passes.")] = 1e-3,
    weight_version: Annotated[
        list[str] | None, Option(help="A weight version that the model stands for. Repeatable.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        Option(metavar="TAG", help=f"For a file. Repeatable; by default {' and '.join(_STOPS)}."),
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="For a file: of its log-probs. By default 1.")
    ] = None,
    device: Annotated[str | None, Option(help="By default cuda, mps or cpu.")] = None,
) -> None:
    """Check a run's tokens, masks and log-probs."""
    from rollgym.analysis.audit.folder import audit_folder

    model = model and model.removeprefix("hf:")
    if path.is_file():
        if weight_version:
            raise InputError("--weight-version is for a run folder; a file records none")
        return _audit_file(
            path, model, tokenizer, device, tolerance, stop or list(_STOPS), temperature or 1.0
        )
    if stop or temperature is not None:
        raise InputError("--stop and --temperature are for a file; a run folder has recorded both")
    done = count(1)
    with progress_bar("audited") as update:
        verdict = audit_folder(
            path,
            model=model,
            tokenizer=tokenizer,
            device=device,
            tolerance=tolerance,
            versions=weight_version or (),
            on_episode=lambda: update(next(done), None, 0),
        )
    if verdict.failure:
        say(f"audit failed: {verdict.failure}", "bold red")
        raise typer.Exit(1)
    result = verdict.audit
    structure = "masks, checksums, text and stop tags" if result.tokenizer else "masks and checksums"
    say(f"audit passed: {result.episodes} episodes, {result.sampled} sampled tokens", "bold green")
    say(f"  structure: {structure} agree")
    if result.recomputed:
        say(f"  log-probs: {result.recomputed} recomputed, largest difference {result.largest_error:.1e}")
    for reason, tokens in result.unchecked.items():
        say(f"  unchecked: the log-probs of {tokens} tokens ({reason})", "yellow")
    for note in verdict.notes:
        say(f"  {note}", "yellow")
    return None


def _audit_file(
    path: Path,
    model: str | None,
    tokenizer: str | None,
    device: str | None,
    tolerance: float,
    stops: list[str],
    temperature: float,
) -> None:
    from rollgym.analysis.audit.checks import Audit
    from rollgym.analysis.audit.outside import KINDS, OutsideAudit
    from rollgym.policies.hf.loading import load_model
    from rollgym.policies.tokenizer import Tokenizer

    if not (tokenizer or model) or "" in stops:
        raise InputError(
            "to find stop tags in a file's ids, name its --tokenizer or --model, and no empty tag"
        )
    checks = Audit(Tokenizer.load(tokenizer or model), model and load_model(model, device), tolerance)
    outside = OutsideAudit(checks, stops, temperature)
    with progress_bar("audited") as update:
        for _ in outside.check_file(path):
            update(outside.episodes, None, 0)
    outcome, style = ("failed", "bold red") if outside.failed else ("passed", "bold green")
    say(f"audit {outcome}: {outside.episodes} episodes, {outside.trained} trained tokens", style)
    for kind, tally in outside.found.items():
        say(f"  in {tally.episodes} episodes, {KINDS[kind]}\n    first: {tally.first}", "yellow")
    say(f"  {outside.after_stop} trained tokens follow {' or '.join(stops)}")
    if outside.largest_drift:
        say(
            f"  log-probs: the largest difference is {outside.largest_drift:.2g}. "
            "If they were sampled in half precision, raise --tolerance."
        )
    elif checks.recomputed:
        say(f"  log-probs: {checks.recomputed} agree, within {checks.largest_error:.1e}")
    if not model or outside.unchecked:
        why = f"{outside.unchecked} episodes lack log-probs or a prompt" if model else "that needs --model"
        say(f"  unchecked: drift, since {why}", "yellow")
    if outside.failed:
        raise typer.Exit(1)
