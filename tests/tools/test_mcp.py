import asyncio
import gc
import json
import os
import pickle
import socket
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from rollgym import Call, InputError, Task, ToolEnv, Unavailable, make_env, mcp_tools
from rollgym.envs.episode.written import grade_response
from rollgym.errors import Refused
from rollgym.runs.describing import _environment_code
from rollgym.tools.runner import Caller
from rollgym.tools.tool import Result
from rollgym.tools.toolbox import Toolbox
from tests.support import ROOT
from tests.support.leaks import _descriptors, descendants
from tests.support.mcp_http import HttpCounter
from tests.support.replay import Abort, play

pytest.importorskip("mcp")
SCRIPT = ROOT / "tests/support/mcp_server.py"
COUNTER = [sys.executable, "-I", "-S", SCRIPT]
TASK = Task(id="1", prompt="Count.")
COUNT = "<count></count>"


def counting(server=COUNTER, **settings):
    class Counting(ToolEnv):
        tools = (mcp_tools(server, **settings),)
        grades_state = True

        async def grade(self, answer):
            [result] = await self.run_calls([Call("count")])
            return int(result.text) - 1

    return Counting


@asynccontextmanager
async def opened(*entries):
    toolbox = Toolbox(entries)
    async with toolbox.open():
        yield toolbox


@pytest.fixture(autouse=True)
def no_server_is_left():
    before = set(descendants(os.getpid()))
    yield
    assert set(descendants(os.getpid())) <= before


@pytest.mark.parametrize(
    "settings, rewards",
    [
        ({}, [2, 2]),
        ({"env": {"READ_ONLY": "count"}}, [2, 2]),
        ({"env": {"READ_ONLY": "count"}, "only": ["count"]}, [2, 5]),
        ({"env": {"READ_ONLY": "count"}, "only": ["count"], "per_episode": True}, [2, 2]),
        ({"per_episode": False}, [2, 5]),
    ],
)
async def test_each_episode_gets_its_own_server_unless_all_the_tools_are_read_only(settings, rewards):
    async with make_env(counting(**settings)).open() as pool:
        assert [(await grade_response(pool.new(), TASK, [COUNT] * 2)).value for _ in range(2)] == rewards


async def test_each_episode_at_a_url_gets_its_own_session_and_ends_it():
    async with HttpCounter() as server, make_env(counting(server.url)).open() as pool:
        rewards = await asyncio.gather(*(grade_response(pool.new(), TASK, [COUNT] * n) for n in (1, 2, 3)))
        assert [reward.value for reward in rewards] == [1, 2, 3] and not server.counts


async def test_a_url_without_sessions_is_shared_only_if_the_user_says_so():
    async with HttpCounter(sessions=False) as server:
        with pytest.raises(InputError, match=r"gives no sessions.* per_episode=False"):
            async with opened(mcp_tools(server.url)):
                pass
        async with opened(mcp_tools(server.url, per_episode=False)) as box:
            assert await box.run([Call("count")]) == [("1", True)]


@pytest.mark.parametrize("per_episode", [None, False])
@pytest.mark.parametrize("status, code", [(400, -32000), (404, -32001)])
async def test_a_lost_session_is_an_outage_and_later_episodes_get_a_new_one(status, code, per_episode):
    server, caller = HttpCounter(lost=(status, code)), Caller()
    async with server, opened(mcp_tools(server.url, per_episode=per_episode)) as box:
        await box.run([Call("count")], caller=caller)
        server.counts.clear()
        with pytest.raises(Unavailable, match=f"HTTP {status}"):
            await box.run([Call("count")], caller=caller)
        assert await box.run([Call("count")]) == [("1", True)]


@pytest.mark.parametrize("over_http", [False, True])
async def test_no_call_of_the_models_becomes_an_outage(over_http):
    mistakes = [{"what": "raise", "code": code} for code in (-32603, -32602, -32601, -32600, -32000)]
    mistakes += [{"what": "\ud800"}, {"what": "raise", "padding": "x" * 200_000}]
    async with HttpCounter() as server, opened(mcp_tools(server.url if over_http else COUNTER)) as box:
        calls = [Call("count"), *(Call("act", arguments) for arguments in mistakes), Call("count")]
        _, *errors, last = await box.run(calls)
    assert errors[:5] == [("Error: no such row", False)] * 5 and last == ("2", True)
    assert all(error.text.startswith("Error: ") for error in errors)
    assert ("too long" in errors[-1].text) == over_http


async def test_the_http_status_of_each_call_decides_whose_fault_it_is():
    replies = {
        (200, "application/json", -32603): Result,
        (400, "application/json", -32602): Result,
        (500, "application/json", -32603): Unavailable,
        (429, "application/json", -32000): Unavailable,
        (202, "application/json", -32000): Unavailable,
        (200, "text/html", -32000): Unavailable,
        (200, "application/json", "garbled"): Unavailable,
        (401, "application/json", -32001): Refused,
    }

    async def run(box, reply):
        return (await box.run([Call("act", {"reply": reply})]))[0]

    async with HttpCounter() as server, opened(mcp_tools(server.url, per_episode=False)) as box:
        outcomes = await asyncio.gather(*(run(box, reply) for reply in replies), return_exceptions=True)
    assert dict(zip(replies, map(type, outcomes), strict=True)) == replies


async def test_structured_content_is_shown_unless_the_text_already_holds_it():
    cases = [
        (["1 row listed"], {"rows": [{"id": 7}]}, '1 row listed\n{"rows": [{"id": 7}]}'),
        ([], {"result": []}, '{"result": []}'),
        (['{\n "a": 1, "b": 2}'], {"b": 2, "a": 1}, '{\n "a": 1, "b": 2}'),
        (["2"], {"result": 2}, "2"),
        (["1", "a"], {"result": ["1", "a"]}, "1\na"),
    ]
    calls = [Call("act", {"what": "give", "texts": texts, "structured": data}) for texts, data, _ in cases]
    async with opened(mcp_tools(COUNTER)) as box:
        assert [result.text for result in await box.run(calls)] == [shown for _, _, shown in cases]


@pytest.mark.parametrize("tool_seconds", [None, 0.05])
async def test_a_shared_server_that_hangs_is_started_again(tool_seconds, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    async with opened(mcp_tools(COUNTER, per_episode=False, timeout=0.5)) as box:
        with pytest.raises(Unavailable, match="timed out"):
            await box.run([Call("act", {"what": "hang"})], tool_seconds)
        await asyncio.sleep(0.5 if tool_seconds else 0.01)
        assert await box.run([Call("count")]) == [("1", True)]


async def test_a_cancelled_episode_does_not_cost_the_others_their_shared_server():
    async with opened(mcp_tools(COUNTER, per_episode=False)) as box:
        await box.run([Call("count")])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.run([Call("act", {"what": "dawdle"})]), 0.05)
        assert await box.run([Call("count")]) == [("2", True)]


async def test_a_server_at_a_url_that_hangs_is_an_outage_and_does_not_hold_up_the_teardown(monkeypatch):
    monkeypatch.setattr("rollgym.tools.mcp.connection._GOODBYE_SECONDS", 0.05)
    async with HttpCounter() as server, opened(mcp_tools(server.url)) as box:
        await box.run([Call("count")], caller=(caller := Caller()))
        server.awake.clear()
        with pytest.raises(Unavailable, match="timed out"):
            await box.run([Call("count")], 0.05, caller)


async def test_every_page_of_tools_gets_a_valid_tag_and_is_called_by_its_own_name():
    ends_on_empty_cursor = mcp_tools(COUNTER, only=["count"], prefix="b_", env={"LAST_CURSOR": ""})
    async with opened(mcp_tools(COUNTER), ends_on_empty_cursor) as box:
        names = [tool.name for tool in box.tools]
        results = await box.run([Call(name) for name in names[2:]])
    assert names == ["count", "act", "tool_answer", "tool_9_files_read", "b_count"]
    assert [result.text for result in results] == ["answer", "9 files/read", "1"]


async def test_a_command_gets_only_the_secrets_that_were_passed(monkeypatch):
    monkeypatch.setenv("OUR_KEY", "ours")
    entry = mcp_tools([*COUNTER, "--key=hidden"], env={"ITS_KEY": "hidden"})
    async with opened(pickle.loads(pickle.dumps(entry))) as box:
        [result] = await box.run([Call("act")])
    assert "OUR_KEY" not in result.text and json.loads(result.text)["ITS_KEY"] == "hidden"
    assert "hidden" not in repr(entry) + entry.address.label


async def test_errors_are_results_and_a_death_is_an_outage_that_a_shared_server_recovers_from():
    async with opened(mcp_tools(COUNTER, per_episode=False)) as box:
        assert await box.run([Call("act", {"what": what}) for what in ("raise", "picture")]) == [
            ("Error: no such row", False),
            ("[image left out: it is not text]", True),
        ]
        [deep] = await box.run([Call("act", {"what": json.loads("[" * 400 + "]" * 400)})])
        assert "nested over 100 levels" in deep.text
        with pytest.raises(Unavailable, match=r"mcp_server.py` failed .* 'out of memory'"):
            await box.run([Call("act", {"what": "die"})])
        assert await box.run([Call("count")]) == [("1", True)]


@pytest.mark.parametrize(
    "entries, message",
    [
        ([mcp_tools(["no-such-program"])], "`no-such-program` did not start: .*No such file"),
        ([mcp_tools([sys.executable, "-S", "-c", "import nothing"])], "No module named 'nothing'"),
        ([mcp_tools(COUNTER, only="cuont")], "has no tool 'cuont'; it has count, act"),
        ([mcp_tools(COUNTER, env={"LAST_CURSOR": "2"})], "gave the same cursor twice"),
        ([mcp_tools(COUNTER)] * 2, "two tools are named 'count'; give mcp_tools a `prefix`"),
    ],
)
async def test_a_server_that_cannot_serve_is_refused_at_start_up(entries, message):
    with pytest.raises(InputError, match=message):
        async with opened(*entries):
            pass


@pytest.mark.parametrize(
    "server, settings, message",
    [
        ("python server.py", {}, "a command as a list"),
        ("http://127.0.0.1:1/mcp", {"env": {"A": "b"}}, "`env` is for a command"),
        (COUNTER, {"headers": {"A": "b"}}, "`headers` are for a URL"),
        (COUNTER, {"env": {"KEY": None}}, "KEY must be text"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(server, settings, message):
    with pytest.raises(InputError, match=message):
        mcp_tools(server, **settings)


async def test_the_template_gets_the_servers_tools_and_an_episode_with_a_server_starts_over(qwen):
    call = '<tool_call>\n{"name": "count", "arguments": {}}\n</tool_call>'
    settings = {"env": counting(), "task": TASK, "calls": "hermes"}
    aborted, _ = await play(qwen, call, Abort(["x"]), **settings)
    episode, _ = await play(qwen, call, "Done.", resume=aborted, **settings)
    assert aborted.checkpoint is None and episode.reward == 1
    assert '"name": "tool_9_files_read"' in qwen.decode(episode.prompt_ids)


@pytest.mark.parametrize("per_episode, saved", [(None, True), (True, False)])
async def test_an_episode_that_has_only_read_from_its_server_can_be_saved(qwen, per_episode, saved):
    env = counting(env={"READ_ONLY": "count"}, per_episode=per_episode)
    aborted, _ = await play(qwen, COUNT, Abort(["x"]), env=env, task=TASK)
    assert (aborted.checkpoint is not None) == saved


def test_a_runs_fingerprint_covers_the_servers_script(tmp_path):
    script = tmp_path / "server.py"
    kind = type("Served", (ToolEnv,), {"__module__": "nowhere", "tools": (mcp_tools(["python", script]),)})
    script.write_text("a = 1")
    before = _environment_code(kind)
    script.write_text("a = 2")
    assert _environment_code(kind) != before


@pytest.mark.parametrize("per_episode", [None, False])
async def test_the_sdks_own_server_over_http(per_episode):
    import uvicorn
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    mcp, status, keys = MCPServer("sums", log_level="CRITICAL"), [200], set()

    @mcp.tool()
    def halve(n: int) -> int:
        """Halves an even number."""
        if n % 2:
            raise ToolError("that is odd")
        return n // 2

    served = mcp.streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            keys.add(dict(scope["headers"]).get(b"authorization"))
            if status[0] != 200:
                await send({"type": "http.response.start", "status": status[0]})
                return await send({"type": "http.response.body"})
        return await served(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listening]))
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        async with opened(
            mcp_tools(url, headers={"Authorization": "Bearer k"}, per_episode=per_episode)
        ) as box:
            even, odd, bad = await box.run([Call("halve", {"n": n}) for n in (4, 3, "x")])
            assert even == ("2", True) and "that is odd" in odd.text and not (odd.ok or bad.ok)
            assert box.tools[0].description == "Halves an even number." and keys == {b"Bearer k"}
            status[0] = 503
            with pytest.raises(Unavailable):
                await box.run([Call("halve", {"n": 4})])
            status[0] = 200
            assert await box.run([Call("halve", {"n": 4})]) == [even]
            server.should_exit = True
            await serving
            for _ in range(2):
                with pytest.raises(Unavailable):
                    await box.run([Call("halve", {"n": 4})])


@pytest.mark.parametrize("episodes", [20, pytest.param(1000, marks=pytest.mark.real)])
async def test_episodes_with_outages_and_cancels_leave_nothing_behind(episodes, monkeypatch, tmp_path):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    outcomes, numbers = Counter(), iter(range(episodes))
    turns = [[COUNT], [COUNT, "<act>die</act>"], [COUNT], ["<act>hang</act>"], ["<act>raise</act>", COUNT]]

    async def work(pool):
        for n in numbers:
            playing = asyncio.create_task(grade_response(pool.new(), TASK, turns[n % 5]))
            if n % 5 in (2, 3):  # cancelled as its server waits, starts, works, hangs or stops
                await asyncio.wait([playing], timeout=(n // 5) % 20 * 0.05)
                playing.cancel()
            [outcome] = await asyncio.gather(playing, return_exceptions=True)
            outcomes[n % 5, getattr(outcome, "value", type(outcome).__name__)] += 1

    def held():
        gc.collect()
        threads = [thread for thread in threading.enumerate() if "waitpid" not in thread.name]
        return descendants(os.getpid()), _descriptors(), asyncio.all_tasks(), threads

    async with make_env(counting()).open() as pool:
        before = held()
        await asyncio.gather(*(work(pool) for _ in range(16)))
        await asyncio.sleep(0)
        assert held() == before and not list(Path(tmp_path).iterdir())  # while the pool is still open
    print(sorted(outcomes.items(), key=str))
    for kind in [(0, 1), (1, "Unavailable"), (3, "CancelledError"), (4, 1)]:
        assert outcomes.pop(kind) == episodes // 5
    assert set(outcomes) <= {(2, 1), (2, "CancelledError")}
