import json

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import InputError, make_env
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.catalog_files import CatalogEntry
from rollgym.envs.recsys.env import RecSys
from tests.support import shared, write_rows
from tests.support.recsys import onerec_row, sid

CATALOGS = {
    "index.json": {
        "7": ["<s_a_1>", "<s_b_2>", "<s_c_3>"],
        "8": ["<s_a_1>", "<s_b_2>", "<s_c_3>"],
        "9": ["<s_a_0>", "<s_b_0>", "<s_c_10>"],
    },
    "text.json": {"7": sid(1, 2, 3, marked=True), "8": sid(1, 2, 3), "9": sid(0, 0, 10)},
    "sid2pid.json": {
        str(8192**2 + 2 * 8192 + 3): [{"pid": 8, "count": 1}, {"pid": 7, "count": 5}],
        "10": [{"iid": 9}],
    },
    "pid2sid.parquet": {"pid": [7, 8, 9], "sid": [[1, 2, 3], [1, 2, 3], [0, 0, 10]]},
    "table.csv": f'Item ID;SID\n7;{sid(1, 2, 3)}\n8;"[1, 2, 3]"\n9;{sid(0, 0, 10)}\n',
}


@pytest.mark.parametrize("name", CATALOGS)
def test_every_layout_gives_the_same_catalogue(tmp_path, name):
    path, content = tmp_path / name, CATALOGS[name]
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.table(content), path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    catalog = Catalog.read(path)
    assert (len(catalog), catalog.sid_format.write(catalog.sid_of("9"))) == (3, sid(0, 0, 10))
    assert (catalog.items_of(("1", "2", "3")), catalog.items_of(("1", "2", "4"))) == (["7", "8"], [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"1": ["<a_1>", "<b_1>"], "2": ["<a_1>"]}], "item 2 has the SID .* expected <a_N><b_N>"),
        ([{"1": "<a_1>", "2": "<s_a_1>"}], "item 2"),
        ([{"1": "<a_01>"}], "item 1"),
        ([{"1": [1, -2]}], "item 1"),
        ([{"1": {"title": "Tape"}}], "item 1"),
        ([{"1": None}], "item 1"),
        ([{"id": 1, "sid": [1]}, {"id": 1, "sid": [2]}], "item 1 is listed twice"),
        ([{"id": 1, "title": "Tape"}], "line 1: not a catalogue entry"),
        ([{}], "no items"),
    ],
)
def test_a_broken_catalogue_names_the_item(tmp_path, rows, message):
    with pytest.raises(InputError, match=f"bad.jsonl.*{message}"):
        Catalog.read(write_rows(tmp_path / "bad.jsonl", rows))


def test_training_and_benchmark_rows_give_the_same_task():
    row = onerec_row(targets=[(1, 2, 3), (2, 2, 3)])
    *messages, last = json.loads(row["messages"])
    truth = last["content"][0]["text"]
    benchmark = row | {
        "messages": repr(messages),
        "metadata": json.dumps({"answer": truth, "answer_pid": [4, 0]}),
    }
    training, held_out = (RecSys.task_from_row(r, 0) for r in (row, benchmark))
    assert (training.key, training.answer, len(training.prompt)) == (("video", "u1"), truth, 2)
    assert (held_out.prompt, held_out.answer, held_out.extra["target_items"]) == (
        training.prompt,
        truth,
        ["4"],
    )


@pytest.mark.parametrize(
    "rows",
    [
        [{"a": [1, 2, 3, 4, 5], "b": [6, 7]}],
        [{"user_id": "a", "sequence": "1 2 3 4 5"}, {"user_id": "b", "sequence": [6, 7]}],
    ],
)
def test_sequences_are_split_leave_one_out(tmp_path, rows):
    def tasks(split):
        found = make_env("recsys", split=split).read_tasks(write_rows(tmp_path / "inter.json", rows))
        return [(t.id, "".join(t.extra["history_items"]), *t.extra["target_items"]) for t in found]

    assert tasks("test") == [("a", "1234", "5"), ("b", "6", "7")]
    assert tasks("validation") == [("a", "123", "4")]
    assert tasks("train") == [("a/1", "1", "2"), ("a/2", "12", "3")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Next?", "answer": "tape"}, "no target"),
        ({"name": "x"}, "no prompt"),
        ({"u": [1]}, "user u has 1"),
    ],
)
def test_a_row_that_is_no_task_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: {message}"):
        list(make_env("recsys").read_tasks(write_rows(tmp_path / "rows.jsonl", [row])))


def test_a_subset_depends_on_its_seed_and_not_on_the_order_of_rows(tmp_path):
    def drawn(names, **choice):
        path = write_rows(tmp_path / "rows.jsonl", map(onerec_row, map(str, names)))
        return {task.id for task in make_env("recsys").read_tasks(path, **choice)}

    ten = drawn(range(50), subset=10)
    assert len(ten) == 10 and ten == drawn(reversed(range(50)), subset=10) != drawn(
        range(50), subset=10, seed=1
    )
    assert drawn(range(50), subset=4) < ten


@pytest.mark.parametrize(
    ("tasks", "index", "items"),
    [
        ("Industrial_and_Scientific.test.csv.gz", "Industrial_and_Scientific.index.json", 3686),
        ("Beauty.inter.json.gz", "Beauty.index.json.gz", 12101),
    ],
)
@pytest.mark.real
def test_public_sets_load_and_probe_clean(cli, tasks, index, items):
    tasks, index = shared(f"data/recsys/{tasks}"), shared(f"data/recsys/{index}")
    assert len(Catalog.read(index)) == items
    status, out, err = cli("probe", "recsys", "--tasks", tasks, "--set", f"catalog={index}", "--limit", 50)
    assert status == 0, out + err


def test_ids_saved_as_floats_and_gaps_in_counts_are_read(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("item_id,sid,count\n7.0,<a_1>,NaN\n8.0,<a_1>,5\n9.0,<a_2>,3\n")
    catalog = Catalog.read(path)
    assert (catalog.items_of(("1",)), catalog.popular_sids(9)) == (["8", "7"], [("1",), ("2",)])
    task = RecSys.task_from_row({"history_item_id": "9.0", "item_id": "7.0"}, 0)
    assert task.extra == {"target_items": ["7"], "history_items": ["9"]}


def test_the_most_popular_list_is_as_long_as_asked():
    catalog = Catalog(CatalogEntry(str(n), [n], 2000 - n) for n in range(1500))
    assert (catalog.popular_items(1200)[-1], catalog.popular_sids(1200)[-1]) == ("1199", ("1199",))


def test_a_last_message_with_the_target_only_in_its_thought_leaves_the_prompt():
    last = {"role": "assistant", "content": f"<think>{sid(1, 2, 3)}</think>Tape."}
    row = {"messages": [{"role": "user", "content": "Next?"}, last], "answer": sid(1, 2, 3)}
    assert [message.role for message in RecSys.task_from_row(row, 0).prompt] == ["user"]
