import asyncio
import time
from contextlib import aclosing, asynccontextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from aiohttp import web

from rollgym import InputError, ServerError, Unavailable
from rollgym.net import HttpClient, Retrier, Unreachable, parse_url
from tests.support.serving import serve


@asynccontextmanager
async def client_of(handle, timeout=30, **settings):
    with serve(SimpleNamespace(handle=handle)) as server:
        async with aclosing(HttpClient(timeout=timeout, **settings)) as client:
            yield client, parse_url(server.url)


async def waits_for(retry_after, patience):
    """The waits that a retrier makes for a server that is busy once."""
    replies = [web.Response(), web.Response(status=429, headers={"Retry-After": retry_after})]
    waits = []

    async def handle(request):
        return replies.pop()

    async def sleep(seconds):
        waits.append(seconds)

    async with client_of(handle) as (client, url):
        assert (await Retrier(patience).run(lambda: client.send(url), sleep)).status == 200
    return waits


@pytest.mark.parametrize(
    "header, seconds",
    [
        ("20", 20),
        ("1.5", 1.5),
        ("86400", 60),
        ("inf", 60),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 60),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 0),
        *((nonsense, 0) for nonsense in ("-5", "nan", "soon", "", "1 Jan 99999999999 00:00:00 GMT")),
    ],
)
async def test_retry_after_is_honoured_within_the_patience(header, seconds):
    [wait] = await waits_for(header, patience=60)
    assert seconds < wait <= seconds + 0.11


@pytest.mark.parametrize(
    "spell", [lambda at: formatdate(at, usegmt=True), lambda at: time.asctime(time.gmtime(at))]
)
async def test_retry_after_may_be_a_date(spell):
    [wait] = await waits_for(spell(time.time() + 3600), patience=7200)
    assert 3540 < wait < 3601


async def test_a_server_that_keeps_asking_for_a_long_wait_is_an_outage():
    async def handle(request):
        return web.Response(status=503, headers={"Retry-After": "3600"})

    async with client_of(handle) as (client, url):
        with pytest.raises(Unavailable, match="gave up after 3 tries"):
            await Retrier(0.05).run(lambda: client.send(url))


def streaming(chunk, pause):
    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(chunk)
            await asyncio.sleep(pause)

    return handle


async def test_a_reply_that_drips_runs_into_the_deadline():
    async with client_of(streaming(b" ", 0.01), timeout=0.2) as (client, url):
        with pytest.raises(Unreachable, match=r"no whole reply within 0\.2 s"):
            await client.send(url)


async def test_an_endless_reply_runs_into_the_size_limit():
    async with client_of(streaming(b" " * 2**20, 0)) as (client, url):
        with pytest.raises(ServerError, match="more than 64 MiB"):
            await client.send(url)


async def test_the_size_limit_counts_decompressed_bytes():
    async def handle(request):
        response = web.Response(body=b" " * 2**21)
        response.enable_compression(web.ContentCoding.gzip)
        return response

    async with client_of(handle, max_reply_bytes=2**20) as (client, url):
        with pytest.raises(ServerError, match="more than 1 MiB"):
            await client.send(url)


@pytest.mark.parametrize(
    "text", ["localhost:30000", "http://", "http://me:s3cret@host:99999", "ftp://me:s3cret@host"]
)
def test_a_wrong_address_is_refused_without_showing_its_secret(text):
    with pytest.raises(InputError) as raised:
        parse_url(text)
    assert "s3cret" not in str(raised.value)
