from pathlib import Path
from shutil import which

import pytest
from playwright.sync_api import sync_playwright

from tests.support.runs import write_run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        path = which("chromium") or which("chromium-browser") or which("google-chrome")
        browser = driver.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def page_of(browser, cli, tmp_path, monkeypatch):
    """Opens the page of some runs, each a folder or its episodes. Any error or request fails the test."""
    troubles, contexts = [], []
    monkeypatch.chdir(tmp_path)

    def page_of(*runs, flags=(), **settings):
        folders = [
            run if isinstance(run, Path) else write_run(Path(f"run{n}"), run) for n, run in enumerate(runs)
        ]
        status, _, err = cli("report", *folders, "--html", "page.html", *flags)
        assert status == 0, err
        contexts.append(browser.new_context(offline=True, **settings))
        page = contexts[-1].new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda request: request.url.endswith("page.html") or troubles.append(request))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield page_of
    for context in contexts:
        context.close()
    assert troubles == []
