import asyncio
import errno
import socket
from contextlib import ExitStack

import pytest
from yarl import URL

from rollgym.rollout.gateway import listener
from rollgym.rollout.gateway.server import GatewayServer
from rollgym.runs.runner import run_on_fast_loop


@pytest.mark.parametrize("run", [asyncio.run, run_on_fast_loop])
def test_a_crowd_that_connects_at_once_is_answered_within_a_few_turns_of_the_loop(run):
    async def turns_until_all_are_answered():
        server = GatewayServer()
        await server.start("127.0.0.1")
        address = ("127.0.0.1", URL(server._url).port)
        with ExitStack() as stack:
            waiting = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]
            for client in waiting:
                client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: here\r\n\r\n")
                client.setblocking(False)
            turns = 0
            while waiting := [client for client in waiting if not has_reply(client)]:
                await asyncio.sleep(0)
                turns += 1
        await server.aclose()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        return turns

    assert run(turns_until_all_are_answered()) < 30


def has_reply(client):
    try:
        return client.recv(4096).startswith(b"HTTP/1.1 401")
    except BlockingIOError:
        return False


async def test_accepting_goes_on_after_the_process_ran_out_of_files(monkeypatch, caplog):
    monkeypatch.setattr(listener, "_RETRY_SECONDS", 0)
    failures = [OSError(errno.EMFILE, "Too many open files"), ConnectionAbortedError()]

    class Failing(socket.socket):
        def accept(self):
            if failures:
                raise failures.pop()
            return super().accept()

    class Greeting(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(b"hello")
            transport.close()

    listening = listener.Listener(Failing(fileno=socket.create_server(("127.0.0.1", 0)).detach()), Greeting)
    reader, writer = await asyncio.open_connection(listening.host, listening.port)
    assert await reader.read() == b"hello"
    writer.close()
    await listening.aclose()
    assert caplog.text.count("cannot accept") == 1
