from shutil import which

import pytest
from playwright.sync_api import sync_playwright

from tests.support.runs import episode, training, write_run

pytestmark = pytest.mark.browser
HOSTILE = "</script><img src=x onerror=alert(1)><b>bold</b><!-- 北京"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        path = which("chromium") or which("chromium-browser") or which("google-chrome")
        browser = driver.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def page_of(browser, cli, tmp_path):
    troubles = []

    def page_of(*runs, flags=()):
        folders = [write_run(tmp_path / f"run{n}", run) for n, run in enumerate(runs)]
        assert cli("report", *folders, "--html", tmp_path / "page.html", *flags)[0] == 0
        page = browser.new_context(offline=True).new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda request: request.url.endswith("page.html") or troubles.append(request))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield page_of
    assert troubles == []


def test_filters_narrow_the_list_and_a_group_stands_side_by_side(page_of):
    page = page_of(
        [
            episode(1, 1, "ask", "a finch", "say"),
            episode(1, 0, sample=1, status="truncated"),
            episode(2, None),
            episode(3, 0.5, source="other"),
        ]
    )
    for name, value, count in [
        ("status", "failed", 1),
        ("source", "qa", 3),
        ("least", "0.5", 2),
        ("most", "0", 1),
        ("text", "FINCH", 1),
    ]:
        field = page.locator(f"[name={name}]")
        change = field.select_option if name in ("status", "source") else field.fill
        change(value)
        assert page.locator("#list button").count() == count, name
        change("")
    page.locator("#list button", has_text="qa/1 #0").click()
    first, second = (card.bounding_box() for card in page.locator(".sample").all())
    assert first["y"] == second["y"] and first["x"] + first["width"] <= second["x"]
    assert "tool · 7 tokens · 250 ms" in page.locator(".sample").first.inner_text()


def test_tokens_show_their_mask_log_prob_and_id(page_of):
    record = episode(1, 1, "abc", "d", "e")
    tokens = page_of([record]).locator(".sample .tokens span").all()
    titles = [token.get_attribute("title") for token in tokens]
    assert (titles[1], titles[3]) == (
        f"id {record.response_ids[1]}, log-prob -0.5",
        f"id {record.response_ids[3]}",
    )
    assert len({token.evaluate("t => getComputedStyle(t).backgroundColor") for token in tokens}) == 5


def test_text_stays_text_everywhere(page_of):
    def run(reward):
        fields = {"source": HOSTILE, "metrics": {HOSTILE: 1}, "status": "truncated", "reason": HOSTILE}
        return [episode(f"{HOSTILE}{n}", reward, HOSTILE, HOSTILE, HOSTILE, **fields) for n in range(6)]

    page = page_of(run(1), run(0))
    assert page.locator("img, b").count() == 0 and page.locator("script").count() == 2
    assert page.locator(".sample .tokens").first.text_content() == HOSTILE
    page.get_by_text("6 tasks changed").click()
    page.locator("[data-task]").last.click()
    assert [title.split(" · ")[1] for title in page.locator(".sample h3").all_inner_texts()] == [
        "reward 1",
        "reward 0",
    ]


def test_a_large_run_states_its_sample_and_a_finding_opens_its_example(page_of):
    page = page_of(training(lambda progress: 0.03), flags=["--browse", 40])
    assert "Over all 768 episodes" in page.inner_text("body") and "Browsing 40 of 768" in page.inner_text(
        "body"
    )
    example = page.locator(".finding button").last
    example.click()
    assert example.inner_text().split(",")[0] in page.locator("#group summary").inner_text()
    assert page.locator("#curves polyline").count() == 1
