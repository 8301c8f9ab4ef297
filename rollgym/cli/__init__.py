"""The command line: argument parsing and printing only.

Each command imports what it needs when it runs, so that `--help` stays quick.
"""

import io
import logging
import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from rollgym.cli.add_sids import add_sids
from rollgym.cli.audit import audit
from rollgym.cli.best_of import best_of
from rollgym.cli.check import check
from rollgym.cli.demo import demo
from rollgym.cli.export import export
from rollgym.cli.index import index
from rollgym.cli.play import play
from rollgym.cli.probe import probe
from rollgym.cli.regrade import regrade
from rollgym.cli.report import report
from rollgym.cli.run import run
from rollgym.cli.score import score
from rollgym.cli.serve import serve
from rollgym.cli.signal import signal
from rollgym.cli.terminal import LogHandler, complain, print_traceback
from rollgym.core.secrets.hiding import hide, remember
from rollgym.errors import InputError, RollgymError


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:
            # Typer prints an error of usage by itself, and quotes the argument. The class for one is private.
            if hasattr(error, "format_message"):
                error.message = hide(error.message)  # type: ignore[attr-defined]
            raise


app = typer.Typer(
    cls=_Commands,
    help="Multi-turn environments for language models, and rollouts that are exact to the token.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (
    demo,
    play,
    run,
    score,
    regrade,
    audit,
    probe,
    check,
    report,
    signal,
    best_of,
    export,
    index,
    serve,
    add_sids,
):
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    # Loading bars, and the advice to install PyTorch, would bury our own output.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may not fit the locale
    log = logging.getLogger("rollgym")
    log.handlers = logging.getLogger("asyncio").handlers = [LogHandler()]
    log.setLevel(logging.INFO)  # the level at which the sandbox states its isolation
    remember(sys.argv[1:] if arguments is None else arguments)
    try:
        app(arguments, prog_name="rollgym")
    except (RollgymError, OSError) as error:
        # An OSError that names no file is no problem with the user's paths, so its traceback is needed.
        if isinstance(error, OSError) and not error.filename:
            raise
        complain("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        sys.excepthook = print_traceback  # only now, since typer sets its own
