"""Runs a model's snippets as a notebook would, and words what happened."""

import marshal
from functools import partial

from rollgym.errors import Unavailable
from rollgym.tools.python.buffers import Buffers, read, rewrite
from rollgym.tools.python.fork_server import ForkServer
from rollgym.tools.python.guest import wire
from rollgym.tools.python.records import Caps, Outcome
from rollgym.tools.python.sandbox import Sandbox, status_of

_SHOWN_BYTES = 4000


class Interpreter:
    """With `state`, one process lives until `close`, and is stopped between snippets."""

    def __init__(self, sandbox: Sandbox, caps: Caps, state: bool = False) -> None:
        self.caps = caps
        self._sandbox, self._state = sandbox, state
        self._files = Buffers()
        self._output = self._orders = -1
        self._paused: tuple[ForkServer, int] | None = None

    async def run(self, code: str) -> str:
        return self.describe(await self.execute(code))

    async def execute(self, code: str) -> Outcome:
        """Output and tracebacks come together, as `stdout`."""
        if self._paused is None:
            return await self._sandbox.retrying(code, partial(self._cell, code))
        # No retry: the state would be gone, and snippets are never replayed.
        async with self._sandbox.turn_on(self._paused[0]) as server:
            return await self._cell(code, server)

    def describe(self, outcome: Outcome) -> str:
        caps = self.caps
        notes = {
            "timeout": f"Stopped at the time limit of {caps.seconds:g} s.",
            "memory": f"Stopped at the memory limit of {caps.memory_mb} MB.",
            "output": f"Stopped at the limit of {caps.output_bytes} bytes for output or one file.",
            "scratch": f"Stopped at the limit of {caps.scratch_bytes} bytes for files.",
            "error": "" if outcome.stdout.strip() else "The program ended with an error.",
        }
        lost = "Variables and files are gone." if self._state and not self._paused else ""
        parts = (shorten(outcome.stdout), notes.get(outcome.status), lost)
        return "\n".join(filter(None, parts)) or "(no output)"

    @property
    def holds_state(self) -> bool:
        return self._paused is not None

    def close(self) -> None:
        if self._paused:
            server, job = self._paused
            server.kill(job)
        self._paused = None
        self._files.close()

    async def _cell(self, code: str, server: ForkServer) -> Outcome:
        orders = marshal.dumps(("cells", code, self._state))
        paused, self._paused = self._paused, None
        try:
            if paused:
                rewrite(self._output)
                rewrite(self._orders, orders)
                job = server.send(wire.RESUME, self.caps, job=paused[1])
            else:
                self._output, self._orders = self._files.new(), self._files.new(orders)
                with Buffers() as passing:
                    process = [passing.new(), self._output, self._output, self._orders]
                    job = server.send(wire.START_PAUSING if self._state else wire.START, self.caps, process)
            reply = await server.wait(job, self.caps)
            if reply.ending == wire.KILLED:
                raise Unavailable("the process that held the episode's variables was killed from outside")
            self._paused = (server, job) if reply.ending == wire.PAUSED else None
            raised = read(self._orders) == wire.CELL_RAISED
            return Outcome(status_of(reply, reply.last or raised), read(self._output))
        finally:
            if not self._paused:
                self._files.close()


def shorten(output: bytes) -> str:
    """Both ends, since a traceback comes last."""
    half = _SHOWN_BYTES // 2
    if len(output) > _SHOWN_BYTES:
        output = b"%b\n[%d bytes left out]\n%b" % (output[:half], len(output) - 2 * half, output[-half:])
    return output.decode(errors="replace").rstrip()
