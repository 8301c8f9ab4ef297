import json
import tracemalloc

import pytest

from rollgym import InputError, make_env
from rollgym.data.settings import read_mapping
from tests.support import CORPUS, read_run, write_rows


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(text)
        return read_mapping(tmp_path / "c.yaml")

    return read


@pytest.mark.parametrize("typed", ["0100", "-017", "0_1", "1:30", "1:30.5", "2024-01-02", "="])
def test_yaml_invents_no_value(read, typed):
    assert read(f"a: {typed}") == {"a": typed}


def test_plain_numbers_booleans_and_merges_are_read(read):
    assert read("a: [0, 10, 0.5, 1_000, 0x10, yes, false, ~]") == {
        "a": [0, 10, 0.5, 1000, 16, True, False, None]
    }
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a")["b"] == {"x": 1, "y": 3}


def test_a_settings_file_means_what_the_same_flags_would(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "t.jsonl", [{"No": f"q{n}", "question": "?", "answer": "a"} for n in range(12)])
    write_rows(tmp_path / "r.jsonl", [{"response": "<answer>a</answer>"}])
    (tmp_path / "c.yaml").write_text(
        "tasks: t.jsonl\npolicy: script:r.jsonl\ntokenizer: bytes\nout: 1.10\nlimit: 010\nseed: 0x10\n"
        f"skip_blank_answers: yes\ncolumns: {{id: No}}\nset: {{retriever: {CORPUS}, top_k: 010}}\n"
    )
    assert cli("run", "search-r1", "--config", "c.yaml")[0] == 0
    assert len(read_run(tmp_path / "1.10")) == 10
    settings = json.loads((tmp_path / "1.10/run.json").read_text())["settings"]
    assert (settings["seed"], settings["options"]["top_k"]) == (16, 10)


def test_leading_zeros_stay_in_an_option_that_is_text():
    assert make_env("search-r1", retriever="007").options.retriever == "007"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n: 1\nseed: 2\nn: 3", "line 3: .*'n' appears twice"),
        ("set:\n  a: [{x: 1, 'x': 2}]", "line 2: .*'x' appears twice"),
        ('{"set": {"x": 1, "x": 2}}', "'x' appears twice"),
        ("a: &a [*a]", "limit of 100 levels"),
        ("a: " + "[" * 150 + "]" * 150, "limit of 100 levels"),
        ("? [a]\n: 1", "not valid YAML"),
        ("a: !!python/name:len", "not valid YAML"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_settings_are_named(read, text, message):
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        read(text)


def test_a_key_cannot_be_repeated_in_another_spelling_or_in_a_flag(cli, tmp_path):
    (path := tmp_path / "c.yaml").write_text("max-turns: 1\nmax_turns: 2")
    assert "'max_turns' appears twice" in cli("run", "math", "--config", path)[2]
    assert "--set a: the key 'x'" in cli("probe", "math", "--tasks", path, "--set", 'a={"x": 1, "x": 2}')[2]


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_nested_aliases_are_refused_without_being_written_out(read, level):
    lines = ["a0: &a0 {x: 1}"]
    lines += [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"aliases written out.*line 7.*limit of 1,048,576"):
            read("\n".join(lines))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
