"""Where a file's indexes start is decided over all of it."""

import csv
from itertools import cycle

import pyarrow.parquet
import pytest

from rollgym import InputError, Task, ToolEnv, make_env
from tests.support import write_rows

TEXTS = ["wood", "tin", "wool", "clay"]
UNSURE = "could be an index from 0 or from 1"


class Own(ToolEnv):
    async def grade(self, answer):
        return 0


def rows(*golds, column="answer", **more):
    return [{"question": f"Q{n}?", "choices": TEXTS, column: gold, **more} for n, gold in enumerate(golds)]


def letters(source, env="math", **settings):
    tasks = make_env(env).read_tasks(source, **settings)
    return "".join(task.extra["answer_letter"] if env is Own else task.answer[0] for task in tasks)


@pytest.mark.parametrize("env", ["math", "search-r1", Own])
@pytest.mark.parametrize(
    ("golds", "expected"), [((1, 2, 4), "ABD"), ((1, 2, 0), "BCA"), (("1", 4.0), "AD"), ((1,), "B")]
)
def test_a_first_or_last_index_anywhere_shows_the_base(tmp_path, env, golds, expected):
    given = rows(*golds)
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([given[0], *(["Q?", TEXTS, int(gold)] for gold in golds)])
    for source in (given, write_rows(tmp_path / "t.jsonl", given), tmp_path / "t.csv"):
        assert letters(source, env) == expected
        assert letters(source, env, limit=1) == expected[0]
    assert letters(iter(given), env, limit=1) == expected[0]


def test_a_subset_an_endless_iterator_and_a_named_column_are_no_exception():
    assert {letters(rows(1, 1, 4), subset=1, seed=seed) for seed in range(8)} == {"A", "D"}
    assert letters(cycle(rows(2, 4)), limit=1) == "B"
    assert letters(rows(1, 4, column="n"), columns={"answer_index": "n"}) == "AD"
    assert letters(rows([1], [4], column="golden_answers")) == "AD"


@pytest.mark.parametrize("env", ["math", Own])
def test_a_file_with_both_is_refused_and_names_the_two_rows(tmp_path, env):
    path = write_rows(tmp_path / "t.jsonl", rows(2, 0, 1, 4))
    with pytest.raises(InputError, match=r"line 2 counts from 0, and .*line 4 from 1"):
        letters(path, env, limit=1)


def test_many_rows_with_neither_are_refused_until_the_user_says():
    given = rows(*[1, 2, 3] * 4)
    with pytest.raises(InputError, match=f"{UNSURE}.*--column index_from_0=answer"):
        letters(given, limit=1)
    assert letters(given, limit=3, columns={"index_from_1": "answer"}) == "ABC"
    assert letters(rows(1, 2, column="index_from_1")) == "AB"
    for env in ("math", Own):  # so a stored run can go on
        stated = make_env(env).read_tasks(given, limit=3, columns={"index_from_0": "answer"})
        assert list(stated) == list(make_env(env).read_tasks(given[:3]))
    with pytest.raises(InputError, match="no letter, 1-based index"):
        letters(rows(0, column="index_from_1"))


def test_each_file_and_source_has_its_own_base(tmp_path):
    write_rows(tmp_path / "a.jsonl", rows(1, 0))
    write_rows(tmp_path / "b.jsonl", rows(1, 4))
    assert letters(tmp_path) == "BAAD"
    write_rows(tmp_path / "c.jsonl", rows(1))
    with pytest.raises(InputError, match=r"c\.jsonl, line 1: .*b\.jsonl, line 2 counts from 1"):
        letters(tmp_path)
    merged = rows(1, 0, source="a") + rows(1, 4, source="b")
    assert letters(merged) == "BAAD"
    with pytest.raises(InputError, match=UNSURE):
        letters(merged + rows(1, source="c"))


def test_a_small_source_follows_its_file_and_a_small_file_its_source(tmp_path):
    assert letters(rows(1, source="a") + rows(4, source="b")) == "AD"
    with pytest.raises(InputError, match=UNSURE):
        letters(rows(*[1, 2] * 10, source="a") + rows(0, source="b"))
    write_rows(tmp_path / "a.jsonl", rows(2, source="s", id="a"))
    write_rows(tmp_path / "b.jsonl", rows(4, source="s", id="b"))
    assert letters(tmp_path) == "BD"


def test_a_broken_row_cannot_hide_the_base(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", rows(1, 4))
    first, second = path.read_text().splitlines()
    path.write_text(f"{first}\n{second}\n{{broken\n")
    assert letters(path, limit=1) == "A"
    path.write_text(f"{first}\n{{broken\n{second}\n")
    with pytest.raises(InputError, match="line 2: not valid JSON"):
        letters(path, limit=1)


@pytest.mark.parametrize(
    ("row", "letter"),
    [
        ({"answer": 2, "answer_text": "tin"}, "B"),
        ({"answer": "B", "answer_index": 2}, "B"),
        ({"answer": 2, "choices": ["1) wood", "2) tin", "3) wool"]}, "B"),
        ({"answer": 4, "question": "Q? A. wood B. tin C. wool D. clay"}, "D"),
        ({"answer": 4, "choices": ["2", "3", "4", "5"]}, "C"),
    ],
)
def test_what_a_row_shows_by_itself(row, letter):
    assert letters([{"question": "Q?", "choices": TEXTS} | row]) == letter


def test_numbers_that_are_the_options_texts_are_not_taken_for_indexes():
    values = rows(2, choices=["1", "2", "3", "4"]) + rows(12, choices=["10", "12"])
    assert letters(values) == "BB"
    with pytest.raises(InputError, match="no letter"):
        letters(rows(4, choices=["2 cm", "4 cm", "6 cm", "8 cm"]))
    with pytest.raises(InputError, match="either an index from 1 or an option's text"):
        letters(rows(1) + rows(4, choices=["2", "4", "6", "8"]))


def test_an_environment_that_reads_indexes_itself_is_left_to_it():
    class Shifting(Own):
        @classmethod
        def task_from_row(cls, row, index):
            return super().task_from_row({**row, "answer": row["answer"] - 1}, index)

    class Apart(Own):
        @classmethod
        def task_from_row(cls, row, index):
            return Task(id=index, prompt=row["question"], extra=dict(row))

    assert [task.extra["answer_letter"] for task in make_env(Shifting).read_tasks(rows(2, 4))] == ["B", "D"]
    assert [task.extra for task in make_env(Apart).read_tasks(rows(0, 4))] == rows(0, 4)


def test_a_clean_copy_keeps_the_base_without_the_row_that_showed_it(cli, tmp_path):
    path, copy = write_rows(tmp_path / "t.jsonl", rows(1, 4)), tmp_path / "clean.jsonl"
    cli("probe", "search-r1", "--tasks", path, "--clean", copy)
    copy.write_text(copy.read_text().splitlines()[0])
    spec = make_env("search-r1")
    assert list(spec.read_tasks(copy)) == list(spec.read_tasks(path, limit=1))


@pytest.mark.parametrize(
    ("names", "golds"),
    [
        ("answerA answerB answerC", ["2", "3"]),
        ("answer0 answer1 answer2", [1, 0]),
        ("option1 option2 option3", ["2", "1"]),
        ("opa opb opc", [1, 0]),
        ("A B C", [2, 3]),
    ],
)
def test_options_may_have_a_column_each(names, golds):
    options = dict(zip(names.split(), ["sat", "ran", "hid"], strict=True))
    task, _ = make_env("search-r1").read_tasks(
        [{"question": "Q?", "label": gold} | options for gold in golds]
    )
    assert (task.prompt, task.answer) == ("Q?\nA. sat\nB. ran\nC. hid", ["B"])


@pytest.mark.parametrize("columns", [{"a": 3, "b": 4, "c": 5}, {"answer1": "two", "answer2": "three"}])
def test_other_columns_that_run_in_order_are_no_options(columns):
    [task] = make_env("math").read_tasks([{"question": "Q?", "answer": 3} | columns])
    assert (task.prompt, task.answer) == ("Q?", ["3"])


def test_a_gold_that_no_index_could_be_shows_that_the_golds_are_values():
    rows = [(["2", "3", "5", "7"], 2), (["21", "2.5", "23", "24"], 2.5), (["2", "0", "5", "7"], 0)]
    tasks = make_env("math").read_tasks([{"question": "Q?", "choices": c, "answer": a} for c, a in rows])
    assert [task.answer for task in tasks] == [["A"], ["B"], ["B"]]


def test_a_parquet_copy_which_could_lose_the_base_is_refused(cli, tmp_path):
    plain = [row | {"choices": None} for row in rows(*[7] * 150)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(plain + rows(1, 4)), path := tmp_path / "t.parquet")
    status, _, err = cli("probe", "search-r1", "--tasks", path, "--clean", tmp_path / "clean.parquet")
    assert status != 0 and "indexes from 1" in " ".join(err.split())
