import asyncio
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager

import pytest

from rollgym import Call, InputError, Tool, Unavailable, tool
from rollgym.tools.tool import Result, ToolService
from rollgym.tools.toolbox import Toolbox


async def test_calls_run_together_in_threads_and_come_back_in_order():
    barrier = threading.Barrier(12)

    @tool
    def meet(n: int) -> dict:
        barrier.wait(20)
        return {"n": n}

    results = await Toolbox([meet]).run([Call("meet", {"n": n}) for n in range(12)])
    assert [result.text for result in results] == [f'{{"n": {n}}}' for n in range(12)]


async def test_the_cap_holds_and_waiting_for_a_slot_is_not_timed():
    busy = []

    @tool(concurrency=2, timeout=0.5)
    async def work() -> int:
        busy.append(1)
        await asyncio.sleep(0.03)
        count = len(busy)
        busy.pop()
        return count

    results = await Toolbox([work]).run([Call("work")] * 40)
    assert {result.text for result in results} <= {"1", "2"}


async def test_calls_never_start_faster_than_the_rate():
    @tool(rate=5)
    async def now() -> float:
        return time.monotonic()

    before = time.monotonic()
    results = await Toolbox([now]).run([Call("now")] * 6)
    assert max(float(result.text) for result in results) - before >= 1


async def test_a_timeout_is_shown_to_the_model_unless_the_tool_is_remote():
    release = threading.Event()

    def hang() -> None:
        release.wait(20)

    box = Toolbox([tool(hang), tool(name="api", timeout=0.02, remote=True)(hang)])
    assert await box.run([Call("hang")], timeout=0.02) == [("Error: hang timed out after 0.02 s", False)]
    with pytest.raises(Unavailable, match="api timed out"):
        await box.run([Call("api"), Call("nothing")])
    release.set()


async def test_a_tools_own_timeout_error_is_a_bug():
    @tool(timeout=20)
    async def leaky() -> None:
        raise TimeoutError("from inside")

    with pytest.raises(TimeoutError, match="from inside"):
        await Toolbox([leaky]).run([Call("leaky")])


async def test_an_unknown_tool_is_answered_with_the_known_ones():
    [result] = await Toolbox([tool(name="known")(lambda: 1)]).run([Call("other")])
    assert result.text == "Error: there is no tool 'other'; the tools are known"


def test_the_schema_comes_from_the_signature():
    @tool
    def find(query: str, limit: int = 3) -> str: ...

    properties = {"query": {"type": "string"}, "limit": {"type": "integer", "default": 3}}
    assert find.schema == {"type": "object", "properties": properties, "required": ["query"]}


@pytest.mark.parametrize(
    "declare, message",
    [
        (lambda: tool(name="an answer")(lambda: 1), "cannot be a tool's name"),
        (lambda: tool(name="a")(lambda *words: 1), "passes arguments by name"),
        (lambda: tool(name="a", rate=0)(lambda: 1), "rate must be positive"),
        (lambda: Toolbox([print]), "decorate it with @tool"),
        (lambda: Toolbox([tool(name="a")(lambda: 1) for _ in "ab"]), "two tools are named 'a'"),
    ],
)
def test_a_bad_declaration_is_explained(declare, message):
    with pytest.raises(InputError, match=message):
        declare()


def test_a_hung_tool_does_not_keep_the_process_alive():
    program = (
        "import asyncio, threading, rollgym; from rollgym.tools.toolbox import Toolbox\n"
        "box = Toolbox([rollgym.tool(name='hang', timeout=0.01)(lambda: threading.Event().wait())])\n"
        "print(asyncio.run(box.run([rollgym.Call('hang')])))"
    )
    assert "timed out" in subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)


async def test_a_tool_with_a_service_keeps_its_timeout_rate_and_concurrency():
    starts, busy = [], []

    class Slow:
        async def call(self, arguments, seconds):
            starts.append(time.monotonic())
            busy.append(seconds)
            try:
                await asyncio.sleep(arguments["wait"])
                return Result(f"{len(busy)} {seconds}", ok=True)
            finally:
                busy.pop()

    @asynccontextmanager
    async def service():
        yield ToolService(Slow)

    def signature(wait: float): ...

    limits = {"capped": {"concurrency": 1, "timeout": 9}, "timed": {"timeout": 0.01}, "paced": {"rate": 2}}
    box = Toolbox(Tool(signature, name, "", service=service, **limit) for name, limit in limits.items())
    async with box.open():
        assert await box.run([Call("capped", {"wait": 0.01})] * 3) == [("1 9", True)] * 3
        assert await box.run([Call("timed", {"wait": 20})]) == [
            ("Error: timed timed out after 0.01 s", False)
        ]
        before = time.monotonic()
        await box.run([Call("paced", {"wait": 0})] * 3)
    assert starts[-1] - before >= 1
