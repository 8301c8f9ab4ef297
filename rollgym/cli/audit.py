"""rollgym audit"""

import math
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
    context: typer.Context,
    path: Annotated[
        Path,
        typer.Argument(
            metavar="DIR|FILE", help="A run folder, or another pipeline's JSON lines or slime dump."
        ),
    ],
    model: Annotated[
        str | None, Option(help="Recompute log-probs with this model, or the SGLang server at this address.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="A tokenizer's name or folder. By default, the run's or the model's.")
    ] = None,
    tolerance: Annotated[
        float,
        Option(
            min=0,
            help="The largest difference in log-prob that passes. "
            "Unless you give one, half precision is tested against its measured noise.",
        ),
    ] = 1e-3,
    weight_version: Annotated[
        list[str] | None, Option(help="A weight version that the model stands for. Repeatable.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        Option(metavar="TAG", help=f"For a file: a stop tag. Repeatable; by default {' and '.join(_STOPS)}."),
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="For a file: the temperature of its log-probs. By default 1.")
    ] = None,
    device: Annotated[str | None, Option(help="Where the model runs. By default cuda, mps or cpu.")] = None,
    precision: Annotated[
        str | None,
        Option(
            help="What the sampler ran in: float32, bfloat16 or float16. By default, what the run records."
        ),
    ] = None,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Recompute the log-probs of only N random episodes.")
    ] = None,
    seed: Annotated[int | None, Option(help="Chooses the sample. By default 0.")] = None,
) -> None:
    """Check a run's tokens, masks and log-probs."""
    from rollgym.analysis.audit.folder import audit_folder
    from rollgym.analysis.audit.options import LogprobOptions
    from rollgym.analysis.audit.outside import audit_file

    is_file = path.is_file()
    if is_file and weight_version:
        raise InputError("--weight-version is for a run folder; a file records none")
    if not is_file and (stop or temperature is not None):
        raise InputError("--stop and --temperature are for a file; a run folder has recorded both")
    if seed is not None and sample is None:
        raise InputError("--seed chooses the episodes for --sample, so it needs that")
    source = context.get_parameter_source("tolerance")
    options = LogprobOptions(
        model=model and model.removeprefix("hf:"),
        device=device,
        precision=precision,
        tolerance=None if source and source.name == "DEFAULT" else tolerance,
        sample=sample,
        seed=seed or 0,
    )
    stops = stop or list(_STOPS)
    with progress_bar("audited") as update:

        def progress(episodes: int) -> None:
            update(episodes, None, 0)

        if is_file:
            result = audit_file(
                path,
                options,
                stops=stops,
                temperature=temperature or 1.0,
                tokenizer=tokenizer,
                progress=progress,
            )
        else:
            versions = weight_version or ()
            result = audit_folder(path, options, tokenizer=tokenizer, versions=versions, progress=progress)
    if is_file:
        _print_for_file(result, stops, had_model=bool(model))
    else:
        print_audit(result)


def print_audit(result: "AuditResult") -> None:
    """Print the audit of a run folder, and exit with 1 if it failed."""
    if result.failed:
        say(f"audit failed: {next(iter(result.faults.values())).first}", "bold red")
        if result.diagnosis:
            _print_logprobs(result, "recomputed")
        raise typer.Exit(1)
    structure = "masks, checksums, text and stop tags" if result.text_checked else "masks and checksums"
    say(f"audit passed: {result.episodes} episodes, {result.sampled} sampled tokens", "bold green")
    say(f"  structure: {structure} agree")
    _print_logprobs(result, "recomputed")
    _print_unchecked(result)


def _print_for_file(result: "AuditResult", stops: list[str], *, had_model: bool) -> None:
    from rollgym.analysis.audit.result import AuditFault

    outcome, style = ("failed", "bold red") if result.failed else ("passed", "bold green")
    say(f"audit {outcome}: {result.episodes} episodes, {result.sampled} trained tokens", style)
    for fault, tally in result.faults.items():
        if fault is AuditFault.OVERALL_DRIFT:
            say(f"  {fault.value}", "yellow")
        else:
            say(f"  in {tally.episodes} episodes, {fault.value}\n    first: {tally.first}", "yellow")
    say(f"  {result.after_stop} trained tokens follow {' or '.join(stops)}")
    if result.padded:
        say(f"  padding was removed from {result.padded} episodes")
    _print_logprobs(result, "recomputed" if result.diagnosis else "agree")
    if not had_model:
        say("  unchecked: drift, since that needs --model", "yellow")
    else:
        if result.unchecked_episodes:
            lacking = f"{result.unchecked_episodes} episodes lack log-probs or a prompt"
            say(f"  unchecked: drift, since {lacking}", "yellow")
        _print_unchecked(result)
    if result.failed:
        raise typer.Exit(1)


def _print_logprobs(result: "AuditResult", outcome: str) -> None:
    from rollgym.analysis.audit.result import CLIP, Cause

    figures, noise, diagnosis = result.statistics, result.noise, result.diagnosis
    if figures is None:
        return
    if diagnosis:
        say(f"  likely cause: {diagnosis.text}", "bold yellow")
        if diagnosis.cause in (Cause.DRIFT, Cause.UNKNOWN) and not (result.precision or noise):
            say("  If the sampler ran in half precision, say so with --precision.", "yellow")
    median, ninetieth, ninety_ninth, largest = figures.sizes
    say(f"  log-probs: {result.recomputed} {outcome}; the largest difference is {largest:.2g}")
    say(
        f"  recorded minus recomputed: mean {figures.mean:.2g}; in size, median {median:.2g}, "
        f"90% within {ninetieth:.2g}, 99% within {ninety_ninth:.2g}"
    )
    say(
        f"  importance ratio: mean {figures.mean_ratio:.4g}, 1% to 99% quantiles {figures.ratios[0]:.4g} to "
        f"{figures.ratios[1]:.4g}, {figures.clipped:.1%} outside {CLIP[0]} to {CLIP[1]}; "
        f"of whole sequences, {figures.sequence_ratios[0]:.3g} to {figures.sequence_ratios[1]:.3g}"
    )
    if noise:
        say(
            f"  noise: {noise.precision} explains differences of {noise.expected:.2g}, "
            f"and these are {noise.found:.2g} (root mean square)"
        )
    if noise and noise.decides and not diagnosis:
        error = noise.temperature_error
        temperature = (
            f"a temperature less than {error:.1%} off" if math.isfinite(error) else "any temperature"
        )
        say(
            f"  cannot tell apart from noise: weights a few steps old, {temperature}, "
            "or a token swapped for an equally likely one"
        )


def _print_unchecked(result: "AuditResult") -> None:
    for reason, tokens in result.unchecked.items():
        say(f"  unchecked: the log-probs of {tokens} tokens ({reason})", "yellow")
    for note in result.notes:
        say(f"  {note}", "yellow")
