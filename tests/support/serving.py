"""Serves stand-ins on loopback, from a thread, so that blocking tests and other processes can use them."""

import asyncio
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(stand_in):
    """Sets `url`, and `die()` to drop every connection and stop listening."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", stand_in.handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    async def stop():
        for connection in runner.server.connections if runner.server else ():
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()

    asyncio.run_coroutine_threadsafe(start(), loop).result()
    stand_in.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    stand_in.die = lambda: asyncio.run_coroutine_threadsafe(stop(), loop).result()
    try:
        yield stand_in
    finally:
        stand_in.die()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def reset(request):
    request.transport.abort()
    return web.Response()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
