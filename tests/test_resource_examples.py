"""The examples whose episodes each hold a resource: a database, an MCP server, a workspace."""

import asyncio
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from rollgym import Task, Unavailable, check_env, make_env
from rollgym.envs.episode.written import grade_response
from rollgym.plugins import load
from tests.support import ROOT, write_rows

ORDERS, HOTEL = (f"{ROOT}/examples/{name}" for name in ("08_sqlite.py:Orders", "09_mcp.py:Hotel"))


def tasks_of(target):
    if target == HOTEL:
        pytest.importorskip("mcp")
    return load(f"{target.rpartition(':')[0]}:TASKS", "list")


@pytest.mark.parametrize("target", [ORDERS, pytest.param(HOTEL, marks=pytest.mark.real)])
def test_it_passes_check_env_and_probe_with_no_allowance(target, cli, tmp_path):
    tasks = tasks_of(target)
    check_env(target, tasks)
    rows = [{"question": task.prompt, "answer": task.answer, **task.extra} for task in tasks]
    status, out, err = cli("probe", target, "--tasks", write_rows(tmp_path / "tasks.jsonl", rows))
    assert not status, out + err


@pytest.mark.parametrize("target", [ORDERS, pytest.param(HOTEL, marks=pytest.mark.real)])
async def test_the_right_call_earns_the_reward_on_the_last_turn(target):
    task = tasks_of(target)[0]
    async with make_env(target).open() as pool:
        env = pool.new()
        assert (await grade_response(env, task, env.references(task), 1)).value == 1


def test_the_users_database_is_only_read_and_a_statement_cannot_run_away(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop.db")) as db:
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE orders (id); INSERT INTO orders VALUES (3)")
    before, task = path.read_bytes(), tasks_of(ORDERS)[1]
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with make_env(ORDERS).env_class(tasks=[task], database=str(path)) as env:
        env.reset()
        for statement in (endless, f"ATTACH '{tmp_path}/a' AS a", f"VACUUM INTO '{tmp_path}/b'"):
            assert "Error" in env.step(f"<sql>{statement}</sql>")[0]
        env.step("<sql>DELETE FROM orders</sql>")
        assert env.step("")[1] == 1
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


async def test_a_thousand_databases_with_outages_and_cancels_are_all_closed():
    opened, outcomes, task = [], Counter(), tasks_of(ORDERS)[0]

    class Troubled(make_env(ORDERS).env_class):
        async def astep(self, action):
            opened.append(self.db)
            if action.text == "outage":
                raise Unavailable("out")
            if action.text == "hang":
                hanging.append(1)
                await asyncio.Event().wait()
            return await super().astep(action)

    turns, hanging = [f"<sql>{task.answer}</sql>", "", "outage", "hang"] * 250, []
    async with make_env(Troubled).open() as pool:
        playing = [asyncio.create_task(grade_response(pool.new(), task, [turn])) for turn in turns]
        while len(hanging) < 250:
            await asyncio.sleep(0)
        for episode in playing[3::4]:
            episode.cancel()
        for outcome in await asyncio.gather(*playing, return_exceptions=True):
            outcomes[getattr(outcome, "value", type(outcome).__name__)] += 1
    assert outcomes == {1: 250, 0: 250, "Unavailable": 250, "CancelledError": 250} and len(opened) == 1000
    for db in opened:
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            db.execute("SELECT 1")


def test_the_snippets_of_the_tools_page_run(capsys):
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL):
        exec(snippet, names)
    assert capsys.readouterr().out.split() == ["<result>foggy</result>", "1.0"]
    with names["Desk"](tasks=[Task(id="1", prompt="Weigh.", extra={"tools": ["to_pounds"]})]) as env:
        assert "weather" not in env.reset()[0] and "2.2046" in env.step('<to_pounds>{"kg": 1}</to_pounds>')[0]
