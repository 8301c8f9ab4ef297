import pyarrow
import pyarrow.parquet
import pytest

from rollgym import InputError, make_env


def golds(tmp_path, answers, delimiter=";", **settings):
    lines = [f'q{delimiter}"{answer}"\n' for answer in answers]
    (tmp_path / "t.csv").write_text(f"question{delimiter}answer\n{''.join(lines)}")
    return [task.answer[0] for task in make_env("search-r1").read_tasks(tmp_path / "t.csv", **settings)]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (["1.250", "2,5"], ["1250", "2.5"]),
        (["-1.234 kg", "1.250.000", "1,250", "0,125"], ["-1234 kg", "1250000", "1.250", "0.125"]),
        (["1.250", "1,250", "2.5"], ["1.250", "1250", "2.5"]),
        (["x = 2,5"], ["x = 2.5"]),
        (["192.168.100.200", "7"], ["192.168.100.200", "7"]),
    ],
)
def test_the_whole_column_shows_which_mark_is_the_point(tmp_path, typed, read):
    assert golds(tmp_path, typed) == read
    assert golds(tmp_path, typed, limit=1) == read[:1]


@pytest.mark.parametrize(
    ("typed", "delimiter", "why"),
    [
        (["1.250", "2,5", "0.5"], ";", "both '2,5' .*line 3.* and '0.5' .*line 4"),
        (["1.250", "7"], ";", "no other answer"),
        (["1.250", "2,5"], "\t", "also has '2,5'"),
    ],
)
def test_a_column_that_does_not_show_it_is_refused(tmp_path, typed, delimiter, why):
    with pytest.raises(InputError, match=f"line 2: .*could be 1.250 or 1250.*{why}"):
        golds(tmp_path, typed, delimiter)


def test_two_values_beside_a_fraction_stay_as_typed_in_a_table_with_commas(tmp_path):
    assert golds(tmp_path, ["3.142", "2,5"], ",") == ["3.142", "2,5"]


@pytest.mark.parametrize("env", ["math", "search-r1"])
@pytest.mark.parametrize("kind", [pyarrow.float32(), pyarrow.float64()], ids=str)
def test_a_float_keeps_the_digits_that_were_typed(tmp_path, env, kind):
    for column in (
        pyarrow.array([6.02e23, 0.1], kind),
        pyarrow.array([[6.02e23], [0.1]], pyarrow.list_(kind)),
    ):
        table = pyarrow.table({"question": ["a", "b"], "answer": column})
        pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
        tasks = make_env(env).read_tasks(tmp_path / "t.parquet")
        assert [task.answer for task in tasks] == [["602" + "0" * 21], ["0.1"]]
