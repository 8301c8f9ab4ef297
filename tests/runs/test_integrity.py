"""Every reader refuses a damaged run folder, and opens one that is only unfinished or replayed."""

import asyncio
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest

from rollgym import Engine, InputError, Limits, Run, ScriptPolicy, make_env
from rollgym.cli import main
from tests.support import read_run, write_rows
from tests.support.runs import episode, write_run

RUN = [
    *("run", "search-r1", "--tasks", "tasks.jsonl", "--policy", "script:script.jsonl", "-n", "4"),
    *("--set", "retriever=none", "--shape", "overlong_penalty(limit=200, buffer=190)", "--out", "run"),
    *("--max-prompt-tokens", "2000", "--overlong", "filter"),
]
READERS = {
    "audit": ["audit", "run"],
    "export": ["export", "run", "--out", "out.jsonl", "--as", "ids", "--as", "messages"],
    "tasks": ["export", "run", "--out", "some.jsonl", "--as", "tasks"],
    "report": ["report", "run", "--json", "--html", "page.html"],
    "regrade": ["regrade", "run", "--out", "again"],
    "best-of": ["best-of", "run", "--json"],
    "signal": ["signal", "run"],
}
LINES, DEEP = Path("run/trajectories.jsonl"), "[" * 100_000 + "]" * 100_000


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Twelve episodes of three tasks. A fourth task was filtered out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sound"))
        rows = [{"question": "Why? " * length, "answer": "ab"[length % 2]} for length in (1, 2, 900, 4)]
        write_rows(Path("tasks.jsonl"), rows)
        write_rows(Path("script.jsonl"), [{"response": ["<search>a</search>", "<answer>a</answer>"]}])
        with pytest.raises(SystemExit, match="0"):
            main(RUN)
    return folder


@pytest.fixture
def lines(sound, tmp_path, monkeypatch):
    shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return read_run(Path("run"))


def failed(line):
    return line | {"status": "failed", "reason": "an outage", "reward": None, "metrics": {}}


def with_first(lines, **fields):
    return [lines[0] | fields, *lines[1:]]


@pytest.mark.parametrize(
    ("damage", "message", "resumes"),
    [
        (lambda lines: lines[:5], "holds 5 of the 12 episodes", True),
        (lambda lines: [], "holds 0 of the 12 episodes", True),
        (lambda lines: [*lines, lines[0]], "stored twice, first on line 1", True),
        (lambda lines: [*lines[:11], failed(lines[0])], "stored twice", True),
        (lambda lines: with_first(lines, loss_mask=lines[0]["loss_mask"][1:]), "mask entries", False),
        (lambda lines: with_first(lines, loss_mask=[1] * len(lines[0]["loss_mask"])), "from the env", False),
        (lambda lines: with_first(lines, status="failed"), "yet its reward is", False),
        (lambda lines: with_first(lines, sample=4), "no sample of this number", False),
        (lambda lines: with_first(lines, reward_parts={}), "missing required field `grade`", False),
        (lambda lines: with_first(lines, split="validation"), "recorded in training", False),
        (lambda lines: with_first(lines, answer="DEEP"), "line 1: it is nested too deeply", False),
        (lambda lines: [*lines, *(lines[0] | {"task_id": name} for name in "xy")], "more tasks than", False),
    ],
)
def test_every_reader_refuses_damaged_lines(cli, lines, damage, message, resumes):
    write_rows(LINES, damage(lines))
    LINES.write_text(LINES.read_text().replace('"DEEP"', DEEP))
    for name, command in READERS.items():
        status, out, err = cli(*command)
        assert status == (1 if name == "audit" else 2) and message in " ".join((out + err).split()), name
    assert not any(Path(name).exists() for name in ("out.jsonl", "some.jsonl", "page.html", "again"))
    with pytest.raises(InputError, match=message):
        Run("run").table()
    status, _, err = cli(*RUN)
    if resumes:
        assert status == 0 and "passed: 12 episodes" in cli("audit", "run")[1]
    else:
        assert status == 2 and "Delete" in err


@pytest.mark.parametrize(
    "settings", ["null", '{"n": "4"}', DEEP, '{"options": {"a": ' + "[" * 400 + "]" * 400 + "}}"], ids=len
)
def test_every_reader_refuses_damaged_settings(cli, lines, settings):
    Path("run/run.json").write_text(f'{{"format": 1, "settings": {settings}}}')
    for command in (*READERS.values(), RUN):
        status, _, err = cli(*command)
        assert status == 2 and "run.json is damaged" in err


def test_an_unfinished_run_opens_and_is_called_so(cli, lines):
    Path("run/summary.json").write_text('{"format": 1, "finished": false, "planned": 16, "episodes": 0}')
    LINES.write_text(write_rows(LINES, lines[:6]).read_text()[:-9])
    results = {name: cli(*command) for name, command in READERS.items()}
    assert {status for status, _, _ in results.values()} == {0}
    assert "unfinished: it has 5 of 16" in results["audit"][1] and "it has 5 of 16" in results["export"][2]


def test_a_failure_that_stands_before_its_replay_is_not_counted(cli, lines):
    expected = {name: cli(*command)[:2] for name, command in READERS.items()}
    shutil.rmtree("again")
    write_rows(LINES, [failed(lines[3]), failed(lines[3]), *lines])
    assert {name: cli(*command)[:2] for name, command in READERS.items()} == expected
    assert {status for status, _ in expected.values()} == {0}


async def test_limits_as_a_program_may_write_them_are_no_damage(cli, lines):
    engine = Engine(
        ScriptPolicy(["<answer>a</answer>"]),
        make_env("search-r1", retriever="none"),
        limits=Limits(turns=4.0, tool_seconds=math.inf),
    )
    for _ in range(2):
        assert (await Run.play(engine, "tasks.jsonl", "other")).summary["finished"]
    assert (await asyncio.to_thread(cli, "regrade", "other", "--out", "again"))[0] == 0


def test_training_may_come_back_to_a_task_but_a_copied_line_is_refused(cli, tmp_path):
    place = {"split": "validation", "step": 0, "group": "a"}
    played = [episode(1, 1, text, **place) for text in "ab"] + [episode(1, None, **place)] * 2
    assert len(list(Run(write_run(tmp_path, played)).trajectories())) == 4
    assert "stored twice" in cli("report", write_run(tmp_path, [*played, played[0]]))[2]


JUNK = [None, True, -1, 0, 2**70, 1e308, "", "x", "\0", [], [None], [[1]], {}, {"a": None}, "DEEP", "GONE"]


def places(value, path=()):
    """The path to each value inside. Of a list, only the ends."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1} if value else ()):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def spoil(path, draws):
    """Put junk in the place of one value in the file, or cut the file short. Returns what was done."""
    text = path.read_text()
    if draws.random() < 0.1:
        path.write_text(text[: (length := draws.randrange(len(text)))])
        return path.name, length
    documents = list(map(json.loads, text.splitlines() if path == LINES else [text]))
    inner = draws.choice(documents)
    *above, key = place = draws.choice(list(places(inner)))
    for step in above:
        inner = inner[step]
    inner[key] = junk = draws.choice(JUNK)
    if junk == "GONE":
        del inner[key]
    depth = draws.choice([40, 400, 900, 5000])
    path.write_text(write_rows(path, documents).read_text().replace('"DEEP"', "[" * depth + "]" * depth))
    return path.name, place, junk, depth


def counted(name, out):
    """What a reader that succeeded says of the episodes and their tokens. No junk can rightly change that."""
    if name == "export":
        rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
        return sorted((row["input_ids"], row["labels"]) for row in rows)
    if name == "report":
        return re.search(r'"episodes": (\d+)', out)[1]
    if name == "regrade":
        return sorted(line["response_ids"] for line in read_run(Path("again")))
    if name == "resume":
        return sorted((line["task_id"], line["sample"]) for line in read_run(Path("run")))
    return out.splitlines()[0] if name == "audit" else None


def test_junk_anywhere_gives_a_message_or_the_right_result(cli, lines, sound):
    commands = READERS | {"resume": RUN}
    expected = {name: counted(name, cli(*command)[1]) for name, command in commands.items()}
    for seed in range(16):
        draws = random.Random(seed)
        shutil.rmtree("again", ignore_errors=True)
        shutil.copytree(sound / "run", "run", dirs_exist_ok=True)
        done = spoil(
            draws.choice([LINES, LINES, *[Path("run/run.json")] * 2, Path("run/summary.json")]), draws
        )
        for name, command in commands.items():
            status, out, _ = cli(*command)
            assert status != 0 or counted(name, out) == expected[name], (seed, name, done)
