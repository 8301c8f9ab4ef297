import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import aclosing, asynccontextmanager

import httpx
import pytest

from rollgym.retrieval.building import cached_index
from rollgym.retrieval.index import Index
from rollgym.retrieval.retriever import open_retriever
from rollgym.retrieval.searcher import Searcher
from rollgym.retrieval.server import ServerLimits, Service
from tests.support import CORPUS
from tests.support.serving import until


class Watched(Index):
    """Records its batches, and holds them while `go` is clear."""

    def __init__(self):
        super().__init__(cached_index(CORPUS))
        self.batches, self.go = [], threading.Event()
        self.go.set()

    def find(self, queries, k):
        self.batches.append(list(queries))
        assert self.go.wait(30)
        if "crash" in queries:
            raise RuntimeError("a bug")
        return super().find(queries, k)


async def test_queries_are_batched_merged_and_remembered():
    async with aclosing(Searcher(Watched())) as searcher:
        asked = [("finch", 1), ("lake", 2), ("finch", 1), ("lake", 1)] * 8
        found = await asyncio.gather(*(searcher.search(*pair) for pair in asked))
        assert await searcher.search("lake", 2) == found[1]
    assert searcher.index.batches == [["finch", "lake", "lake"]]
    assert found == [[hit.document.contents for hit in Watched().find([query], k)[0]] for query, k in asked]


async def test_the_cache_drops_what_was_used_least_lately():
    async with aclosing(Searcher(Watched(), cache_mb=2200 / 2**20)) as searcher:
        for query in ("finch", "lake", "finch", "capital", "finch", "lake"):
            await searcher.search(query, 1)
    assert searcher.index.batches == [["finch"], ["lake"], ["capital"], ["lake"]]


async def test_one_cancelled_or_failed_search_leaves_the_others_alone():
    async with aclosing(Searcher(index := Watched())) as searcher:
        index.go.clear()
        first, second = (asyncio.create_task(searcher.search("finch", 1)) for _ in "ab")
        await until(lambda: index.batches)
        first.cancel()
        index.go.set()
        assert "finch" in (await second)[0]
        with pytest.raises(RuntimeError, match="a bug"):
            await searcher.search("crash", 1)
        assert await searcher.search("lake", 1)


@asynccontextmanager
async def served(**more):
    limits = ServerLimits(**{"body_bytes": 1000, "queries": 3, "top_k": 5} | more)
    async with (
        aclosing(Searcher(Watched(), queue=3)) as searcher,
        Service(searcher, limits, top_k=2).listen("127.0.0.1", 0) as port,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        yield client, searcher


async def test_each_dialect_of_retrieve_gets_its_shape():
    async with served() as (client, _):

        async def ask(**body):
            return (await client.post("/retrieve", json=body)).raise_for_status().json()["result"]

        scored = await ask(queries=["the lake", "finch"], topk=3, return_scores=True)
        assert scored[1][0]["document"]["contents"].startswith('"Ash finch"\n') and scored[1][0]["score"] > 0
        assert await ask(queries=["the lake"], topk=None) == [[hit["document"] for hit in scored[0][:2]]]
        assert await ask(query="finch", topk=3, return_scores=True) == scored[1:]
        assert (await ask(queries=[]), await ask(queries=[""])) == ([], [[]])
        assert (await client.post("/retrieve", content=b'{"queries": ["\\ud800 finch"]}')).json()["result"][0]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "not a JSON object"),
        ("[" * 999, 400, "not a JSON object"),
        ('{"queries": "a"}', 400, "queries"),
        ('{"topk": 1}', 400, "give either"),
        ('{"queries": ["a"], "topk": -1}', 400, "topk"),
        ('{"queries": ["a"], "topk": 6}', 400, "limit of 5"),
        ('{"queries": ["a", "b", "c", "d"]}', 413, "limit of 3"),
        ('{"queries": ["a"], "queries": ["b"]}', 400, "appears twice"),
        (" " * 1001, 413, "1000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_is_told_why(body, status, message):
    async with served() as (client, _):
        reply = await client.post("/retrieve", content=body)
    assert reply.status_code == status and message in reply.json()["error"]


async def test_a_small_request_for_a_huge_reply_is_refused_before_any_search():
    async with served(body_bytes=1 << 20, queries=8192, top_k=100) as (client, searcher):
        reply = await client.post("/retrieve", json={"queries": ["lake"] * 8192, "topk": 100})
        assert (reply.status_code, searcher.index.batches) == (413, [])
        assert "limit of 100000 passages" in reply.json()["error"]
        largest = await client.post("/retrieve", json={"queries": ["lake"] * 1000, "topk": 100})
    assert len(largest.json()["result"]) == 1000


async def test_a_reply_has_a_limit_in_bytes_too():
    async with served() as (client, _):
        one = await client.post("/retrieve", json={"query": "lake"})
    async with served(reply_bytes=len(one.content)) as (client, _):
        assert (await client.post("/retrieve", json={"query": "lake"})).content == one.content
        two = await client.post("/retrieve", json={"queries": ["lake", "lake"]})
    assert two.status_code == 413 and "--max-reply-mb" in two.json()["error"]


async def test_a_body_that_cannot_be_read_is_the_clients_fault():
    async with served() as (client, _):
        reply = await client.post("/retrieve", content=b"plain", headers={"Content-Encoding": "gzip"})
    assert reply.status_code == 400 and "wrongly compressed" in reply.json()["error"]


async def test_a_full_queue_answers_503_while_health_and_waiting_queries_go_on():
    async with served() as (client, searcher):
        searcher.index.go.clear()
        first = asyncio.create_task(client.post("/retrieve", json={"queries": ["a", "b", "c"]}))
        await until(lambda: searcher.waiting)
        same = asyncio.create_task(client.post("/retrieve", json={"query": "a"}))
        refused = await client.post("/retrieve", json={"query": "d"})
        health = (await client.get("/health")).json()
        searcher.index.go.set()
        assert [reply.status_code for reply in (await first, await same, refused)] == [200, 200, 503]
    assert (health["waiting"], health["limits"]["top_k"], refused.headers["retry-after"]) == (3, 5, "1")


async def test_the_command_serves_on_loopback_until_it_is_terminated():
    command = [sys.executable, "-m", "rollgym", "serve", CORPUS, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
            async with aclosing(await open_retriever(url, concurrency=4, patience=5)) as client:
                assert "Ash finch" in (await client.search("finch", 1))[0]
            taken = await asyncio.to_thread(
                subprocess.run, [*command[:-1], str(httpx.URL(url).port)], capture_output=True
            )
        finally:
            server.send_signal(signal.SIGTERM)
    assert url.startswith("http://127.0.0.1:") and server.returncode == 0
    assert taken.returncode == 2 and b"cannot listen" in taken.stderr
