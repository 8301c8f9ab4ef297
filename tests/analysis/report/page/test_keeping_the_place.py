"""What the reader asks for comes into view, and what they were reading stays there."""

import pytest
from playwright.sync_api import expect

from tests.support.runs import episode

pytestmark = pytest.mark.browser
NARROW = {"width": 600, "height": 400}


def long_run(tasks=12):
    texts = [text for turn in range(1, 31) for text in (f"move{turn} " * 8, f"seen{turn}. " * 10)]
    return [episode(task, 0, *texts[:-1], sample=sample) for task in range(tasks) for sample in range(2)]


def top_of(locator):
    return locator.bounding_box()["y"]


@pytest.mark.parametrize("viewport", [NARROW, {"width": 1280, "height": 400}], ids=["narrow", "wide"])
def test_enter_and_a_pasted_link_bring_the_episode_into_view(page_of, viewport):
    page = page_of(long_run(), viewport=viewport)
    heading = page.locator(".chosen h3")
    for field in ("#list [aria-current]", "[name=text]"):
        page.focus(field)
        page.evaluate("scrollTo(0, 0)")
        page.keyboard.press("Enter")
        expect(heading).to_be_in_viewport(ratio=1)

    page.evaluate("scrollTo(0, 0)")
    page.goto(page.url.partition("#")[0] + "#episode=qa/7/1")
    expect(page.locator("#title")).to_have_text("qa/7")
    expect(heading).to_be_in_viewport(ratio=1)
    assert heading.inner_text().startswith("#1")


def test_the_wide_view_and_another_sample_keep_the_folds_and_the_place(page_of):
    page = page_of(long_run(1))
    card = page.locator(".sample").first
    card.get_by_text("Unfold all").click()
    card.locator(".fold").nth(1).click()
    turn = card.locator(".fold").nth(15)
    page.evaluate("document.getElementById('browser').scrollIntoView()")
    turn.evaluate("turn => turn.scrollIntoView()")
    for _ in range(2):
        page.click("#wide")
        assert card.locator(".tokens:visible").count() == 57
        assert abs(top_of(turn) - top_of(page.locator("#group"))) < 25
    page.click("#next")
    assert card.locator(".tokens:visible").count() == 57
