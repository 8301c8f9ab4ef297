"""A page that follows a run. Nothing listens: an open tab polls a small file beside the page."""

import json
from pathlib import Path
from typing import Self
from urllib.parse import quote
from uuid import uuid4

from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.page.document import Polling, page_text
from rollgym.analysis.report.page.viewer import Holdings, Viewer
from rollgym.runs.output import write_output


class LivePage:
    """Keeps the page at `path` current. On exit it is an ordinary page, and the file beside it is gone.

    `most` is about how many episodes are drawn for it. It keeps up to as many again from earlier draws.
    """

    def __init__(self, path: Path, most: int) -> None:
        self._path, self._most = path, most
        # A script, since a page that is opened as a file may load nothing else.
        self._version_file = path.with_name(f"{path.name}.live.js")
        self._holdings = Holdings()
        self._shown: tuple[Report, Viewer] | None = None
        #: Where a browser finds the page, once `show` has been called.
        self.url = path.absolute().as_uri()

    def show(self, report: Report) -> None:
        """Replace the page. If a run's file has been rewritten since it was read, raise `LineMoved`."""
        self._shown = report, Viewer(report, self._most, self._holdings)
        version = uuid4().hex
        # The page comes first, so that a tab which sees the new version finds it.
        write_output(self._path, page_text(*self._shown, Polling(quote(self._version_file.name), version)))
        write_output(self._version_file, f"document.currentScript.dataset.version = {json.dumps(version)};\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._shown:
                write_output(self._path, page_text(*self._shown))
        finally:
            self._version_file.unlink(missing_ok=True)
