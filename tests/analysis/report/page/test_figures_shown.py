"""The top of the page: failures, comparisons and training curves."""

import json
from pathlib import Path

import pytest
from msgspec import structs
from msgspec.structs import replace

from tests.support.runs import episode, training, write_run

pytestmark = pytest.mark.browser


def test_failures_and_an_unfinished_run_come_first(page_of):
    failed = [episode(n, None, reason=f"port {8000 + n} refused") for n in range(60)]
    failed += [episode(n, None, reason="KeyError", notes={"traceback": "in grade"}) for n in range(60, 68)]
    run = write_run(Path("run"), [*failed, *(episode(n, 1) for n in range(68, 100))])
    settings = {"format": 1, "settings": {"n": 1, "task_count": 120}, "tokenizer": "bytes"}
    (run / "run.json").write_text(json.dumps(settings))
    page = page_of(run, flags=["--browse", 5])

    unfinished, failures = page.locator("header + section > .alert").all_inner_texts()
    assert "100 of 120 episodes" in unfinished and failures.startswith("68 of 100 episodes failed")
    assert "60 \u00d7 port 8059 refused" in failures and "8 \u00d7 KeyError" in failures
    text = page.inner_text("body")
    assert "No finding" not in text and "Over all" not in text
    assert "Over the 32 graded episodes of 100" in text and "on 32 of 100 tasks" in text
    page.locator(".alert button").last.click()
    assert page.locator(".chosen .why > *").all_inner_texts() == [
        "Failure",
        "KeyError",
        "Traceback",
        "in grade",
    ]


def test_the_tasks_that_fell_are_listed_and_open_on_both_runs(page_of):
    def run(rewards):
        return [
            episode(task, rewards[source][sample] if task < 200 else 0, "a", source=source, sample=sample)
            for source in ("gains", "losses")
            for task in range(500)
            for sample in range(4)
        ]

    before = run({"gains": [0, 0, 0, 0], "losses": [0, 1, 1, 1]})
    after = run({"gains": [1, 1, 1, 1], "losses": [0, 0, 1, 0]})
    after = [structs.replace(record, prompt=record.prompt[::-1]) for record in after]
    page = page_of(before, after, flags=["--browse", 100])
    page.get_by_text("200 fell and 200 rose").click()
    fell = page.locator(".fell > *").all_inner_texts()
    assert set(fell) == {f"losses/{task}: 0.750 → 0.250" for task in range(200)}
    assert page.locator(".fell button").count() >= 50

    page.locator(".fell button").nth(49).click()
    columns = page.locator(".run")
    assert columns.locator("h2").all_inner_texts() == ["Before: run0", "After: run1"]
    leaders = [column.locator(".sample").first for column in columns.all()]
    assert [card.locator("h3").inner_text().split(" · ")[1] for card in leaders] == ["reward 1", "reward 0"]
    for card in leaders:
        box = card.bounding_box()
        assert 0 < box["y"] < 400 and box["x"] > 0 and box["x"] + box["width"] <= 1280
    assert page.locator(".sample").count() == 8
    assert [label[-7:] for label in page.locator("#group summary").all_inner_texts()] == [
        "in run0",
        "in run1",
    ]

    page.select_option("[name=change]", "fell")
    names = page.locator("#list span:first-child").all_inner_texts()
    assert len(names) >= 400 and all(name.startswith("losses/") for name in names)


def training_run(steps=4):
    """Of ten tasks, validation solves 7, 5, 3 and 1. Training solves 1, 2, 3 and 4 of one source."""
    for step in range(steps):
        solved = {("train", "sums"): step + 1, ("train", "facts"): 9, ("validation", "held"): 7 - 2 * step}
        for (split, source), count in solved.items():
            for task in range(10):
                place = {"source": source, "split": split, "step": 10 * step, "group": f"{step}-{task}"}
                yield episode(task, float(task < count), metrics={"searches": step}, **place)


def test_a_training_run_leads_with_its_last_step_and_says_what_is_pooled(page_of):
    last, pooled = page_of(training_run()).locator("#figures > .row table").all()
    assert last.locator("th").first.inner_text() == "reward at the last step"
    assert pooled.locator("th").first.inner_text() == "reward, all steps pooled"
    cells = [
        table.locator("tr", has_text="validation").locator("td").inner_text() for table in (last, pooled)
    ]
    assert cells[0].startswith("0.100") and "at step 30" in cells[0] and cells[1].startswith("0.400")


def test_curves_have_axes_a_line_for_each_source_and_lead_to_a_steps_episodes(page_of):
    page = page_of(training_run())
    train, validation = page.locator("figure").all()
    assert train.locator("figcaption > *").all_inner_texts() == ["train", "facts", "sums", "all"]
    assert len({line.get_attribute("stroke") for line in page.locator("polyline").all()}) == 4
    assert validation.locator(".y.tick").all_text_contents() == ["0", "0.2", "0.4", "0.6", "0.8", "1"]

    tick = train.locator(".x.tick", has_text="20")
    tick.hover(force=True)
    assert train.locator(".readout > *").all_inner_texts() == [
        "step 20",
        "facts: 0.9 (10 episodes)",
        "sums: 0.3 (10 episodes)",
        "all: 0.6 (20 episodes)",
    ]
    tick.click(force=True)
    assert [page.input_value(f"[name={name}]") for name in ("split", "step")] == ["train", "20"]
    assert page.locator("#list small").all_inner_texts() == ["train · step 20"] * 20

    page.select_option("#curve", "searches")
    page.reload()
    validation.locator(".chart").press("ArrowLeft")
    assert validation.locator(".readout > *").all_inner_texts() == ["step 20", "held: 2 (10 episodes)"]


def test_a_step_and_a_group_show_the_range_that_failed_episodes_leave_their_mean(page_of):
    place = {"step": 1, "group": "a", "split": "train"}
    page = page_of([episode(1, reward, sample=n, **place) for n, reward in enumerate([1, None, None])])
    page.locator(".chart").hover()
    assert "qa: 1 (1 episode) (could be 0.333 to 1)" in page.inner_text(".readout")
    assert page.locator(".chart .range").count() == 1
    assert "mean reward 1 (could be 0.333 to 1)" in page.inner_text(".rewards")


def test_training_runs_are_compared_at_their_last_steps_and_their_episodes_are_labelled(page_of):
    longer = [replace(record, group=f"other {record.group}") for record in training_run()]
    page = page_of(training_run(steps=2), longer)
    page.get_by_text("4 fell and 2 rose").click()
    page.get_by_text("held/4 (validation): 1.000 → 0.000").click()
    places = page.locator(".sample > header + p").all_inner_texts()
    assert places == ["run0 · validation · step 10", "run1 · validation · step 30"]
    page.click("#clear")
    for name, value in {"run": "run0", "split": "validation", "step": "10"}.items():
        page.select_option(f"[name={name}]", value)
    assert page.locator("#list small").all_inner_texts() == ["run0 · validation · step 10"] * 10


def test_a_constant_is_drawn_on_an_axis_that_starts_at_0(page_of):
    metrics = {"searches": 3, "fee": -2, "none": 0}
    page = page_of([episode(step, 1, step=step, split="train", metrics=metrics) for step in (1, 2)])
    for figure, ends in {"reward": "0 1", "searches": "0 6", "fee": "-4 0", "none": "0 1"}.items():
        page.select_option("#curve", figure)
        ticks = page.locator(".y.tick").all_text_contents()
        assert f"{ticks[0]} {ticks[-1]}" == ends


def test_a_findings_own_backticks_are_code_and_those_of_a_model_are_text(page_of):
    same = "it's `ls` and <b>`pwd`</b> once more"
    run = [episode(task, 1, same, sample=sample) for task in range(6) for sample in range(2)]
    page = page_of(run)
    assert page.locator(".finding code").all_inner_texts() == ["rollgym signal"]
    text = page.inner_text("#findings")
    assert same in text and text.count("`") == 4


def test_a_step_says_how_many_of_its_episodes_are_held_and_validation_comes_first(page_of):
    train = training(lambda progress: 0.5, steps=10, prompts=4, n=4)
    validation = training(lambda progress: 0.5, steps=2, prompts=40, n=1, split="validation")
    page = page_of([*train, *validation], flags=["--browse", 120])
    charts = page.locator(".chart")
    charts.last.press("Enter")
    assert page.inner_text("#matches") == "40 episodes" and page.locator("#list button").count() == 40
    charts.first.press("Enter")
    held = page.locator("#list button").count()
    assert 0 < held < 16 and page.inner_text("#matches").startswith(f"{held} of 16 episodes.")
    page.fill("[name=text]", "no such text")
    assert page.inner_text("#matches").startswith(f"0 episodes, among {held} of 16.")


def test_next_goes_to_the_next_task_that_fell(page_of):
    def run(rewards):
        return [episode(task, reward, sample=n) for task, reward in enumerate(rewards) for n in range(2)]

    page = page_of(run([1, 1, 0, 1, 1]), run([0.5, 1, 1, 0, 0.75]))
    page.get_by_text("3 fell and 1 rose").click()
    page.locator(".fell button").first.click()
    titles = [page.inner_text("#title")]
    for button in ("#next", "#next", "#previous"):
        page.click(button)
        titles.append(page.inner_text("#title"))
        assert page.inner_text(".chosen > header + p") == "run1"
    assert titles == ["qa/3", "qa/0", "qa/4", "qa/0"]
