import io
import json
from itertools import cycle

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import InputError, ToolEnv, make_env
from tests.support import CORPUS, read_run, write_rows

ROWS = [{"question": "a", "answer": ""}, {"question": "b", "answer": "2"}, {"question": "c", "answer": "3"}]


class Lenient(ToolEnv):
    async def grade(self, answer):
        return float(answer == self.task.answer)


@pytest.mark.parametrize("env", ["math", "search-r1", Lenient])
@pytest.mark.parametrize(
    "blank",
    [
        {},
        {"answer": None, "correct": True},
        {"answer": " "},
        {"answer": float("nan")},
        {"golden_answers": []},
        {"golden_answers": [""]},
        {"reward_model": {"ground_truth": ""}},
        {"options": ["x", "y"], "answerKey": ""},
    ],
    ids=str,
)
def test_a_blank_answer_stops_a_read_unless_it_is_to_be_skipped(env, blank):
    rows = [{"question": "a"} | blank, *ROWS[1:]]
    if env is not Lenient:
        with pytest.raises(InputError, match=r"row 1: .*--skip-blank-answers"):
            list(make_env(env).read_tasks(rows))
    tasks = make_env(env).read_tasks(rows, skip_blank_answers=True)
    assert ([task.id for task in tasks], [task.id for task in tasks], tasks.skipped) == (["1", "2"],) * 2 + (
        1,
    )


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        ("math", {"answer": "1"}, "no question"),
        ("search-r1", {"question": "a", "answer": {"x": 1}}, "an object without"),
        ("code", {"question": "a", "tests": {"inputs": ["1"], "outputs": []}}, "1 inputs but 0 outputs"),
        ("math", {"question": "a", "Antwort": "1"}, "every other row has a blank answer"),
    ],
)
def test_no_other_fault_is_skipped(env, row, message):
    with pytest.raises(InputError, match=message):
        list(make_env(env).read_tasks([row], skip_blank_answers=True))


def test_an_answer_of_zero_or_in_a_solution_is_not_blank():
    rows = [{"question": "a", "answer": 0}, {"question": "b", "answer": "", "solution": "\\boxed{1}"}]
    tasks = make_env("math").read_tasks(rows, skip_blank_answers=True)
    assert [task.answer for task in tasks] == [["0"], ["1"]]


def test_a_limit_counts_only_the_rows_that_are_played():
    tasks = make_env("math").read_tasks(cycle(ROWS), limit=3, skip_blank_answers=True)
    assert ([task.id for task in tasks], tasks.skipped) == (["1", "2", "4"], 2)


@pytest.mark.parametrize("command", ["run", "score", "probe", "play"])
def test_each_command_that_reads_tasks_takes_the_flag(cli, tmp_path, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("<answer>2</answer>\n"))
    tasks = write_rows(tmp_path / "t.jsonl", ROWS)
    said = write_rows(
        tmp_path / "r.jsonl", [{"task_id": n, "response": "<answer>2</answer>"} for n in (1, 2)]
    )
    flags = {
        "run": ["--policy", f"script:{said}", "--tokenizer", "bytes", "--out", tmp_path / "run"],
        "score": ["--responses", said],
    }
    arguments = [command, "search-r1", "--tasks", tasks, f"--set=retriever={CORPUS}", *flags.get(command, [])]
    assert cli(*arguments)[0] == 2
    status, _, errors = cli(*arguments, "--skip-blank-answers")
    assert (status, errors.count("skipped 1 row with a blank answer")) == (0, 1)
    if command == "run":
        assert len(read_run(tmp_path / "run")) == 2


@pytest.mark.parametrize("name", ["clean.jsonl", "clean.parquet"])
def test_a_clean_copy_leaves_skipped_rows_out(cli, tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path := tmp_path / "t.parquet")
    flags = ["--skip-blank-answers", "--clean", tmp_path / name, "--json"]
    assert json.loads(cli("probe", "search-r1", "--tasks", path, *flags)[1])["clean"]["kept"] == 2
    copied = make_env("search-r1").read_tasks(tmp_path / name)
    assert [(task.prompt, task.answer) for task in copied] == [("b", ["2"]), ("c", ["3"])]
