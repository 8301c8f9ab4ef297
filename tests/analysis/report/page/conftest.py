from pathlib import Path
from shutil import which

import pytest
from playwright.sync_api import sync_playwright

from rollgym.analysis.report.page.document import render
from tests.support.runs import write_run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        path = which("chromium") or which("chromium-browser") or which("google-chrome")
        browser = driver.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, tmp_path, monkeypatch):
    """Opens an address. Any error, or request for another file, fails the test."""
    troubles, contexts = [], []
    monkeypatch.chdir(tmp_path)

    def tab(url, *, live=False, **settings):
        def check_request(request):
            if request.url.partition("?")[0] not in (url, live and f"{url}.live.js"):
                troubles.append(request)

        def check_message(message):
            # That is how a live page learns that it is over.
            if not (live and message.text.startswith("Failed to load resource")):
                troubles.append(message.text)

        contexts.append(browser.new_context(offline=url.startswith("file:"), **settings))
        page = contexts[-1].new_page()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: troubles.append(what))
        page.on("console", check_message)
        page.on("request", check_request)
        page.set_default_timeout(10_000)
        page.goto(url)
        return page

    yield tab
    for context in contexts:
        context.close()
    assert troubles == []


@pytest.fixture
def page_of(tab, cli, tmp_path):
    """Opens the page of some runs, each a folder or its episodes."""

    def page_of(*runs, flags=(), **settings):
        folders = [
            run if isinstance(run, Path) else write_run(Path(f"run{n}"), run) for n, run in enumerate(runs)
        ]
        status, _, err = cli("report", *folders, "--html", "page.html", *flags)
        assert status == 0, err
        return tab((tmp_path / "page.html").as_uri(), **settings)

    return page_of


@pytest.fixture
def page_of_report(tab, tmp_path):
    """Opens the page of a report that a test has made itself."""

    def page_of_report(report, most=1000):
        (tmp_path / "page.html").write_text(render(report, most))
        return tab((tmp_path / "page.html").as_uri())

    return page_of_report
