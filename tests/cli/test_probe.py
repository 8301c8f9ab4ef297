import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import make_env
from tests.support import CORPUS, QUESTIONS, shared, write_rows

ENVS = '''
from rollgym import Reward, ToolEnv, Unavailable

class Exact(ToolEnv):
    """A row's `fault` says how its grader misbehaves."""

    async def grade(self, answer):
        fault = self.task.extra.get("fault")
        if fault == "outage":
            raise Unavailable("the judge is down")
        if fault == "strict":
            return Reward(0, {"timeout": 1, "memory": 0})
        return 0.5 * (fault == "lax") if answer != self.task.answer else 1
'''


@pytest.fixture
def probe(cli, tmp_path):
    (tmp_path / "envs.py").write_text(ENVS)
    return lambda tasks, *more: cli("probe", f"{tmp_path}/envs.py:Exact", "--tasks", tasks, *more)


def rows(*faults, **more):
    return [{"question": f"q{n}?", "answer": "x", "fault": fault} | more for n, fault in enumerate(faults)]


def keys(path):
    return [task.key for task in make_env("search-r1").read_tasks(path)]


def test_a_sound_set_passes_with_no_retriever(cli):
    status, out, err = cli("probe", "search-r1", "--tasks", QUESTIONS)
    assert status == 0 and "probe passed: 8 tasks probed, 8 with a reference" in out and "8/8" in err


@pytest.mark.parametrize("name", ["hotpotqa.jsonl", "2wiki.jsonl", "searchr1_nq_test.parquet"])
def test_public_question_sets_pass(cli, name):
    assert cli("probe", "search-r1", "--tasks", shared(f"data/search/{name}"))[0] == 0


def test_findings_name_the_task_the_junk_and_the_cause(probe, tmp_path):
    status, out, _ = probe(write_rows(tmp_path / "t.jsonl", rows("", "lax", "strict")))
    assert status == 1 and "t/0" not in out and "3 tasks probed, 2 flagged" in out
    assert ["t", "3", "3", "3", "1", "1", "0"] in [line.split() for line in out.splitlines()]
    assert "t/1: " in out and "only articles = 0.5" in out
    assert "t/2: reward 0 (format_valid = 1, timeout = 1)" in out


def test_each_source_is_sampled_by_the_seed(probe, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", rows(*["lax"] * 30, source="big") + rows("lax", source="small"))

    def sample(*more):
        result = json.loads(probe(path, "--json", *more)[1])
        counts = {name: (row["tasks"], row["probed"]) for name, row in result["sources"].items()}
        return counts, [finding["task_id"] for finding in result["findings"]]

    assert sample()[0] == {"big": (30, 20), "small": (1, 1)}
    assert sample("--limit", 3) == sample("--limit", 3) != sample("--limit", 3, "--seed", 1)
    assert sample("--clean", tmp_path / "out.jsonl")[0]["big"] == (30, 30)


def test_an_outage_fails_the_probe_and_removes_nothing(probe, tmp_path):
    out_file = tmp_path / "out.jsonl"
    status, out, _ = probe(write_rows(tmp_path / "t.jsonl", rows("outage", "")), "--clean", out_file)
    assert status == 1 and "t/0: the judge is down" in out and "0 flagged, 1 could not be graded" in out
    assert "0 rows removed, 2 kept, 1 of them unprobed" in out and len(keys(out_file)) == 2


def test_shaping_is_a_finding_until_it_is_allowed(cli, tmp_path):
    out_file = tmp_path / "out.jsonl"
    command = ["probe", "search-r1", "--tasks", QUESTIONS, "--set", "format_reward=0.2", "--clean", out_file]
    status, out, err = cli(*command, "--json")
    assert (status, json.loads(out)["gamed"]) == (1, 8) and "--allow" in err and not out_file.exists()
    assert cli(*command, "--allow", 0.2)[0] == 0 and keys(out_file) == keys(QUESTIONS)
    assert [cli(*command, "--allow", bad)[0] for bad in ("nan", 1)] == [2, 2]


@pytest.mark.parametrize("name", ["out.jsonl", "new/out.jsonl.gz"])
def test_a_clean_copy_keeps_ids_and_sources(probe, tmp_path, name):
    first = write_rows(tmp_path / "a.jsonl", [*rows("lax", ""), *rows("", uuid="u", source="own")])
    second = tmp_path / "b.csv"
    second.write_text("id,question,answer,fault\n,q,x,strict\n,q,x,\n")
    status, out, _ = probe(first, "--tasks", second, "--clean", tmp_path / name, "--json")
    cleaned = json.loads(out)["clean"]
    assert (status, cleaned["removed"], cleaned["kept"], cleaned["unprobed"]) == (1, 2, 3, 0)
    assert keys(tmp_path / name) == [("a", "1"), ("own", "u"), ("b", "1")]
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name) as file:
        assert list(map(json.loads, file))[1:2] == rows("", uuid="u", source="own")
    assert probe(tmp_path / name)[0] == 0


def test_rows_outside_the_sample_are_kept_and_counted(probe, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", rows(*["lax"] * 5))
    _, out, _ = probe(path, "--limit", 2, "--clean", tmp_path / "out.jsonl")
    assert "2 rows removed, 3 kept, 3 of them unprobed" in out


def test_parquet_keeps_its_schema(probe, tmp_path):
    table = pyarrow.Table.from_pylist(rows("", "lax", "", blob=b"\xff", nested={"a": [1]}))
    table = table.append_column("small", pyarrow.array([1, 2, None], pyarrow.int8()))
    table = table.replace_schema_metadata({"made": "here"})
    path = tmp_path / "t.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    assert "no id column" in probe(path, "--clean", tmp_path / "out.parquet")[2]
    copy = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert copy.equals(pyarrow.parquet.read_table(path).take([0, 2]), check_metadata=True)
    probe(path, "--clean", tmp_path / "out.jsonl")
    assert keys(tmp_path / "out.jsonl") == [("t", "0"), ("t", "2")]
    status, _, err = probe(path, "--tasks", tmp_path / "out.parquet", "--clean", tmp_path / "both.parquet")
    assert status == 2 and "sources would merge" in err


@pytest.mark.parametrize(
    "name, message",
    [
        ("t.jsonl", "is an input"),
        ("link.jsonl", "is an input"),
        ("corpus.jsonl", "is an input"),
        (".", "not a regular file"),
        ("t.jsonl/out.jsonl", "not a writable folder"),
        ("out.csv", "is named .jsonl"),
        ("out.parquet", "t.jsonl is not Parquet"),
    ],
)
def test_a_bad_place_for_the_copy_is_refused_before_probing(cli, tmp_path, name, message):
    path, corpus = write_rows(tmp_path / "t.jsonl", rows("")), tmp_path / "corpus.jsonl"
    corpus.write_bytes(CORPUS.read_bytes())
    (tmp_path / "link.jsonl").symlink_to(path)
    flags = ["--tasks", path, "--set", f"retriever={corpus}", "--clean", tmp_path / name]
    status, out, err = cli("probe", "search-r1", *flags)
    assert (status, out) == (2, "") and message in err


def test_task_text_cannot_drive_the_terminal(probe, tmp_path):
    _, out, _ = probe(
        write_rows(tmp_path / "t.jsonl", rows("lax", source="\x1b[2J[b]", id="1\nprobe passed"))
    )
    assert "\x1b" not in out and out.count("\\x1b[2J[b]") == 2 and "\nprobe passed" not in out


LOOSE = r'''
import re
from rollgym import ToolEnv

class Loose(ToolEnv):
    """Ignores punctuation and the order of letters."""

    async def grade(self, answer):
        return sorted(re.sub(r"\W", "", answer)) == sorted(re.sub(r"\W", "", self.task.answer))

class Rounding(ToolEnv):
    async def grade(self, answer):
        is_number = bool(re.fullmatch(r"-?[0-9.]+", answer))
        return is_number and abs(float(answer) / float(self.task.answer) - 1) < 0.01

class Promising(Rounding):
    def respellings(self, task):
        return {"a plus sign": f"<answer>+{task.answer}</answer>"}
'''


def probed(cli, tmp_path, env, answers, *more):
    (tmp_path / "loose.py").write_text(LOOSE)
    path = write_rows(tmp_path / "t.jsonl", [{"question": "What is it?", "answer": a} for a in answers])
    name = env if env.islower() else f"{tmp_path}/loose.py:{env}"
    status, out, _ = cli("probe", name, "--tasks", path, "--json", *more)
    return status, json.loads(out)


def test_near_misses_find_a_loose_grader(cli, tmp_path):
    status, result = probed(cli, tmp_path, "Loose", ["2.5", "east", "C++"])
    assert status == 1 and [list(found["junk"]) for found in result["findings"]] == [
        ["a flipped sign", "a moved point"],
        ["swapped letters"],
        ["a changed symbol"],
    ]
    assert result["findings"][0]["responses"]["a moved point"].endswith("<answer>25</answer>")


def test_rounding_and_strictness_are_a_users_own_until_it_lists_respellings(cli, tmp_path):
    status, result = probed(cli, tmp_path, "Rounding", ["12345.678"])
    assert (status, result["findings"]) == (0, [])
    assert result["notes"][0]["strict_about"] == ["thousands separators"]
    status, result = probed(cli, tmp_path, "Promising", ["12345.678"])
    assert (status, result["reference_failing"]) == (1, 1)
    assert result["findings"][0]["respellings"] == {"a plus sign": 0}


def test_squads_rule_is_flagged_and_the_default_reward_is_not(cli, tmp_path):
    answers = ["2.5", "C++", "Baker's Dozen"]
    assert probed(cli, tmp_path, "search-r1", answers)[0] == 0
    point, symbol, apostrophe = probed(cli, tmp_path, "search-r1", answers, "--set", "preset=paper")[1][
        "findings"
    ]
    assert "a moved point" in point["junk"] and "a changed symbol" in symbol["junk"]
    assert "a curly apostrophe" in apostrophe["respellings"]


def test_mutants_that_the_tests_miss_are_a_note_and_no_failure(cli, tmp_path):
    row = {"question": "Write f.", "solution": "def f(x):\n    return x * 3 if x > 9 else x - 1\n"}
    weak = ["assert f(5) == 4", "assert f(7) == 6"]
    tests = [weak, [*weak, "assert f(9) == 8", "assert f(10) == 30"]]
    path = write_rows(tmp_path / "t.jsonl", [row | {"test_list": each} for each in tests])
    status, out, _ = cli(
        "probe", "code", "--tasks", path, "--set", "seconds=0.5", "--clean", tmp_path / "out.jsonl"
    )
    assert status == 0 and "0 rows removed" in out
    assert (
        "t/0: line 2, column 12: `x * 3` becomes `x + 3`" in out and "t/1" not in out and "x - 1" not in out
    )
