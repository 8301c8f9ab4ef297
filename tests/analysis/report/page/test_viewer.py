import pytest

from tests.support import ROOT
from tests.support.runs import episode, training

pytestmark = pytest.mark.browser
HOSTILE = "</script><img src=x onerror=alert(1)><b>bold</b><!-- 北京"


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


def test_a_direction_override_is_spelled_out_and_reverses_nothing(page_of):
    sly = "pay \u202eabc"
    run = [
        episode(1, 0, sly, sly, sly, answer=sly, notes={"why": sly}, source=sly),
        episode(2, None, reason=sly),
    ]
    page = page_of(run)
    assert "\u202e" not in page.inner_text("body")
    assert "pay ⟨U+202E⟩abc" in page.inner_text(".alert")
    assert page.locator(".tokens").all_text_contents() == ["pay ⟨U+202E⟩abc"] * 3
    lefts = [token.bounding_box()["x"] for token in page.locator(".tokens").first.locator("span").all()[-3:]]
    assert lefts == sorted(lefts)


def test_notes_answers_and_failures_stay_text(page_of):
    fields = {"answer": HOSTILE, "gold": HOSTILE, "notes": {HOSTILE: HOSTILE}, "question": HOSTILE}
    place = {"source": HOSTILE, "split": HOSTILE, "step": 1, "metrics": {HOSTILE: 1}}
    page = page_of([episode(1, 0, **fields, **place), episode(2, None, reason=HOSTILE, **place)])
    page.locator(".chart").hover()
    assert page.locator(".why dd").all_text_contents() == [HOSTILE] * 3
    assert HOSTILE in page.inner_text(".readout")
    page.locator(".alert button").click()
    page.reload()
    assert page.locator(".why dd").all_text_contents() == [HOSTILE]
    assert page.locator("img, b").count() == 0 and page.locator("script").count() == 2


def test_a_phone_shows_the_whole_width(page_of):
    runs = [[*training(lambda progress: 0.5, steps=3), episode("x" * 200, None, reason="y" * 200)]] * 2
    page = page_of(*runs, viewport={"width": 375, "height": 700})
    for summary in page.locator("summary").all():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator(".sample").first.bounding_box()["width"] > 330


def long_episode(task, sample, turns=30):
    texts = [text for turn in range(1, turns + 1) for text in (f"move{turn} " * 8, f"seen{turn}. " * 10)]
    return episode(task, 0, *texts[:-1], sample=sample)


def test_typing_does_not_draw_the_open_group_again(page_of):
    page = page_of([*(long_episode(1, sample) for sample in range(8)), episode(2, 0, "a finch")])
    assert page.locator(".tokens span").count() < 1000  # of 31,000 tokens
    page.clock.install()
    page.clock.pause_at(4_000_000_000)
    card = page.locator(".sample").first.element_handle()
    field = page.locator("[name=text]")

    field.press_sequentially("seen17.")
    page.clock.run_for(1000)
    assert card.evaluate("card => card.isConnected") and page.locator("#list button").count() == 8
    assert page.locator(".chosen .match strong").all_inner_texts() == ["Turn 17"]

    # Another episode opens only when the typing pauses.
    field.clear()
    field.press_sequentially("finch")
    assert card.evaluate("card => card.isConnected") and page.locator("#list button").count() == 1
    page.clock.run_for(1000)
    assert page.inner_text("#title") == "qa/2"


def test_a_long_episode_has_numbered_turns_that_fold_and_a_wide_view(page_of):
    page = page_of([long_episode(1, sample) for sample in range(2)])
    card = page.locator(".chosen")
    assert card.locator(".fold strong").all_inner_texts() == [f"Turn {n}" for n in range(1, 31)]
    assert card.locator(".tokens:visible").all_text_contents() == ["move30 " * 8]
    third = card.locator(".fold").nth(2)
    third.click()
    assert card.locator(".tokens:visible").all_text_contents()[:2] == ["move3 " * 8, "seen3. " * 10]
    third.click()
    assert card.locator(".tokens:visible").count() == 1
    card.get_by_text("Unfold all").click()
    assert card.locator(".tokens:visible").count() == 59

    narrow = card.bounding_box()["width"]
    page.get_by_text("Wide view").click()
    assert page.locator(".sample:visible").count() == 1 and card.bounding_box()["width"] > 2 * narrow
    page.get_by_text("Next").click()
    page.reload()
    assert card.locator("h3").inner_text().startswith("#1") and not page.is_visible("#list")


def test_a_long_turn_shows_its_ends_and_the_rest_on_request(page_of):
    text = "first " + "so on " * 1000 + "last"
    page = page_of([episode(1, 0, text)])
    shown = page.text_content(".tokens")
    assert shown.startswith("first") and shown.endswith("last") and len(shown) < 2100
    page.get_by_text("Show 4,010 more tokens").click()
    assert page.text_content(".tokens") == text


def test_the_open_episode_is_a_few_keys_away(page_of):
    page = page_of([episode(task, 0, "a") for task in range(1000)])
    page.focus("[name=text]")
    for _ in range(7):
        page.keyboard.press("Tab")
    assert page.locator(".chosen :focus").count() == 1

    for key in ("Escape", "End", "ArrowUp"):
        page.keyboard.press(key)
    assert page.inner_text("#title") == "qa/998" and "qa/998" in page.inner_text("#list :focus")
    page.keyboard.press("Enter")
    assert page.locator(".chosen:focus").count() == 1


def test_an_episode_shows_its_roles_and_is_headed_by_its_task(page_of):
    page = page_of(ROOT / "tests/formats/roles")
    page.get_by_text("Play.").first.click()
    card = page.locator("article.sample").first.inner_text()
    for words in (
        "Reward\n0.5 = white 0.5 (0.5 \u00d7 1) + black 0 (0.5 \u00d7 0)",
        "Role white\nreward 1",
        "Role black\nreward 0",
        "Role greeter\nnot trained",
        "Turn 2 · black",
    ):
        assert words in card
