"""Prints results to stdout and the rest to stderr. Text from models, tools and files stays text."""

import logging
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol

from rollgym.concurrency.stopwatch import TOOL_PREFIX
from rollgym.core.ranges import Range, range_assumes
from rollgym.core.secrets.hiding import hide, hide_known

if TYPE_CHECKING:
    from rich.console import Console

    from rollgym.runs.summary import Summary

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_SECONDS = 15.0


def printable(text: str) -> str:
    """With no known secret, and with escapes and direction overrides spelled out, so that none is obeyed."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], hide_known(text))


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style)


def complain(text: str) -> None:
    print(printable(hide(text)), file=sys.stderr)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"{record.levelname.lower()}: {record.getMessage()}")
        if record.exc_info and record.exc_info[1] is not None:
            print_traceback(*record.exc_info)


def print_traceback(kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
    """As Python's own hook does. But an exception may quote a model, whose text must stay text."""
    complain("".join(traceback.format_exception(kind, error, trace)).rstrip("\n"))


class UpdateProgress(Protocol):
    def __call__(
        self, done: int, total: int | None, failed: int, /, *, reward: float | None = None, paused: int = 0
    ) -> None: ...


@contextmanager
def progress_bar(label: str) -> Iterator[UpdateProgress]:
    """Yields `update(done, total, failed)`. Where stderr is a file, it gets a line now and then."""
    from rich import progress

    screen = console(stderr=True)
    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[note]}",
    )
    bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=screen, refresh_per_second=4)
    task = bar.add_task(label, total=None, note="")
    logged_at, logged = float("-inf"), ""

    def update(
        done: int, total: int | None, failed: int, /, *, reward: float | None = None, paused: int = 0
    ) -> None:
        nonlocal logged_at, logged
        note = _progress_note(reward, failed=failed, paused=paused)
        if screen.is_terminal:
            bar.start()
            bar.update(task, completed=done, total=total, note=note)
        elif done == total or time.monotonic() - logged_at > _LOG_SECONDS:
            line = f"{label}: {done}{f'/{total}' if total else ''} {note}".rstrip()
            if line != logged:
                logged_at, logged = time.monotonic(), line
                complain(line)

    try:
        yield update
    finally:
        if screen.is_terminal:
            bar.stop()


def _progress_note(reward: float | None, **counts: int) -> str:
    """Such as `reward 0.250 (2 failed, 40 paused)`."""
    parts = [] if reward is None else [f"reward {_number(reward)}"]
    if listing := ", ".join(f"{count} {name}" for name, count in counts.items() if count):
        parts.append(f"({listing})")
    return " ".join(parts)


def show_episodes(update: UpdateProgress, summary: "Summary", paused: int = 0) -> None:
    """Put a run's figures so far on its progress bar."""
    update(summary.episodes, summary.planned, summary.failed, reward=summary.reward_mean, paused=paused)


def print_summary(summary: dict[str, Any]) -> None:
    """A row for each statistic, and a column for each source and for the total of several."""
    from rich import box
    from rich.table import Table

    sources = summary["sources"]
    columns = [*sources.items(), *([("all", summary)] if len(sources) != 1 else ())]
    # A metric named `baseline/x` is shown beside the model's `x`.
    pairs = [name.partition("/")[::2] for name in summary["metrics"]]
    baselines = dict.fromkeys(baseline for baseline, name in pairs if name in summary["metrics"])
    compared = dict.fromkeys(name for _, name in pairs if name in summary["metrics"])
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("", no_wrap=True)
    for name, _ in columns:
        table.add_column(printable(name), justify="right", overflow="fold")
    for name in ("tasks", "episodes", "completed", "truncated", "failed", "reward_mean"):
        table.add_row(name, *(_number(column[name]) for _, column in columns))
    if summary["failed"]:
        ranges = (column["reward_range"] and Range(**column["reward_range"]) for _, column in columns)
        table.add_row("reward_range", *map(_number, ranges))
    phases = [name for name in summary["seconds"] if not name.startswith(TOOL_PREFIX)]
    among_phases = {("per_episode", "model_seconds"), ("per_episode", "tool_seconds")} if phases else set()
    for group in ("metrics", "per_episode"):
        table.add_section()
        for name in (name for name in summary[group] if (group, name) not in among_phases):
            if name not in compared and name.partition("/")[2] not in compared:
                table.add_row(printable(name), *(_number(column[group].get(name)) for _, column in columns))
    table.add_section()
    for name in phases:
        means = (column["seconds"].get(name) for _, column in columns)
        table.add_row(printable(f"mean seconds: {name}"), *map(_number, means))
    table.add_row("cached_share", *(_number(column["cached_share"]) for _, column in columns))
    console().print(table, soft_wrap=False)
    if (seconds := summary.get("wall_seconds")) is not None:
        say(f"wall time: {timedelta(seconds=round(seconds))}")
    if summary["failed"]:
        say(f"reward_mean leaves the failed episodes out. {range_assumes(Range(**summary['reward_bounds']))}")
    for source, column in columns if compared else ():
        systems = {"model": "", **{name: f"{name}/" for name in baselines}}
        values = [{s: column["metrics"].get(at + name) for s, at in systems.items()} for name in compared]
        print_counts(printable(source), list(zip(compared, values, strict=True)))
    if any(overlong := summary["overlong_prompts"].values()):
        say("overlong prompts: {} tasks filtered out, {} cut".format(*overlong))


def print_counts(heading: str, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """A line for each named row, and a column for each key of the first."""
    names = list(rows[0][1])
    lines = [(label, [counts[name] for name in names]) for label, counts in rows]
    print_table(heading, [name.replace("_", "\n") for name in names], lines)


def print_table(heading: str, columns: Sequence[str], rows: Sequence[tuple[str, Sequence[object]]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column(printable(heading), overflow="fold")
    for name in columns:
        table.add_column(printable(name), justify="right", overflow="fold")
    for label, cells in rows:
        table.add_row(printable(label), *map(_number, cells))
    console().print(table, soft_wrap=False)


def _number(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
