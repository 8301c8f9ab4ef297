"""Puts the page together from its template, style, scripts and data."""

import base64
import hashlib
import re
import time
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import jinja2

from rollgym.analysis.report.comparison import DIRECTIONS
from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.page.curves import curves_of
from rollgym.analysis.report.page.viewer import Holdings, Viewer

#: They are joined into one script, in this order.
_SCRIPTS = (
    *("elements", "episodes", "address", "filters", "list", "turns"),
    *("card", "group", "curves", "place", "live", "main"),
)
_CHANGES_LISTED = 1000
# These reorder the text that follows them, so a model could make its turn read as something else.
_DIRECTION_CONTROL = re.compile("[\u202a-\u202e\u2066-\u2069]")
_QUOTE_OR_CODE = re.compile("“[^”]*”|`(?P<code>[^`]+)`")


class Polling(NamedTuple):
    """How a page learns that there is a newer one."""

    #: The address, from the page, of the script that tells the newest version.
    script: str
    version: str


def render(report: Report, most: int) -> str:
    """Make the page. `most` is about how many episodes can be browsed, over all the runs."""
    return page_text(report, Viewer(report, most, Holdings()))


def page_text(report: Report, viewer: Viewer, polling: Polling | None = None) -> str:
    script = "\n".join(['"use strict";', *(_asset(f"scripts/{name}.js") for name in _SCRIPTS)])
    data = {
        "runs": [run.name for run in report.runs],
        "checkpoints": report.checkpoints,
        "metric": report.metric,
        "bounds": report.bounds["reward"],
        "total": viewer.total,
        "episodes": viewer.episodes,
        "leftOut": viewer.left_out,
        "prompts": viewer.prompts,
        "curves": curves_of(report),
        "polling": polling and polling._asdict(),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # Characters stay as they are, so that the last step below sees those in the data too.
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    page = environment.from_string(_asset("template.html")).render(
        report=report,
        viewer=viewer,
        data=data,
        directions=DIRECTIONS,
        changes_listed=_CHANGES_LISTED,
        cell=_cell,
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        words_and_code=_words_and_code,
        script=script,
        style=_asset("style.css"),
        # Nothing but our own script may run, whatever a model wrote.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _DIRECTION_CONTROL.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", page)


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _words_and_code(text: str) -> Iterator[tuple[str, str]]:
    """Split a sentence of ours at the code in its backticks. What it quotes is all words."""
    start = 0
    for match in _QUOTE_OR_CODE.finditer(text):
        if match["code"]:
            yield text[start : match.start()], match["code"]
            start = match.end()
    yield text[start:], ""
