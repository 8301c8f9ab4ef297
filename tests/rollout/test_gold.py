"""An episode stores its task's gold for the reader, and for no model."""

import dataclasses
import tracemalloc
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from rollgym import ChatModel, Code, Engine, Judge, Scorer, Task, Trajectory
from rollgym.core.task import gold_text
from rollgym.policies.script import ScriptPolicy
from tests.support import read_run, search_env, write_rows
from tests.support.chat import FakeChat, verdict
from tests.support.serving import serve


@dataclasses.dataclass
class Board:
    cells: object


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (None, None),
        ([], None),
        (0, "0"),
        (False, "False"),
        (Fraction(1, 3), "1/3"),
        (r"\frac12", r"\frac12"),
        (("Paris", r"\pi"), "Paris\n\\pi"),
        ("a\ud800", "a\ufffd"),
        ({"target": [1, "b"]}, "{'target': [1, 'b']}"),
        (np.array([1, 2]), "[1 2]"),
        (Board([0]), "Board{'cells': [0]}"),
        (object(), "<object>"),
        (Unprintable(), "<Unprintable>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_answer_becomes_text(answer, text):
    assert gold_text(answer) == text


def test_a_huge_answer_is_cut_without_being_copied():
    text = "start" + "x" * 5_000_000 + "end"
    loop = [1]
    loop.append(loop)
    suite = Code.task_from_row(
        {"question": "Echo.", "tests": {"inputs": [text], "outputs": [text]}}, 0
    ).answer
    huge = [text, [text] * 3, text.encode(), {"in": [text]}, OrderedDict(a=text), Board(text), loop, suite]
    peaks = []
    for _ in range(3):  # the whole process is traced, and a copy would show each time
        tracemalloc.start()
        golds = list(map(gold_text, huge))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 200_000 and max(map(len, golds)) < 1010
    assert golds[0].startswith("start") and golds[0].endswith("end")
    assert golds[-1] == "the task's tests (1, stdin)"


async def test_the_gold_is_stored_and_neither_the_policy_nor_a_judge_sees_it():
    task = Task(id="1", prompt="Which word?", answer=["xylograph"])
    with serve(FakeChat(lambda body: verdict(body, "yes"))) as api:
        scorer = Scorer(Judge(ChatModel(api.base), "It is polite."))
        async with Engine(
            ScriptPolicy(["Hm.", "<answer>no</answer>"]), search_env(), scorer=scorer
        ) as engine:
            episode = await engine.run(task)
            read = engine.tokenizer.decode(episode.prompt_ids + episode.response_ids)
    assert (episode.answer, Trajectory.from_json(episode.to_json()).gold) == ("no", "xylograph")
    assert "Which word?" in read and "Which word?" in str(api.requests)
    assert "xylograph" not in read + str(api.requests)


def test_stored_episodes_open_with_their_gold_and_released_ones_without():
    formats = Path(__file__).parents[1] / "formats"

    def golds(name):
        return {Trajectory.from_json(line).gold for line in (formats / name).read_text().splitlines()}

    assert golds("gold/trajectories.jsonl") == {"Corvane\nCorvane City", "the task's tests (2, stdin)"}
    assert golds("1/run/trajectories.jsonl") == {None}


def test_regrading_stores_the_mended_gold(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("script.jsonl"), [{"response": "<answer>Corvane</answer>"}])
    for name, answer in {"wrong": "Orrin", "mended": "Corvane"}.items():
        write_rows(Path(f"{name}.jsonl"), [{"question": "Capital?", "answer": answer}])
    flags = "--tasks wrong.jsonl --policy script:script.jsonl --set retriever=none --out run"
    assert cli("run", "search-r1", *flags.split())[0] == 0
    Path("mended.jsonl").replace("wrong.jsonl")
    assert cli("regrade", "run", "--out", "again")[0] == 0
    episodes = read_run(Path("run")) + read_run(Path("again"))
    assert [(episode["gold"], episode["reward"]) for episode in episodes] == [("Orrin", 0), ("Corvane", 1)]
