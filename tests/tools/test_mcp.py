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
from rollgym.runs.settings.description import _environment_code
from rollgym.tools.toolbox import Toolbox
from tests.support import ROOT
from tests.support.leaks import _descriptors, descendants
from tests.support.replay import Abort, play

pytest.importorskip("mcp")
SCRIPT = ROOT / "tests/support/mcp_server.py"
COUNTER = [sys.executable, "-I", "-S", SCRIPT]
TASK = Task(id="1", prompt="Count.")
COUNT = "<count></count>"


def counting(**settings):
    class Counting(ToolEnv):
        tools = (mcp_tools(COUNTER, **settings),)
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


@pytest.mark.parametrize("per_episode, rewards", [(False, [2, 5]), (True, [2, 2])])
async def test_a_server_is_shared_unless_each_episode_starts_its_own(per_episode, rewards):
    async with make_env(counting(per_episode=per_episode)).open() as pool:
        assert [(await grade_response(pool.new(), TASK, [COUNT] * 2)).value for _ in range(2)] == rewards


async def test_every_page_of_tools_gets_a_valid_tag_and_is_called_by_its_own_name():
    async with opened(mcp_tools(COUNTER), mcp_tools(COUNTER, only=["count"], prefix="b_")) as box:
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
    async with opened(mcp_tools(COUNTER)) as box:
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
        ("http://127.0.0.1:1/mcp", {"per_episode": True}, "cannot be started per episode"),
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
    settings = {"env": counting(per_episode=True), "task": TASK, "calls": "hermes"}
    aborted, _ = await play(qwen, call, Abort(["x"]), **settings)
    episode, _ = await play(qwen, call, "Done.", resume=aborted, **settings)
    assert aborted.checkpoint is None and episode.reward == 1
    assert '"name": "tool_9_files_read"' in qwen.decode(episode.prompt_ids)


def test_a_runs_fingerprint_covers_the_servers_script(tmp_path):
    script = tmp_path / "server.py"
    kind = type("Served", (ToolEnv,), {"__module__": "nowhere", "tools": (mcp_tools(["python", script]),)})
    script.write_text("a = 1")
    before = _environment_code(kind)
    script.write_text("a = 2")
    assert _environment_code(kind) != before


async def test_the_sdks_own_server_over_http():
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
        async with opened(mcp_tools(url, headers={"Authorization": "Bearer k"})) as box:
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

    async with make_env(counting(per_episode=True)).open() as pool:
        before = held()
        await asyncio.gather(*(work(pool) for _ in range(16)))
        await asyncio.sleep(0)
        assert held() == before and not list(Path(tmp_path).iterdir())  # while the pool is still open
    print(sorted(outcomes.items(), key=str))
    for kind in [(0, 1), (1, "Unavailable"), (3, "CancelledError"), (4, 1)]:
        assert outcomes.pop(kind) == episodes // 5
    assert set(outcomes) <= {(2, 1), (2, "CancelledError")}
