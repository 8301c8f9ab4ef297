import json
import socket

import pytest
from aiohttp import web

from tests.support import CORPUS, ROOT, SMOL, mixed, trainer_settings, write_rows
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve

DOUBLING = "tests.rollout.test_mix:Doubling"
LOOP = {"name": "rollgym", "_target_": "rollgym.trainers.verl.AgentLoop"}


@pytest.fixture
def check(cli, tmp_path):
    """Gives the exit status and the problems, having made sure that the verdict comes last."""

    def run(settings, rows=None, *flags):
        (tmp_path / "settings.json").write_text(json.dumps(settings))
        tasks = () if rows is None else ("--tasks", write_rows(tmp_path / "rows.jsonl", rows))
        status, run.out, _ = cli("check", tmp_path / "settings.json", *tasks, *flags)
        lines = run.out.splitlines()
        assert lines[-1].startswith("check failed" if status else "check passed")
        return status, [line for line in lines if line.startswith("problem: ")]

    return run


@pytest.fixture
def routes(tmp_path):
    return {source: route for source, route in mixed.routes(tmp_path).items() if source != "*gsm8k"}


def mix(routes, **more):
    return {"env": "mix", "options": {"routes": routes}, **more}


@pytest.mark.parametrize("form", [lambda s: s, lambda s: {"rollgym": s, "tis": 1}, lambda s: [LOOP | s]])
def test_each_trainers_file_passes_until_a_row_has_no_route(check, routes, form):
    good = [mixed.ROWS[0], *mixed.ROWS[2:]]
    assert check(form(mix(routes)), good, "--tokenizer", SMOL) == (0, [])
    assert ["nq", "search-r1", "1"] in [line.split() for line in check.out.splitlines()]
    status, [problem] = check(form(mix(routes)), mixed.ROWS)
    assert status == 1 and "line 2: no route for the source 'openai/gsm8k'" in problem


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/[sv]*/*.yaml")), ids=lambda path: path.name)
def test_the_examples_settings_are_found_and_parse(path):
    from rollgym.trainers.settings_file import read_entries

    for entry in read_entries(path):
        assert entry.trainer == path.parent.name and trainer_settings(entry.settings, entry.trainer)


def test_every_problem_is_listed_and_names_its_service(check, routes, tmp_path):
    with socket.socket() as closed, serve(FakeRetriever(fault=lambda *_: web.Response(status=500))) as broken:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}"
        routes["dead"] = {"env": "search-r1", "options": {"retriever": dead}}
        routes["broken"] = {"env": "search-r1", "options": {"retriever": broken.url}}
        settings = mix(routes, scorer={"model": "hf:any"}, record=str(tmp_path))
        status, problems = check(settings, [{"data_source": "nq"}] * 5)
    assert status == 1
    expected = [
        *["no question"] * 3,
        "5 of 5 rows cannot be played",
        f"route dead: cannot reach the retriever: {dead}",
        f"route broken: the retriever does not search: {broken.url}",
        "would load the scorer hf:any onto a training GPU",
        "is neither empty nor a run folder",
    ]
    assert [part in problem for part, problem in zip(expected, problems, strict=True)] == [True] * 8


def test_a_loopback_address_fails_only_on_several_nodes_and_a_silent_server_is_named(check):
    with serve(FakeRetriever()) as retriever:
        settings = {"env": "search-r1", "options": {"retriever": retriever.url}}
        assert check(settings) == (0, [])
        assert "is a loopback address" in check.out and "is not `rollgym serve`" in check.out
        assert "is a loopback address" in check(settings, None, "--nodes", 2)[1][0]
        retriever.delay = 5
        [problem] = check(settings, None, "--seconds", 0.2)[1]
        assert "not ready within 0.2 s" in problem and retriever.url in problem


@pytest.mark.parametrize(
    ("env", "calls", "tag", "message"),
    [
        ("search-r1", "tags", "search", None),
        ("search-r1", "tags", "tool_call", None),
        ("search-r1", "hermes", "tool_call", None),
        ("search-r1", "hermes", "search", "<search>"),
        ("search-r1", "llama", "tool_call", "not this model's format"),
        (DOUBLING, "tags", "double", None),
        (DOUBLING, "tags", "tool_call", "`calls: tags` does not read"),
        (DOUBLING, "auto", "double", "`calls: auto` does not read"),
    ],
)
def test_a_prompt_must_ask_for_the_call_format_that_is_read(check, env, calls, tag, message):
    options = {"retriever": str(CORPUS)} if env == "search-r1" else {}
    content = f"Search with <{tag}> query </{tag}>, and answer in <answer> </answer>. Question: Where?"
    rows = [
        {"question": "Where?", "answer": "A"},
        {"prompt": [{"role": "user", "content": content}], "answer": "A"},
    ]
    status, problems = check({"env": env, "options": options, "calls": calls}, rows)
    assert (status, [message in problem for problem in problems]) == ((1, [True]) if message else (0, []))


def test_a_template_that_cannot_play_a_route_is_found(check):
    settings = mix({"a": {"env": DOUBLING}, "b": {"env": DOUBLING, "calls": "auto"}})
    status, [problem] = check(settings, None, "--tokenizer", SMOL)
    assert status == 1 and problem.startswith("problem: route b: ")
    assert "ok: route a" in check.out


def test_verls_rows_go_by_their_agent_name_and_a_wrong_key_is_named(check):
    loops = [LOOP | {"env": DOUBLING}, LOOP | {"name": "b", "env": DOUBLING, "limit": 1}, {"name": "theirs"}]
    rows = [{"question": "?"}, {"agent_name": "theirs"}, {"agent_name": "tool_agent", "question": "?"}]
    _, [settings, row] = check(loops, rows)
    assert "agent loop b, settings" in settings and "Did you mean limits" in settings
    assert "line 3: its agent_name is 'tool_agent'" in row


@pytest.mark.parametrize(
    ("rows", "dropped"),
    [
        ([{"prompt": "?", "label": "1", "tests": "t", "id": 0, "data_source": "a"}], ["tests", "id"]),
        ([{"prompt": "?", "answer": "1"}, {"question": "?", "label": "1"}], ["question", "label"]),
        ([{"prompt": "?", "tests": "t", "metadata": {"tests": "t"}}, {"prompt": "?", "tests": None}], None),
        ([{"prompt": "?", "reward_model": {"ground_truth": "1"}, "extra_info": {"index": 0}}], None),
        ([{"input": "?", "label": "1", "metadata": {"id": 0}}], None),
    ],
)
def test_the_columns_that_slime_drops_are_named(check, rows, dropped):
    assert check({"rollgym": {"env": DOUBLING}}, rows) == (0, [])
    assert ("slime will drop" in check.out) == bool(dropped)
    assert not dropped or f"drop the columns {dropped}" in check.out
    check({"env": DOUBLING}, rows)
    assert "slime will drop" not in check.out


def test_a_renamed_column_is_not_taken_to_reach_the_trainer(check):
    assert check({"env": DOUBLING}, [{"Frage": "?"}], "--column", "question=Frage") == (0, [])
    assert "For training, rename Frage to question in the rows" in check.out


def test_a_misspelt_agent_loop_is_refused(cli, tmp_path):
    loop = LOOP | {"_target_": "rollgym.trainers.verl.Agentloop", "env": DOUBLING}
    (tmp_path / "loops.json").write_text(json.dumps([loop]))
    status, _, error = cli("check", tmp_path / "loops.json")
    assert status == 2 and "Write rollgym.trainers.verl.AgentLoop" in error
