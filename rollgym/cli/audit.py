"""rollgym audit"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rollgym.cli.terminal import progress_bar, say
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.analysis.audit.result import AuditResult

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
    from rollgym.analysis.audit.outside import audit_file

    is_file = path.is_file()
    if is_file and weight_version:
        raise InputError("--weight-version is for a run folder; a file records none")
    if not is_file and (stop or temperature is not None):
        raise InputError("--stop and --temperature are for a file; a run folder has recorded both")
    stops = stop or list(_STOPS)
    if is_file:
        run_audit = partial(audit_file, stops=stops, temperature=temperature or 1.0)
    else:
        run_audit = partial(audit_folder, versions=weight_version or ())
    model = model and model.removeprefix("hf:")
    with progress_bar("audited") as update:
        result = run_audit(
            path,
            model=model,
            tokenizer=tokenizer,
            device=device,
            tolerance=tolerance,
            progress=lambda episodes: update(episodes, None, 0),
        )
    if is_file:
        _print_for_file(result, stops, had_model=bool(model))
    else:
        _print_for_folder(result)
    if result.failed:
        raise typer.Exit(1)


def _print_for_folder(result: "AuditResult") -> None:
    if result.failed:
        [tally] = result.faults.values()
        say(f"audit failed: {tally.first}", "bold red")
        return
    structure = "masks, checksums, text and stop tags" if result.text_checked else "masks and checksums"
    say(f"audit passed: {result.episodes} episodes, {result.sampled} sampled tokens", "bold green")
    say(f"  structure: {structure} agree")
    if result.recomputed:
        say(f"  log-probs: {result.recomputed} recomputed, largest difference {result.largest_error:.1e}")
    for reason, tokens in result.unchecked.items():
        say(f"  unchecked: the log-probs of {tokens} tokens ({reason})", "yellow")
    for note in result.notes:
        say(f"  {note}", "yellow")


def _print_for_file(result: "AuditResult", stops: list[str], *, had_model: bool) -> None:
    outcome, style = ("failed", "bold red") if result.failed else ("passed", "bold green")
    say(f"audit {outcome}: {result.episodes} episodes, {result.sampled} trained tokens", style)
    for fault, tally in result.faults.items():
        say(f"  in {tally.episodes} episodes, {fault.value}\n    first: {tally.first}", "yellow")
    say(f"  {result.after_stop} trained tokens follow {' or '.join(stops)}")
    if result.largest_drift:
        say(
            f"  log-probs: the largest difference is {result.largest_drift:.2g}. "
            "If they were sampled in half precision, raise --tolerance."
        )
    elif result.recomputed:
        say(f"  log-probs: {result.recomputed} agree, within {result.largest_error:.1e}")
    if not had_model:
        say("  unchecked: drift, since that needs --model", "yellow")
    elif result.unchecked_episodes:
        say(
            f"  unchecked: drift, since {result.unchecked_episodes} episodes lack log-probs or a prompt",
            "yellow",
        )
