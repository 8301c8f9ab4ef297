"""The page that follows a run."""

import json
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.diagnosis import checks
from rollgym.analysis.report.page import viewer
from rollgym.analysis.report.page.layout import Layout
from rollgym.analysis.report.page.live import LivePage
from rollgym.errors import InputError
from tests.support import write_rows
from tests.support.runs import episode, load_run, write_run

PATIENT = {"timeout": 30_000}


@pytest.fixture
def report_of(tmp_path):
    def report_of(episodes):
        return Report.of([load_run(write_run(tmp_path / "run", episodes))], "reward", 1)

    return report_of


def data_in(path):
    return json.loads(path.read_text().partition('type="application/json">')[2].partition("</script>")[0])


def held_in(path):
    return {one["address"] for one in data_in(path)["episodes"]}


def test_held_episodes_stay_within_twice_the_room_and_nothing_is_done_twice(report_of, tmp_path, monkeypatch):
    run, path = report_of([episode(task, 1) for task in range(400)]).runs[0], tmp_path / "page.html"
    laid_out, loaded, lay_out, load = [], [], Layout.of, viewer.load_run_tokenizer
    monkeypatch.setattr(Layout, "of", lambda self, one: laid_out.append(one.task_id) or lay_out(self, one))
    monkeypatch.setattr(viewer, "load_run_tokenizer", lambda folder: loaded.append(folder) or load(folder))
    held = []
    with LivePage(path, 10) as live:
        for count in (10, 20, 100, 400):
            live.show(Report.of([run._replace(episodes=run.episodes[:count])], "reward", 1))
            held.append(held_in(path))
    assert held[0] < held[1] and len(held[-1]) == 20 and held_in(path) == held[-1]
    assert len(laid_out) == len(set(laid_out)) and len(loaded) == 1
    assert data_in(path)["polling"] is None and "strict-dynamic" not in path.read_text()
    assert {file.name for file in tmp_path.iterdir()} == {"page.html", "run"}


@pytest.mark.parametrize("tasks", [[2, 1], [1], [1000, 2]], ids=["another", "none", "torn"])
def test_a_rewritten_file_is_refused_and_leaves_the_last_page(report_of, tmp_path, tasks):
    path = tmp_path / "page.html"
    with LivePage(path, 10) as live:
        live.show(report_of([episode(1, 1, "a")]))
        stale = report_of([episode(task, 1, "a") for task in (1, 2)])
        report_of([episode(task, 1, "a") for task in tasks])
        with pytest.raises(InputError, match="changed while it was read"):
            live.show(stale)
    assert held_in(path) == {"qa/1/0"}


def test_a_rewritten_dump_of_verls_is_refused(tmp_path):
    rows = [{"input": question, "output": "yes", "score": 1} for question in "ab"]
    write_rows(tmp_path / "1.jsonl", rows)
    stale = Report.of([load_run(tmp_path)], "reward", 1)
    write_rows(tmp_path / "1.jsonl", rows[::-1])
    with LivePage(tmp_path / "page.html", 10) as live, pytest.raises(InputError, match="changed while"):
        live.show(stale)


def played(tasks, step=1):
    texts = [text for turn in range(1, 31) for text in (f"move{turn} " * 8, f"seen{turn}. " * 10)]
    place = {"step": step, "split": "train", "metrics": {"moves": 1}}
    return [episode(task, 0, *(texts[:-1] if task == 150 else ["move"]), **place) for task in tasks]


@pytest.mark.browser
def test_a_tab_keeps_the_readers_place_while_the_run_grows_and_when_it_ends(tab, report_of, tmp_path):
    def place():
        card = page.locator(".chosen")
        parts = (
            page.locator("#browser"),
            page.locator("#list [aria-current]"),
            card.locator(".fold").nth(15),
        )
        return {
            "url": page.url,
            "tops": [part.bounding_box()["y"] for part in parts],
            "unfolded": card.locator(".tokens:visible").count(),
            "details": page.locator("details[open]").count(),
            "fields": [page.input_value(field) for field in ("[name=least]", "[name=text]", "#curve")],
            "focus": page.evaluate("[document.activeElement.name, document.activeElement.selectionStart]"),
        }

    first = played(range(100, 200))
    with LivePage(tmp_path / "page.html", 1000) as live:
        live.show(report_of(first))
        page = tab(live.url, live=True)
        page.select_option("#curve", "moves")
        page.get_by_text("Every figure").click()
        page.locator("#list button", has_text="qa/150").click()
        page.get_by_text("The prompt of").click()
        page.get_by_text("Unfold all").click()
        page.locator(".fold").nth(1).click()
        page.locator(".fold").nth(14).evaluate("turn => turn.scrollIntoView()")
        page.fill("[name=least]", "-")
        page.fill("[name=text]", "mov")
        page.keyboard.press("ArrowLeft")
        before = place()
        assert (before["unfolded"], before["details"], before["focus"]) == (57, 2, ["text", 2])
        before["tops"] = pytest.approx(before["tops"], abs=2)  # a box scrolls by whole pixels

        # New rows come before the open one, and a warning pushes the whole page down.
        grown = [*first, *played(range(30)), episode(999, None, step=1, split="train")]
        live.show(report_of(grown))
        expect(page.locator(".alert")).to_be_attached(**PATIENT)
        page.wait_for_load_state()
        assert place() == before
        live.show(report_of([*grown, *played(range(5), step=2)]))
    expect(page.locator("#following")).to_have_count(0, **PATIENT)
    page.wait_for_load_state()
    assert place() == before and page.inner_text("#matches") == "135 episodes"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.browser
def test_a_served_tab_keeps_an_episode_that_the_page_drops_and_outlives_the_server(
    tab, report_of, tmp_path, monkeypatch
):
    path, episodes = tmp_path / "page.html", [episode(0, None)]
    monkeypatch.setattr(checks, "_CHECKS", ())  # a finding's examples would always be held
    with LivePage(path, 2) as live:
        live.show(report_of(episodes))
        with served(tmp_path) as base:
            page = tab(f"{base}/page.html", live=True)
            page.click("#wide")
            for count in (10, 40, 160):
                episodes += [
                    episode(task, None, "slower", "than", "0") for task in range(len(episodes), count)
                ]
                live.show(report_of(episodes))
            assert "qa/0/0" not in held_in(path)
            expect(page.locator(".alert h2")).to_contain_text("160 of 160", **PATIENT)
            page.wait_for_load_state()
            assert page.inner_text("#title") == "qa/0" and not page.is_visible("#list")
            assert " of 160 episodes" in page.inner_text("#matches")
            assert "question 0" in page.text_content("#group details")
        expect(page.locator("#following")).to_have_text("The page's server does not answer", **PATIENT)
        assert page.inner_text("#title") == "qa/0"


@pytest.mark.browser
def test_a_narrow_tab_keeps_its_turn_while_text_is_selected_and_afterwards(tab, report_of, tmp_path):
    with LivePage(tmp_path / "page.html", 1000) as live:
        live.show(report_of(played([150])))
        page = tab(live.url, live=True, viewport={"width": 400, "height": 600})
        turn = page.locator(".fold").nth(9)
        turn.evaluate("turn => { turn.scrollIntoView(); getSelection().selectAllChildren(turn) }")
        before = turn.bounding_box()
        live.show(report_of([*played([150, *range(20)]), episode(999, None, step=1, split="train")]))
        expect(page.locator("#following")).to_contain_text("when no text is selected", **PATIENT)
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator(".alert")).to_be_attached(**PATIENT)
        page.wait_for_load_state()
        assert page.inner_text("#title") == "qa/150 · train · step 1"
        assert turn.bounding_box() == pytest.approx(before, abs=2)


@pytest.mark.browser
def test_a_copy_of_a_live_page_does_not_load_itself_for_ever(tab, report_of, tmp_path):
    (tmp_path / "copies").mkdir()
    with LivePage(tmp_path / "page.html", 10) as live:
        live.show(report_of([episode(1, 1)]))
        shutil.copy(tmp_path / "page.html", tmp_path / "copies")
    page = tab((tmp_path / "copies/page.html").as_uri(), live=True)
    expect(page.locator("#following")).to_have_text("No longer following the run", **PATIENT)
