"""Writes a report's statistic as a table for a paper or a spreadsheet: a row for each run, by source."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.headline import MEAN_OF_SOURCES, Headline, latest_sources
from rollgym.analysis.report.reading import LoadedRun
from rollgym.errors import InputError

_NAMED_IN_LATEX = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


class _Entry(NamedTuple):
    run: LoadedRun
    split: str | None
    #: That of a checkpoint, or a training run's last.
    step: int | None
    #: None for the mean of the sources.
    source: str | None
    headline: Headline

    @property
    def column(self) -> tuple[str, bool, str]:
        return self.split or "", self.source is None, self.source or MEAN_OF_SOURCES


def table_writer(path: Path) -> Callable[[Report], str]:
    """The one for the file's extension."""
    writers = {".csv": _as_csv, ".md": _as_markdown, ".markdown": _as_markdown, ".tex": _as_latex}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path}: a table is named .csv, .md or .tex")
    return writers[path.suffix.lower()]


def _entries(report: Report) -> Iterator[_Entry]:
    for run, checkpoint in zip_longest(report.runs, report.checkpoints or ()):
        for split, sources in latest_sources(run.episodes):
            for source, episodes in sources.items():
                step = checkpoint if episodes[0].step is None else episodes[0].step
                yield _Entry(run, split, step, source, Headline.of([episodes], report.statistic))
            if report.has_mean(split, sources):
                yield _Entry(run, split, checkpoint, None, Headline.of([*sources.values()], report.statistic))


def _is_shaped(run: LoadedRun, report: Report) -> bool:
    return report.metric == "reward" and run.is_shaped


def _as_csv(report: Report) -> str:
    """A line for each run and source, so that every number has a cell of its own."""
    text = io.StringIO()
    writer = csv.writer(text)
    counts = ("tasks", "episodes", "failed", "finished", "shaped")
    writer.writerow(("run", "split", "step", "source", "metric", "mean", "low", "high", *counts))
    for run, split, step, source, headline in _entries(report):
        names = run.name, split, step, MEAN_OF_SOURCES if source is None else source, report.metric
        numbers = (None if value is None else round(value, 6) for value in headline.mean or [None] * 3)
        sizes = headline.tasks, headline.episodes, headline.failed
        writer.writerow(
            (*map(_no_formula, names), *numbers, *sizes, not run.unfinished, _is_shaped(run, report))
        )
    return text.getvalue()


def _no_formula(cell: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-+=@]", cell) else cell


def _grid(report: Report) -> tuple[list[list[str]], list[str]]:
    """The rows as plain text, the heading first, and the notes that go under them."""
    entries = list(_entries(report))
    columns = sorted({entry.column for entry in entries})
    rows = [["run", *(f"{split}: {name}" if split else name for split, _, name in columns)]]
    notes = [f"{report.metric}, with 95% intervals over tasks."]
    for run in report.runs:
        own = {entry.column: entry for entry in entries if entry.run is run}
        rows.append([run.name, *(_cell(own[column].headline) if column in own else "" for column in columns)])
        notes += filter(None, (run.unfinished, *map(_note, own.values())))
        if _is_shaped(run, report):
            notes.append(f"{run.name}: a scorer or a shape has a part in this reward.")
    return rows, notes


def _cell(headline: Headline) -> str:
    return f"{headline.mean or ''}{'*' if _is_partial(headline) else ''}"


def _is_partial(headline: Headline) -> bool:
    return bool(headline.failed or (headline.mean and headline.tasks < headline.played))


def _note(entry: _Entry) -> str | None:
    run, split, step, source, headline = entry
    if source is None or not (_is_partial(headline) or split):
        return None
    facts = [f"at step {step}"] if split else []
    if _is_partial(headline):
        facts.append(f"on {headline.tasks:,} of {headline.played:,} tasks")
    if headline.failed:
        facts.append(f"without {headline.failed:,} failed episodes of {headline.episodes:,}")
    if headline.possible:
        facts.append(f"with which it could be {headline.possible}")
    place = ", ".join(filter(None, (run.name, split, source)))
    return f"{'* ' if _is_partial(headline) else ''}{place}: {', '.join(facts)}."


def _as_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        # An interval's brackets are no link, and an underscore inside a word is no emphasis.
        return re.sub(r"[\\`*|<>&$~#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))

    (heading, *rows), notes = _grid(report)
    rule = ["---", *["---:"] * (len(heading) - 1)]
    lines = [
        f"| {' | '.join(row)} |" for row in (map(escaped, heading), rule, *(map(escaped, r) for r in rows))
    ]
    return "\n\n".join(["\n".join(lines), *map(escaped, notes)]) + "\n"


def _as_latex(report: Report) -> str:
    """A `tabular` that needs no package. The notes are its last rows."""

    def escape(found: re.Match[str]) -> str:
        return f"\\{_NAMED_IN_LATEX[found[0]]}{{}}" if found[0] in _NAMED_IN_LATEX else f"\\{found[0]}"

    def escaped(text: str) -> str:
        plain = re.sub(r"[\\~^<>|&%$#_{}]", escape, _one_line(text))
        # After a row's end, LaTeX would take either for an argument.
        return f"{{}}{plain}" if plain.startswith(("[", "*")) else plain

    (heading, *rows), notes = _grid(report)
    width = len(heading)
    first, *body = (f"{' & '.join(map(escaped, row))} \\\\" for row in (heading, *rows))
    below = (f"\\multicolumn{{{width}}}{{l}}{{\\footnotesize {escaped(note)}}} \\\\" for note in notes)
    opening = f"\\begin{{tabular}}{{l{'r' * (width - 1)}}}"
    return "\n".join([opening, r"\hline", first, r"\hline", *body, r"\hline", *below, r"\end{tabular}", ""])


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
