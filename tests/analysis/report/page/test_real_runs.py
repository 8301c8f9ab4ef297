"""The page of runs that the engine really played, and that trainers really recorded."""

import asyncio
import json
import shutil
from collections import Counter, defaultdict
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import pytest
from msgspec.structs import replace

from rollgym import Env, Limits, Observation, Reward
from rollgym.cli import main
from tests.support import CORPUS, SMOL, read_run, write_rows
from tests.support.chat import FakeChat, verdict
from tests.support.replay import play
from tests.support.restarting import Looking
from tests.support.runs import write_run
from tests.support.serving import serve

pytestmark = pytest.mark.browser
FORMATS = Path(__file__).parents[3] / "formats"
RECORDED = Path(__file__).parent / "recorded"
ROWS = [
    {"source": "qa", "question": "What is the capital of Vessany?", "answer": ["Corvane", "Corvane City"]},
    {"source": "code", "question": "Add.", "tests": {"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]}},
    {"source": "rooms", "question": "Find the key."},
    {"source": "cut", "question": "Where is Lake Orrin?", "answer": "Vessany"},
]
NUMBERS = "".join(f"        {number},\n" for number in range(20))
CHECK = (
    f"def check(candidate):\n    assert candidate(1) == [0]\n    assert candidate(20) == [\n{NUMBERS}    ]"
)
ASSERTS = {
    "source": "asserts",
    "question": "List the numbers below n.",
    "test": CHECK,
    "entry_point": "count",
}
REPLIES = {
    "asserts": ["```python\ndef count(n): return list(range(min(n, 19)))\n```"],
    "qa": ["<search>Vessany</search>", "<answer>Orrin</answer>"],
    "code": ["```python\nprint(3)\n```"],
    "rooms": ["north", "east", "west", "attic"],
    "cut": ["<search>Orrin</search>"] * 2,
}


class Rooms(Env):
    """It starts a new context after the second turn, and keeps its gold to itself."""

    @classmethod
    def may_restart(cls, options):
        return True

    async def areset(self, task, *, seed=None):
        self.turns = 0
        return Observation(task.prompt)

    async def astep(self, action):
        self.turns += 1
        if self.turns == 2:
            return Observation([{"role": "user", "content": "You wake upstairs."}], restart=True)
        return None if self.turns == 4 else Observation(f" room {self.turns} ", reward=self.turns / 10)

    async def agrade(self, actions):
        return Reward(0, answer=actions[-1].text, notes={"gold": "cellar"})


@pytest.fixture(scope="module", autouse=True)
def played(tmp_path_factory):
    """A shaped mix, and a judged run. They are played first, since the browser holds the event loop."""
    folder = tmp_path_factory.mktemp("played")
    search = {"env": "search-r1", "options": {"retriever": str(CORPUS), "top_k": 1}, "limits": {"turns": 2}}
    routes = {"qa": search, "cut": search, "code": {"env": "code"}, "rooms": {"env": f"{__file__}:Rooms"}}
    write_rows(folder / "tasks.jsonl", [row | {"id": 0} for row in ROWS])
    write_rows(folder / "qa.jsonl", ROWS[:1])
    write_rows(folder / "asserts.jsonl", [ASSERTS])
    write_rows(folder / "script.jsonl", [{"source": name, "response": r} for name, r in REPLIES.items()])
    (folder / "shape.py").write_text("def fee(episode):\n    return episode.reward - 0.25\n")

    def run(flags, *more):
        with chdir(folder), pytest.raises(SystemExit, match="0"):
            main(["run", *flags.split(), *more, "--policy", "script:script.jsonl"])

    shapes = "--shape shape.py:fee --shape mask_truncated"
    run(f"mix --tasks tasks.jsonl {shapes} --out mix", "--set", f"routes={json.dumps(routes)}")
    run("code --tasks asserts.jsonl --out asserts")
    with serve(FakeChat(lambda body: f"Orrin is a lake.\n{verdict(body, 'no')}")) as api:
        judge = f"import rollgym\njudge = rollgym.Judge(rollgym.ChatModel({api.base!r}), 'It is right.')"
        (folder / "judge.py").write_text(judge)
        run("search-r1 --tasks qa.jsonl --scorer judge.py:judge --out judged", "--set", f"retriever={CORPUS}")
    return folder


@pytest.fixture(scope="module", autouse=True)
def compacted(tmp_path_factory, smol):
    """Two episodes whose context filled up. One went on from a summary, and one dropped its results."""
    oak, elm, ash, yew = (f"<look>{tree}</look>" for tree in ("oak", "elm", "ash", "yew"))
    turns = {"summarize": [oak, elm, "All is plain.\n</summary>", ash], "drop_results": [oak, elm, ash, yew]}

    async def both():
        short, _ = await play(smol, "<answer>no</answer>", env=Looking)
        records = []
        for sample, (strategy, some) in enumerate(turns.items()):
            limits = Limits(context=len(short.prompt) + 270, when_full=strategy)
            episode, _ = await play(smol, *some, "<answer>no</answer>", env=Looking, limits=limits)
            records.append(replace(episode, sample=sample))
        return records

    folder = write_run(tmp_path_factory.mktemp("compacted"), asyncio.run(both()))
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {}, "tokenizer": SMOL}))
    return folder


def why(page):
    """What the open episode says of its reward, by label, apart from the sum of its parts."""
    lines = (page.locator(f".chosen {tag}:not(.parts)").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(*lines, strict=True))


def is_shown_whole(locator):
    return locator.evaluate("box => box.scrollHeight <= box.clientHeight")


def test_an_episode_that_scored_0_says_why(page_of, played):
    page = page_of(played / "mix")
    page.select_option("[name=source]", "qa")
    assert why(page) == {"Answer": "orrin", "Gold": "Corvane\nCorvane City"}
    page.select_option("[name=source]", "rooms")
    assert why(page) == {"Answer": "attic", "Gold": "cellar"}
    page.select_option("[name=source]", "code")
    assert why(page) == {
        "Verdict": "wrong answer",
        "Gold": "the task's tests (2, stdin)",
        "Failing test": "Test 2 of 2: wrong answer.\nInput:\n2 2\nExpected:\n4\nGot:\n3",
    }


def test_a_judges_reasons_are_shown_with_its_part_of_the_reward(page_of, played):
    page = page_of(played / "judged")
    assert why(page)["The judge's reasons"].startswith("Orrin is a lake.")
    assert page.inner_text(".chosen dd.parts") == "0 = grade 0 (0 \u00d7 0) + scorer 0"


def test_a_wrong_program_shows_the_assert_that_failed_and_its_result_whole(page_of, played):
    page = page_of(played / "asserts")
    note = why(page)["Failing test"]
    assert note.count("assert ") == 1 and "assert candidate(20) == [\n    0,\n    1," in note
    assert note.endswith(f"The program's last result:\n{list(range(19))}")
    assert is_shown_whole(page.locator("dd.note"))


def test_a_container_episode_shows_its_commands_and_the_end_of_its_tests_output(page_of):
    page = page_of(RECORDED / "terminal")
    assert why(page)["The end of the tests' output"].endswith("FAILED: /app/answer holds 41")
    assert is_shown_whole(page.locator("dd.note"))
    command, result, _, marked_up, _ = page.locator(".tokens").all_text_contents()
    assert command == "<shell>cat /app/answer</shell>" and "[exit status 1]" in result
    assert "<b>written</b>" in marked_up and not page.locator("b").count()
    assert "tools/shell" in page.inner_text(".seconds") and "containers" in page.inner_text(".seconds")


def test_each_sequence_is_shown_and_counted(page_of, played):
    page = page_of(played / "mix")
    page.select_option("[name=source]", "rooms")
    headings = page.locator(".fold strong").all_inner_texts()
    assert headings == ["Turn 1", "Turn 2", "Sequence 2 of 2", "Turn 3", "Turn 4"]
    assert "turn reward 0.3" in page.locator(".turn").nth(2).inner_text()
    assert page.locator(".turn").last.locator(".policy").first.get_attribute("title").startswith("id ")
    page.get_by_text("Unfold all").click()
    assert "You wake upstairs." in page.inner_text(".restart")
    page.get_by_text("Fold all", exact=True).click()
    assert "You wake upstairs." not in page.inner_text(".restart")
    assert page.inner_text(".chosen dd.parts") == "0.15 = grade 0 + turns 0.4 \u2212 shapes 0.25"

    page.get_by_text("Every figure").click()
    table = page.locator("details table", has=page.locator("thead", has_text="rooms"))
    figures = dict(row.split()[:2] for row in table.locator("tbody tr").all_inner_texts())
    sampled = len("".join(REPLIES["rooms"])) + 4  # a byte for each letter, and each turn's end
    assert [float(figures[name]) for name in ("turns", "sequences", "sampled_tokens")] == [4, 2, sampled]


def test_a_full_context_says_what_was_done_and_loses_no_turn_or_result(page_of, compacted):
    summarized, dropped = page_of(compacted).locator(".sample").all()
    headings = summarized.locator(".fold strong").all_inner_texts()
    assert headings == ["Turn 1", "Turn 2", "Summary", "Sequence 2 of 2", "Turn 3", "Turn 4"]
    assert "4 turns · 2 sequences" in summarized.inner_text()
    assert "went on from its summary" in summarized.locator(".restart").inner_text()
    assert "results were dropped" in dropped.locator(".restart").first.inner_text()
    # A result that came just before a new sequence is stored in that one's prompt.
    turns = dropped.locator(".turn").all_inner_texts()
    assert [turn.count("</result>") for turn in turns] == [1, 1, 1, 1, 0]


def test_a_shaped_run_shows_both_rewards_and_a_masked_episode_is_no_failure(page_of, played):
    page = page_of(played / "mix")
    assert page.locator(".alert").count() == 0 and "1 masked" in page.inner_text("#figures")
    row = page.locator("#figures > .row tr", has_text="rooms")
    assert row.inner_text().split() == ["rooms", "0.150", "0.400"]
    page.select_option("[name=status]", "masked")
    assert page.inner_text(".sample h3") == "#0 · reward -0.25 · env_reward 0 · truncated: turns"
    assert page.locator(".sample .masked").count() > 0 == page.locator(".sample .policy").count()


def test_a_released_run_opens_without_its_gold(page_of, tmp_path):
    page = page_of(shutil.copytree(FORMATS / "1/run", tmp_path / "released"))
    assert why(page)["Gold"] == "not recorded" and why(page)["Answer"]


@pytest.mark.parametrize("trainer", ["verl", "slime", "trl"])
def test_a_run_that_a_trainer_recorded_shows_its_steps_and_failures(page_of, trainer):
    lines = read_run(RECORDED / trainer)
    page = page_of(RECORDED / trainer)
    failed = sum(line["status"] == "failed" for line in lines)
    assert page.locator(".alert h2").count() == bool(failed)
    assert not failed or page.inner_text(".alert").startswith(f"{failed} of {len(lines)} episodes failed")

    splits = sorted({line["split"] for line in lines})
    assert page.locator("figcaption strong").all_inner_texts() == splits
    for split, figure in zip(splits, page.locator("figure").all(), strict=True):
        step = max(line["step"] for line in lines if line["split"] == split)
        last = [line for line in lines if (line["split"], line["step"]) == (split, step)]
        row = page.locator("table").first.locator("tr", has_text=f"{split}:", has_not_text="mean of").last
        assert row.inner_text().split()[2] == f"{mean_over_tasks(last):.3f}"
        figure.locator(".chart").press("Enter")
        places = [label.split(" · ")[:2] for label in page.locator("#list small").all_inner_texts()]
        assert places == [[split, f"step {step}"]] * len(last)
        group = page.locator(".sample").count()
        assert group in Counter(line["group"] for line in last).values()
        assert page.locator(".sample .tokens").first.text_content() in {
            line["segments"][0]["text"] for line in last if line["segments"]
        }


def mean_over_tasks(lines):
    rewards = defaultdict(list)
    for line in lines:
        if line["reward"] is not None:
            rewards[line["source"], line["task_id"]].append(line["reward"])
    return fmean(map(fmean, rewards.values()))


def test_verls_own_dump_shows_its_text_and_gold(page_of):
    page = page_of(RECORDED / "verl-dump")
    page.fill("[name=least]", "1")
    page.press("[name=least]", "Enter")
    gold = why(page)["Gold"]
    assert page.text_content(".chosen .tokens").endswith(f"<answer>{gold}</answer>")
