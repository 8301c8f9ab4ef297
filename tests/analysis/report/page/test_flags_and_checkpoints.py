"""Flagged episodes, and the curve across the runs of several checkpoints."""

from pathlib import Path

import pytest

from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.diagnosis.checks import ReportCheck
from rollgym.analysis.report.diagnosis.finding import flagging
from rollgym.analysis.report.page import selection
from tests.support.runs import episode, load_run, training, write_run

pytestmark = pytest.mark.browser
EVIDENCE = "<img src=x onerror=alert(1)> `A` or `B`"


@pytest.fixture
def flagged_page(page_of_report, tmp_path):
    """At the second of two steps, one sample in four of `sums` lists candidates. One of `facts` is rude."""
    episodes = [
        one for source in ("sums", "facts") for one in training(lambda progress: 0.5, steps=2, source=source)
    ]
    run = load_run(write_run(tmp_path / "run", episodes))
    listing = [one for one in run.episodes if (one.source, one.step, one.sample) == ("sums", 1, 2)]

    def find(episodes):
        yield flagging("hack", "Listing", "lists candidates", [(one, EVIDENCE) for one in listing], "all")
        yield flagging("scan", "Rude", "rude", [(run.episodes[-1], "Go away.")], "all")

    report = Report.of([run], "reward", 1, [ReportCheck("both", find)])
    del report.parts[0].findings[2:]
    report.parts[0].findings[:] = [one._replace(examples=[]) for one in report.parts[0].findings]
    return page_of_report(report, most=1)


def test_every_flagged_episode_is_held_and_listed_with_its_evidence(flagged_page):
    page = flagged_page
    page.get_by_text("List the 16 flagged").click()
    assert page.inner_text("#matches") == "16 episodes" and page.locator("#list button").count() == 16
    assert page.locator(".chosen .flag").all_inner_texts() == ["Flagged: lists candidates", EVIDENCE]
    # Its mates are not held, so its own reward must not pass for the group's mean.
    assert page.inner_text(".rewards > span") == "the page holds 1 of this group's 4"
    page.select_option("[name=flag]", label="Any flag")
    assert page.locator("#list button").count() == 17 and not page.locator("img").count()


def test_a_flags_share_is_drawn_by_step_and_source(flagged_page):
    page = flagged_page
    page.select_option("#curve", "flagged: lists candidates (share)")
    page.locator(".chart").focus()
    shares = ["step 1", "facts: 0 (64 episodes)", "sums: 0.25 (64 episodes)", "all: 0.125 (128 episodes)"]
    assert page.locator(".readout > *").all_inner_texts() == shares
    page.keyboard.press("ArrowLeft")
    assert "sums: 0 (64 episodes)" in page.inner_text(".readout")


def test_a_finding_has_a_table_of_shares_and_the_page_says_what_was_checked(flagged_page):
    page = flagged_page
    page.get_by_text("By source and step").first.click()
    assert "25.0% (16 of 64)" in page.locator(".finding tr", has_text="step 1").first.inner_text()
    page.get_by_text("What was checked").click()
    assert "both (in 256)" in page.inner_text("#checked-1")


def test_of_too_many_flagged_episodes_the_page_holds_the_latest(page_of, monkeypatch):
    monkeypatch.setattr(selection, "_MOST_FLAGGED_TOKENS", 100)
    page = page_of([episode(n, 1, f"A: 7 or {n}", gold="7") for n in range(10, 60)], flags=["--browse", 1])
    page.get_by_text("List the 50 flagged").click()
    assert 10 <= page.locator("#list button").count() < 20 and "too many" in page.inner_text("#episodes")


def test_checkpoints_get_a_curve_whose_points_list_their_runs_episodes(page_of):
    def run(step, solved):
        episodes = [episode(n, float(n < solved), source="small", metrics={"m": step}) for n in range(2)]
        episodes += [episode(n, 0, source="large", metrics={"m": 0}) for n in range(8)]
        return write_run(Path(f"step_{step}"), episodes)

    page = page_of(run(200, 2), run(0, 0), run(50, 1))
    assert page.locator("figcaption > *").all_inner_texts() == ["large", "small", "mean of sources"]
    tick = page.locator(".x.tick").get_by_text("60", exact=True)
    tick.hover(force=True)
    assert page.locator(".readout > *").all_inner_texts() == [
        "step 50 · step_50",
        "large: 0 (8 episodes)",
        "small: 0.5 (2 episodes)",
        "mean of sources: 0.25 (10 episodes)",
    ]
    tick.click(force=True)
    assert page.locator("#list small").all_inner_texts() == ["step_50"] * 10
    page.select_option("#curve", "m")
    page.locator(".chart").press("End")
    assert "mean of sources: 100 " in page.inner_text(".readout")
