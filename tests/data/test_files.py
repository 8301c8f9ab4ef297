import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import InputError, Message, Task, make_env
from tests.support import shared, write_rows

ROWS = [
    {"id": "007", "question": 'Who, "é"?', "answers": ["a", "b"]},
    {"id": "8", "question": "When?", "answers": ["1"]},
]
TASKS = [Task(id=row["id"], source="set", prompt=row["question"], answer=row["answers"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'ID,Question, Answers \n007,"Who, ""é""?","[\'a\', \'b\']"\n\n8,When?,1\n'
FORMS = {
    "plain.jsonl": JSONL.encode(),
    "windows.jsonl": f"\n{JSONL}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "commas.csv": CSV.encode("utf-8-sig"),
    "spaced.csv": CSV.replace(',"', ', "').replace(",When", ", When").encode(),
    "semicolons.csv": 'id;query;golden answers\n007;"Who, ""é""?";"[""a"", ""b""]"\n8;When?;1\n'.encode(),
    "tabs.tsv": 'id\tquestion\tanswer\n007\t"Who, ""é""?"\t[\'a\', \'b\']\n8\tWhen?\t1\n'.encode("utf-16"),
}


def read(*paths, **settings):
    return list(make_env("search-r1").read_tasks(paths, **settings))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(tmp_path, form):
    path = tmp_path / f"set.{form.partition('.')[2]}"
    path.write_bytes(FORMS[form])
    assert read(path) == TASKS


def test_parquet_gives_the_same_tasks(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set.parquet")
    assert read(tmp_path / "set.parquet") == TASKS


def test_identity_falls_back_on_the_row_number_and_the_files_stem(tmp_path):
    rows = [
        {"question": "?", "answer": 0},
        {"task_id": 0, "source": "b", "prompt": "Own.", "answer": 2.0, "x": 1},
    ]
    assert read(write_rows(tmp_path / "a.jsonl", rows)) == [
        Task(id="0", source="a", prompt="?", answer=["0"]),
        Task(id="0", source="b", prompt=[Message("user", "Own.")], answer=["2"], extra={"x": 1}),
    ]


def test_a_limit_reads_no_further(tmp_path):
    (tmp_path / "set.jsonl").write_text(JSONL + "{broken")
    assert read(tmp_path / "set.jsonl", limit=2) == TASKS


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", JSONL + '{"text": "?", "answer": "x"}', "line 3: no question.*the row has text, answer"),
        ("a.jsonl", '{"question": " ", "answer": "x"}', "line 1: no question"),
        ("a.jsonl", '{"question": "?"}', "line 1: no gold answer"),
        ("a.jsonl", '{"question": "?", "answer": [""]}', "line 1: the gold answer must be"),
        ("a.jsonl", '{"prompt": [{"content": "?"}], "answer": "x"}', "needs `role` and `content`"),
        ("a.jsonl", JSONL + JSONL, "line 3: id '007' appears twice in source 'a'"),
        ("a.jsonl", JSONL + '{"question": ', "line 3: not valid JSON"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "[1]", "item 1: a row is an object"),
        ("a.json", "[" * 100_000, "limit of 100 levels"),
        ("a.csv", "question,answer\nWho, me?,x\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'question,answer\n"Who?,x\nWhen?,y\n', "unexpected end of data"),
        ("a.csv", "question,answer\n\udce9?,x\n", "not UTF-8"),
        ("a.parquet", "text", "not a readable Parquet file"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_a_broken_file_is_named_with_its_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "name, count",
    [
        ("hotpotqa.jsonl", 500),
        ("nq_open_dev.jsonl", 3610),
        ("hotpotqa_native.json.gz", 100),
        ("searchr1_nq_test.parquet", 3610),
    ],
)
def test_real_sets_load_as_they_come(name, count):
    assert len(read(shared(f"data/search/{name}"))) == count
