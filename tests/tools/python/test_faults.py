import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rollgym import Unavailable
from rollgym.tools.python import fork_server
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox
from tests.support.leaks import churn, descendants

SLOW = Program("import time; time.sleep(0.2); print(1)")


async def child_of(pid):
    while not (children := descendants(pid)):
        await asyncio.sleep(0.005)
    return children[0]


@pytest.mark.parametrize("victim", ["server", "child"])
async def test_a_kill_from_outside_is_run_again(sandbox, victim):
    server = sandbox._servers[()].process.pid
    running = asyncio.create_task(sandbox.run(SLOW, b"", Caps()))
    child = await child_of(server)
    os.kill(server if victim == "server" else child, signal.SIGKILL)
    assert (await running).stdout == b"1\n"


async def test_a_solution_that_is_killed_beside_its_asserts_is_run_again(sandbox):
    solution = Program("import time; open('solution', 'w')\ndef f(): time.sleep(0.3)")
    server = sandbox._servers[()].process.pid
    running = asyncio.create_task(sandbox.check(solution, "f()", ("f",), Caps()))
    while not (found := [pid for pid in descendants(server) if Path(f"/proc/{pid}/cwd/solution").exists()]):
        await asyncio.sleep(0.005)
    os.kill(found[0], signal.SIGKILL)
    assert (await running).status == "ok"


async def test_a_killed_session_is_an_outage_for_its_own_episode_only(sandbox):
    killed, spared = (Interpreter(sandbox, Caps(), state=True) for _ in range(2))
    pid = int(await killed.run("os.getpid()"))
    await spared.run("x = 7")
    os.kill(pid, signal.SIGKILL)
    while Path(f"/proc/{pid}").exists():
        await asyncio.sleep(0.005)
    await spared.run("x")
    with pytest.raises(Unavailable, match="killed from outside"):
        await killed.run("1")
    assert await spared.run("x") == "7"
    spared.close()


async def test_naming_a_library_that_the_sandbox_cannot_import_is_no_outage(monkeypatch, tmp_path):
    (tmp_path / "elsewhere.py").write_text("raise OSError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rollgym.tools.python.sandbox._HEAVY", ("elsewhere",))
    async with Sandbox(packages="elsewhere") as sandbox:
        assert (await sandbox.run(Program("print('elsewhere')"), b"", Caps())).status == "ok"
        assert (await sandbox.run(Program("import elsewhere"), b"", Caps())).status == "error"


async def test_a_server_that_keeps_dying_is_an_outage_that_says_why(sandbox, monkeypatch):
    monkeypatch.setattr(fork_server, "_BOOT", "raise SystemExit('no luck')")
    sandbox._servers[()].process.kill()
    with pytest.raises(Unavailable, match=r"fork server .*no luck"):
        await sandbox.run(SLOW, b"", Caps())


async def test_a_child_that_cannot_be_confined_runs_nothing_and_is_no_wrong_answer(sandbox, monkeypatch):
    monkeypatch.setattr(fork_server.seccomp, "child_filter", lambda machine: b"invalid!")
    sandbox._servers[()].process.kill()
    with pytest.raises(Unavailable, match="seccomp: Invalid argument"):
        await sandbox.run(SLOW, b"", Caps())


async def test_cancelling_kills_the_program(sandbox):
    running = asyncio.create_task(sandbox.run(Program("while True: pass"), b"", Caps(seconds=600)))
    server = sandbox._servers[()].process.pid
    await child_of(server)
    running.cancel()
    async with asyncio.timeout(30):
        while descendants(server):
            await asyncio.sleep(0.005)
    assert running.cancelled()


OWNER = """
import asyncio
from rollgym.tools.python.sandbox import Caps, Program, Sandbox
async def main():
    async with Sandbox() as sandbox:
        await sandbox.run(Program("open('made', 'w')\\nwhile True: pass"), b"", Caps(seconds=600))
asyncio.run(main())
"""


def test_a_killed_owner_leaves_nothing_behind(tmp_path):
    owner = subprocess.Popen([sys.executable, "-c", OWNER], env=os.environ | {"TMPDIR": str(tmp_path)})
    while owner.poll() is None and not list(tmp_path.glob("*/*/made")):
        time.sleep(0.01)
    _, child = descendants(owner.pid)
    owner.kill()
    owner.wait()
    for _ in range(3000):
        if not list(tmp_path.iterdir()):
            break
        time.sleep(0.01)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


async def test_many_executions_with_timeouts_and_kills_leave_nothing_behind():
    statuses, kills, left = await churn(400, timeouts=20, kills=2)
    assert (statuses["timeout"], statuses.total(), kills) == (20, 400, 2)
    assert left == {"wrong statuses": 0, "processes": [], "descriptors": [], "files": []}
