import pytest

from rollgym.envs.code.grader import VERDICTS
from tests.support.runs import episode

pytestmark = pytest.mark.browser
RUN = [
    episode(1, 0.1 + 0.2),
    episode(2, 1 / 3),
    episode(3, None, reason="the retriever refused"),
    episode(4, 0, metrics={verdict: verdict == "wrong_answer" for verdict in VERDICTS}),
    episode(5, 0, status="truncated", reason="turns", notes={"judge": "Too vague."}, gold="Corvane"),
    episode("a&b=c #é", 1),
]


def listed(page):
    return [name.removeprefix("qa/")[0] for name in page.locator("#list span:first-child").all_inner_texts()]


def test_the_filters_find_reasons_verdicts_and_rewards_as_they_are_shown(page_of):
    page = page_of(RUN)
    texts = {"Retriever": "3", "wrong_answer": "4", "wrong answer": "4", "vague": "5", "corvane": "5"}
    for text, task in texts.items():
        page.fill("[name=text]", text)
        assert listed(page) == [task], text
    page.fill("[name=text]", "0.3")
    assert listed(page) == ["1", "2"]
    page.click("#clear")
    for reason, task in {"the retriever refused": "3", "wrong answer": "4", "turns": "5"}.items():
        page.select_option("[name=reason]", reason)
        assert listed(page) == [task] and page.inner_text("#title") == f"qa/{task}"
    for reward, tasks in {"0.3": ["1"], "0.333": ["2"], "0.31": [], "-1": []}.items():
        page.click("#clear")
        for name in ("least", "most"):
            page.locator(f"[name={name}]").press_sequentially(reward)
        assert listed(page) == tasks and page.input_value("[name=most]") == reward


def test_a_link_opens_an_episode_or_a_filter(page_of):
    page = page_of(RUN)
    page.select_option("[name=status]", "completed")
    page.locator("#list button").last.click()
    page.click("nav >> text=Figures")
    filtered = page.locator(".chosen a").evaluate("link => link.href")
    assert filtered == page.url
    page.click("#clear")
    alone = page.locator(".chosen a").evaluate("link => link.href")
    for address, tasks in ((filtered, "124a"), (alone, "12345a")):
        page.goto("about:blank")
        page.goto(address)
        assert listed(page) == list(tasks) and page.inner_text("#title") == "qa/a&b=c #é"
        assert page.locator(".chosen:focus").count() == 1

    page.goto(alone.partition("#")[0] + "#episode=qa/9/0&source=gone")
    assert "does not hold qa/9/0" in page.inner_text("#group")
    assert page.input_value("[name=source]") == "gone" and listed(page) == []


def test_back_and_forward_keep_the_boxes_and_the_list_in_step(page_of):
    page = page_of(RUN)

    def shown():
        boxes = page.input_value("[name=status]"), page.input_value("[name=text]")
        return *boxes, "".join(listed(page)), page.inner_text("#title")

    page.select_option("[name=status]", "completed")
    page.locator("[name=text]").press_sequentially("wrong")
    page.goto("about:blank")
    page.go_back()
    assert shown() == ("completed", "wrong", "4", "qa/4")
    page.go_back()  # over the whole word
    assert shown() == ("completed", "", "124a", "qa/1")
    page.go_back()
    assert shown() == ("", "", "12345a", "qa/1")
    page.go_forward()
    assert shown() == ("completed", "", "124a", "qa/1")
