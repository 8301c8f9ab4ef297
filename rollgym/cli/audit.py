"""rollgym audit"""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rollgym.cli.terminal import progress_bar, say


def audit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    model: Annotated[
        str | None, Option(help="Recompute each sampled token's log-prob with this model.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="By default, the one that the run names.")] = None,
    tolerance: Annotated[float, Option(help="The largest difference in log-prob that passes.")] = 1e-3,
    weight_version: Annotated[
        list[str] | None, Option(help="A weight version that the model stands for. Repeatable.")
    ] = None,
    device: Annotated[str | None, Option(help="By default cuda, mps or cpu.")] = None,
) -> None:
    """Check a run's tokens, masks and log-probs."""
    from rollgym.runs.auditing import audit_folder

    done = count(1)
    with progress_bar("audited") as update:
        verdict = audit_folder(
            folder,
            model=model and model.removeprefix("hf:"),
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
