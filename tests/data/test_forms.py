"""The same tasks, in every form that people keep them in."""

import csv
import gzip
import io
import json

import datasets
import pandas
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import InputError, make_env
from rollgym.data import bounds, json_rows
from rollgym.data.rows import read_rows
from rollgym.data.settings import read_mapping
from rollgym.envs.recsys.catalog import Catalog
from rollgym.retrieval.building import build_index
from rollgym.retrieval.index import Index
from tests.support import write_rows

SPEC = make_env("search-r1")
ROWS = [
    {"id": "a", "question": 'Who said "no, thanks"; and\nwhy?', "answer": ["Zoë", "O'Neil"]},
    {"id": "b", "question": "北京\tor\u2028not?", "answer": ["1871"]},
]
EXPECTED = [tuple(row.values()) for row in ROWS]


def read(source, **settings):
    return [(task.id, task.prompt, task.answer) for task in SPEC.read_tasks(source, **settings)]


def table(rows, delimiter=",", header=None, lists=json.dumps):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(header or rows[0])
    writer.writerows([lists(v) if isinstance(v, list) else v for v in row.values()] for row in rows)
    return text.getvalue()


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


TEXTS = {
    "a.jsonl": lines(ROWS),
    "b.jsonl": "\r\n" + lines(ROWS, "\r\n\r\n"),
    "c.json": json.dumps(ROWS),
    "d.json": json.dumps(ROWS, indent="\t"),
    "e.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "f.txt": lines(
        [{"ID": r["id"], " Query": r["question"], "Golden Answers": repr(r["answer"])} for r in ROWS]
    ),
    "g.jsonl": lines([ROWS[0], ROWS[1] | {"answer": 1871.0}]),
    "h.csv": table(ROWS),
    "i.tsv": table(ROWS, "\t", lists=repr),
    "j.csv": "Quiz, second draft\r\n\r\n" + table(ROWS, ";", [" Id", "Question ", "ANSWERS"]) + ";;\r\n",
    "k.csv": "sep=;\r\nQuestion\r\n" + table(ROWS, ";"),
    "l.txt": table(ROWS[:1]) + table(ROWS[1:]),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "zipped"), [("utf-8", False), ("utf-8-sig", True), ("utf-16", False)])
def test_every_text_form_gives_the_same_tasks(tmp_path, name, encoding, zipped):
    data = TEXTS[name].encode(encoding)
    (path := tmp_path / (name + ".gz" * zipped)).write_bytes(gzip.compress(data) if zipped else data)
    assert read(path) == EXPECTED


def test_so_do_parquet_folders_globs_and_rows_in_memory(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), parquet := tmp_path / "t.parquet")
    (zipped := tmp_path / "t.parquet.gz").write_bytes(gzip.compress(parquet.read_bytes()))
    (folder := tmp_path / "parts" / ".cache").mkdir(parents=True)
    for name, rows in [
        ("1.jsonl", ROWS[:1]),
        ("2.jsonl", ROWS[1:]),
        (".cache/3.jsonl", ROWS),
        ("README.md", ROWS),
    ]:
        write_rows(folder.parent / name, rows)
    in_memory = [ROWS, iter(ROWS), datasets.Dataset.from_list(ROWS), pandas.read_parquet(parquet)]
    for source in (parquet, zipped, folder.parent, f"{tmp_path}/p*/*.jsonl", *in_memory):
        tasks = SPEC.read_tasks(source)
        assert [[(t.id, t.prompt, t.answer) for t in tasks] for _ in "ab"] == [EXPECTED] * 2, source


def test_an_option_maps_any_other_column_and_outranks_the_usual_ones(cli, tmp_path):
    rows = [
        {"Nr": r["id"], "Die Frage": r["question"], "gold": r["answer"], "answers": "wrong"} for r in ROWS
    ]
    (path := tmp_path / "t.csv").write_text("Titel\n" + table(rows, ";"), newline="")
    assert read(path, columns={"id": "nr", "question": "Die Frage", "answer": "gold"}) == EXPECTED
    responses = write_rows(tmp_path / "r.jsonl", [{"task_id": 1, "response": "<answer>1871</answer>"}])
    command = ["score", "search-r1", "--tasks", path, "--responses", responses, "--column", "answer=gold"]
    assert json.loads(cli(*command, "--column", "question=die frage")[1])["reward"] == 1
    assert "line 3: no column 'x'; the row has Nr, Die Frage" in cli(*command, "--column", "question=x")[2]


def test_a_corpus_may_be_a_folder_with_its_own_column_names(cli, tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/1.tsv").write_text("Name\tBody\nFinch\tA small bird.\n")
    write_rows(tmp_path / "c/2.jsonl", [{"Name": "Orrin", "Body": "A deep lake."}])
    assert (
        cli(
            "index",
            tmp_path / "c",
            "--out",
            tmp_path / "i",
            "--column",
            "title=name",
            "--column",
            "text=body",
        )[0]
        == 0
    )
    assert Index(tmp_path / "i").find(["lake"], 1)[0][0].document.contents == '"Orrin"\nA deep lake.'
    with pytest.raises(InputError, match="a passage needs"):
        build_index(tmp_path / "c", tmp_path / "j")


VISIBLE = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1).map(
    "x{}x".format
)


@given(
    st.lists(st.tuples(VISIBLE, VISIBLE), min_size=1, max_size=4), st.sampled_from(",;\t"), st.integers(1, 30)
)
def test_any_text_survives_a_table_and_json_read_in_any_pieces(
    tmp_path, monkeypatch, pairs, delimiter, chunk
):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    forms = {
        "t.csv": table(rows, delimiter),
        "t.jsonl": lines(rows),
        "t.json": json.dumps(rows, indent=chunk % 2 or None),
    }
    for name, text in forms.items():
        (tmp_path / name).write_bytes(text.encode())
        assert [row.fields for row in read_rows(tmp_path / name)] == rows


@given(
    st.lists(
        st.sampled_from([*'{}[]",:;\n\r\t 1\\\0', "question", "answer", "sep=", "PAR1", "\x1f\x8b", "é"])
    ),
    st.sampled_from(["csv", "json", "txt"]),
)
def test_any_file_gives_tasks_or_a_message(tmp_path, pieces, ending):
    (path := tmp_path / f"t.{ending}").write_bytes("".join(pieces).encode("latin-1"))
    try:
        assert read(path)
    except InputError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", lines(ROWS) + '{"id": "c", "question": "cut', "line 3: not valid JSON"),
        ("t.json", json.dumps(ROWS, indent=1)[:-2], "item 3: not valid JSON"),
        ("t.json", '[\n{"question": "a",\n"answer": b}]', "item 1: not valid JSON at line 3"),
        ("t.jsonl", lines([ROWS[0], ROWS[0]]), "line 2: id 'a' appears twice"),
        ("t.jsonl", '{"question": "a", "Question": "b", "answer": 1}', "'question' and 'Question' differ"),
        ("t.json", '{"7": [1], "7": [2]}', "the key '7' appears twice"),
        ("t.csv", 'question,answer\na,b\n"open,c\nd,e\n', "line 3: .*quote left open"),
        ("t.csv", "question,answer\na,b,c\n", "line 2: 3 cells under a header of 2"),
        ("t.csv", "question,answer\na,b\nc\n", "line 3: no gold answer"),
        ("t.jsonl", "data/t.jsonl".ljust(257, "\0") + "ustar", "a tar archive"),
        ("t.xlsx", "PK\3\4", "Excel"),
        ("t.jsonl", '{"question": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*limit of 100 levels"),
        ("t.jsonl", '{"question": ' + "[" * 10**6, "limit of 100 levels"),
        ("t.csv", "question,answer\na," + "[" * 150 + "]" * 150, "line 2: .*limit of 100 levels"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_broken_is_named_with_its_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start"), [("t.jsonl", '{"question": "'), ("t.json", '[{"question": "'), ("t.csv", "")]
)
def test_a_row_over_the_limit_is_refused_without_reading_the_rest(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(bounds, "ROW_CHARACTERS", 100_000)
    (tmp_path / name).write_bytes((start + "x" * 500_000).encode() + b"\xff")
    with pytest.raises(InputError, match="over the limit of 100,000 characters"):
        read(tmp_path / name)


@pytest.mark.parametrize("form", [lines, json.dumps, table])
def test_a_limit_reads_no_more_than_it_needs(tmp_path, form):
    rows = [{"question": "q" * 100, "answer": "a"}] * 5000
    (tmp_path / "t").write_bytes(form(rows).encode() + b"\xff")
    assert len(read(tmp_path / "t", limit=3)) == 3
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path / "t")


@pytest.mark.parametrize("text", ["n: 8\r\nset: {a: é}\r\n", '{\n\t"n": 8,\n\t"set": {"a": "é"}\n}'])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_other_files_are(tmp_path, text, encoding):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    assert read_mapping(tmp_path / "c.yaml") == {"n": 8, "set": {"a": "é"}}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("question,gold\nq,a\nquery,answer\n", [["q", "a"], ["query", "answer"]]),
        ("Name,Body\na,b\nc,text\nd,e\n", [["a", "b"], ["c", "text"], ["d", "e"]]),
        ('prompt,gold\n"Of\nid,title,text\nwhich?",a\n', [["Of\nid,title,text\nwhich?", "a"]]),
        ("Source,NQ\nquestion,answer\nq,a\n", [["q", "a"]]),
        ("Quiz, second draft\nby Ann\nquestion,gold\nq,a\n", [["q", "a"]]),
        ('response\nYes, both\n""\n\nresponse\n', [["Yes, both"], [""], ["response"]]),
        ("id,response\n1,    return 1\n", [["1", "    return 1"]]),
        ('id, response\n1, "a, b"\n', [["1", "a, b"]]),
        (
            'id\ttext\n1\t"Heroes" is a song\n2\t"if a:\n\tb"\n',
            [["1", '"Heroes" is a song'], ["2", "if a:\n\tb"]],
        ),
        (",question,\n0,q,note\n", [["0", "q", "note"]]),
        ('id,text\n1,a\n\ufeff"ID","Text"\n2,b\n', [["1", "a"], ["2", "b"]]),
        ('{"id": "1"}\n\ufeff{"id": "2"}\n', [["1"], ["2"]]),
    ],
)
def test_no_row_or_cell_is_lost_or_made_up(tmp_path, text, rows):
    (tmp_path / "t").write_bytes(text.encode())
    assert [list(row.fields.values()) for row in read_rows(tmp_path / "t")] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id\ttext\n1\t"Open\n2\tb\n3\tsize 12"\n', "line 2: a quote joins 3 lines"),
        ("question,answer\nq,a\nanswer,question\nb,r\n", "line 3: a second header"),
    ],
)
def test_a_table_that_reads_two_ways_is_refused(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(InputError, match=message):
        list(read_rows(tmp_path / "t"))


def test_parquet_that_pandas_saved_as_csv_keeps_its_lists(tmp_path):
    golds = ["array(a)", "O'Neil", 'say "x" ' * 12 + "y", "z"]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    for answer in ({"golden_answers": golds}, {"reward_model": {"ground_truth": {"target": golds}}}):
        rows = [{"prompt": messages} | answer]
        pyarrow.Table.from_pylist(rows).to_pandas().to_csv(tmp_path / "t.csv")
        assert read(tmp_path / "t.csv") == read(rows)
        assert read(rows)[0][2] == golds


@pytest.mark.parametrize(
    ("given", "gold"), [(1e-7, "0.0000001"), ("1e-07", "0.0000001"), ("2.5E+00", "2.5"), ("2e-1", "2e-1")]
)
def test_a_number_is_spelled_without_an_exponent(given, gold):
    [task] = make_env("math").read_tasks([{"question": "q", "answer": given}])
    assert task.answer == [gold]


def test_a_saved_data_set_is_one_source_without_its_caches(tmp_path):
    rows = [{"question": f"q{n}", "answer": "a"} for n in range(4)]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "all/quiz", num_shards=2)
    datasets.load_from_disk(tmp_path / "all/quiz").map(lambda row: {"answer": "b"})
    assert list(tmp_path.glob("all/quiz/cache-*.arrow"))
    for path in (tmp_path / "all/quiz", tmp_path / "all"):
        found = [(task.label, task.prompt, task.answer) for task in SPEC.read_tasks(path)]
        assert found == [(f"quiz/{n}", f"q{n}", ["a"]) for n in range(4)]


def test_splits_are_not_mixed(tmp_path):
    part = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict({"train": part}).save_to_disk(tmp_path / "one")
    datasets.DatasetDict({"train": part, "test": part}).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "two/test") == EXPECTED
    with pytest.raises(InputError, match=r"holds the splits train, test; name one, as in .*two/train"):
        read(tmp_path / "two")


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_both_arrow_formats_are_read(tmp_path, writer):
    rows = pyarrow.Table.from_pylist(ROWS)
    with writer(tmp_path / "t.arrow", rows.schema) as file:
        file.write_table(rows, max_chunksize=1)
    data = (tmp_path / "t.arrow").read_bytes()
    (tmp_path / "unnamed.gz").write_bytes(gzip.compress(data))
    assert read(tmp_path / "t.arrow") == read(tmp_path / "unnamed.gz") == EXPECTED
    (tmp_path / "t.arrow").write_bytes(data[:-40])
    with pytest.raises(InputError, match=r"t\.arrow"):
        read(tmp_path / "t.arrow")


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("t.jsonl", lines(ROWS) + '{"question": "q", "answer": 1, "answer": 2}', "line 3"),
        ("t.json", json.dumps(ROWS)[:-1] + ', {"question": "q", "a": [{"x": 1, "x": 2}]}]', "item 3"),
        ("t.tsv", 'question\tanswer\nq\t{"ground_truth": 1, "ground_truth": 2}', "line 2"),
        ("t.tsv", "question\tanswer\nq\t{'ground_truth': 1, 'ground_truth': 2}", "line 2"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_repeated_key_is_refused_wherever_it_is(tmp_path, name, text, place):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{place}: the key .* appears twice"):
        read(tmp_path / name)


def test_so_is_one_in_tests_that_are_stored_as_text():
    row = {"question": "q", "tests": '{"inputs": ["1"], "outputs": ["2"], "outputs": ["3"]}'}
    with pytest.raises(InputError, match="'outputs' appears twice"):
        list(make_env("code").read_tasks([row]))


@pytest.mark.parametrize(
    ("delimiter", "typed", "gold"),
    [
        (";", "2,5", "2.5"),
        (";", "-0,125", "-0.125"),
        (";", "1.234,5 kg", "1234.5 kg"),
        (";", "1\xa0234,5", "1234.5"),
        (";", "1\u202f250", "1250"),
        (";", "2, 5", "2, 5"),
        (";", "(2,5)", "(2,5)"),
        (";", "1,2,5", "1,2,5"),
        (";", "2.5", "2.5"),
        (",", "2,5", "2,5"),
    ],
)
def test_a_comma_in_a_number_is_its_point_in_a_table_with_semicolons(tmp_path, delimiter, typed, gold):
    (tmp_path / "t.csv").write_text(table([{"question": "1,5?", "Wert": typed}], delimiter))
    assert read(tmp_path / "t.csv", columns={"answer": "Wert"}) == [("0", "1,5?", [gold])]


def test_a_mark_that_could_be_for_thousands_is_never_passed_in_silence(tmp_path):
    (tmp_path / "t.csv").write_text("question;answer\nq;1,250\n")
    with pytest.raises(InputError, match=r"line 2: .*could be 1\.250 or 1250"):
        read(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text("question;answer\nq;3.142\nr;2.718\n")
    with pytest.raises(InputError, match=r"line 2: .*could be 3\.142 or 3142"):
        read(tmp_path / "t.csv")
    (tmp_path / "items.csv").write_text("item;sid;count\n1;<a_1>;1.250\n")
    with pytest.raises(InputError, match=r"line 2: .*thousands mark"):
        Catalog.read(tmp_path / "items.csv")


@pytest.mark.parametrize(
    ("title", "contents", "passage"),
    [
        ("Orrin", "A deep lake.", '"Orrin"\nA deep lake.'),
        ("Orrin", '"Orrin"\nA deep lake.', '"Orrin"\nA deep lake.'),
        ("Orrin", "Orrin\nA deep lake.", "Orrin\nA deep lake."),
        ("", "Orrin\nA deep lake.", "Orrin\nA deep lake."),
    ],
)
def test_a_title_beside_contents_is_in_the_passage_once(tmp_path, title, contents, passage):
    (tmp_path / "c.csv").write_text(table([{"title": title, "contents": contents}]))
    build_index(tmp_path / "c.csv", tmp_path / "i")
    assert Index(tmp_path / "i").find(["Orrin"], 1)[0][0].document.contents == passage
