"""The page of runs that the engine really played, and that trainers really recorded."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from rollgym import Env, Observation, Reward
from rollgym.cli import main
from tests.support import CORPUS, write_rows
from tests.support.chat import FakeChat, verdict
from tests.support.serving import serve

pytestmark = pytest.mark.browser
FORMATS = Path(__file__).parents[3] / "formats"
ROWS = [
    {"source": "qa", "question": "What is the capital of Vessany?", "answer": ["Corvane", "Corvane City"]},
    {"source": "code", "question": "Add.", "tests": {"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]}},
    {"source": "rooms", "question": "Find the key."},
    {"source": "cut", "question": "Where is Lake Orrin?", "answer": "Vessany"},
]
REPLIES = {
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
    write_rows(folder / "script.jsonl", [{"source": name, "response": r} for name, r in REPLIES.items()])
    (folder / "shape.py").write_text("def fee(episode):\n    return episode.reward - 0.25\n")

    def run(flags, *more):
        with chdir(folder), pytest.raises(SystemExit, match="0"):
            main(["run", *flags.split(), *more, "--policy", "script:script.jsonl"])

    shapes = "--shape shape.py:fee --shape mask_truncated"
    run(f"mix --tasks tasks.jsonl {shapes} --out mix", "--set", f"routes={json.dumps(routes)}")
    with serve(FakeChat(lambda body: f"Orrin is a lake.\n{verdict(body, 'no')}")) as api:
        judge = f"import rollgym\njudge = rollgym.Judge(rollgym.ChatModel({api.base!r}), 'It is right.')"
        (folder / "judge.py").write_text(judge)
        run("search-r1 --tasks qa.jsonl --scorer judge.py:judge --out judged", "--set", f"retriever={CORPUS}")
    return folder


def why(page):
    """What the open episode says of its reward, by label."""
    card = page.locator(".chosen")
    return dict(zip(*(card.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))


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
    assert why(page_of(played / "judged"))["The judge's reasons"].startswith("Orrin is a lake.")


def test_each_sequence_is_shown_and_counted(page_of, played):
    page = page_of(played / "mix")
    page.select_option("[name=source]", "rooms")
    headings = page.locator(".fold strong").all_inner_texts()
    assert headings == ["Turn 1", "Turn 2", "Sequence 2 of 2", "Turn 3", "Turn 4"]
    assert "turn reward 0.3" in page.locator(".turn").nth(2).inner_text()
    assert page.locator(".turn").last.locator(".policy").first.get_attribute("title").startswith("id ")
    page.get_by_text("cause: restart").click()
    assert "You wake upstairs." in page.inner_text(".restart")

    page.get_by_text("Every figure").click()
    table = page.locator("details table", has=page.locator("thead", has_text="rooms"))
    figures = dict(row.split()[:2] for row in table.locator("tbody tr").all_inner_texts())
    sampled = len("".join(REPLIES["rooms"])) + 4  # a byte for each letter, and each turn's end
    assert [float(figures[name]) for name in ("turns", "sequences", "sampled_tokens")] == [4, 2, sampled]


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
