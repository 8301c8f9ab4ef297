import asyncio
import gzip
import json
import time
from contextlib import aclosing

import pytest
from aiohttp import web

from rollgym import InputError
from rollgym.retrieval import building
from rollgym.retrieval.encoder import Encoding
from rollgym.retrieval.index import Recipe
from rollgym.retrieval.retriever import open_retriever
from tests.support import CORPUS, shared, write_rows
from tests.support.retriever import FakeRetriever
from tests.support.serving import free_port, serve


async def search(location, *queries, k=1, concurrency=8, rate=None):
    async with aclosing(
        await open_retriever(str(location), concurrency=concurrency, patience=20, rate=rate)
    ) as retriever:
        return await asyncio.gather(*(retriever.search(query, k) for query in queries))


async def test_bm25_stems_and_finds_nothing_for_words_it_lacks():
    stemmed, *nothing = await search(CORPUS, "nesting birds", "zzzz", "the", "?", k=99)
    assert [passage.partition("\n")[0] for passage in stemmed] == ['"Ash finch"']
    assert nothing == [[], [], []]


@pytest.mark.parametrize(("name", "target"), [("hotpotqa", 0.88), ("2wiki", 0.91)])
async def test_bm25_finds_gold_passages_for_real_questions(name, target):
    corpus = shared("data/search/corpus.jsonl.gz")
    contents = {
        row["id"]: row["contents"]
        for row in map(json.loads, gzip.decompress(corpus.read_bytes()).splitlines())
    }
    rows = list(map(json.loads, shared(f"data/search/{name}.jsonl").read_text().splitlines()))
    found = await search(corpus, *(row["question"] for row in rows), k=3)
    hits = [
        any(contents[n] in top for n in row["gold_passages"]) for row, top in zip(rows, found, strict=True)
    ]
    assert sum(hits) / len(hits) >= target


async def test_dense_retrieval_finds_a_passage_that_shares_no_word(tmp_path):
    building.build_index(CORPUS, tmp_path / "dense", Recipe(encoding=Encoding()))
    [[passage]] = await search(tmp_path / "dense", "dairy product")
    assert "blue cheese" in passage
    assert await search(CORPUS, "dairy product") == [[]]


async def test_a_corpus_is_indexed_once_for_each_content(tmp_path):
    corpus = write_rows(tmp_path / "c.jsonl", [{"id": 1, "contents": '"T"\nold words'}])
    built = (building.cached_index(corpus) / "index.json").stat().st_mtime_ns
    assert (building.cached_index(corpus) / "index.json").stat().st_mtime_ns == built
    write_rows(corpus, [{"Title": "T", "Text": "new words"}])
    assert await search(corpus, "words") == [['"T"\nnew words']]


async def test_a_large_corpus_is_pointed_to_the_index_command(monkeypatch):
    monkeypatch.setattr(building, "SMALL_CORPUS_BYTES", 100)
    with pytest.raises(InputError, match="rollgym index"):
        await search(CORPUS)


async def test_a_bad_row_leaves_no_index_that_opens_and_the_mended_file_is_indexed(tmp_path):
    corpus = write_rows(tmp_path / "c.jsonl", [{"text": "fine"}, {"title": "Orrin", "body": "?"}])
    with pytest.raises(InputError, match="line 2: a passage needs `contents`"):
        building.build_index(corpus, tmp_path / "out")
    with pytest.raises(InputError, match="only partly built"):
        await search(tmp_path / "out")
    write_rows(corpus, [{"text": "fine"}, {"contents": ""}, {"text": "mended"}])
    assert building.build_index(corpus, tmp_path / "out").passages == 3


@pytest.mark.parametrize(
    "name, content, message",
    [("index.json", '{"format": 2}', "its format is 2"), ("passages.jsonl", "{}", "does not match")],
)
async def test_a_damaged_or_newer_index_is_refused(tmp_path, name, content, message):
    building.build_index(CORPUS, tmp_path / "out")
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        await search(tmp_path / "out")


async def test_many_searches_keep_within_the_slots_and_survive_503s():
    def sometimes(request, number):
        return web.Response(status=503) if number % 5 == 0 else None

    with serve(FakeRetriever(fault=sometimes, delay=0.005)) as server:
        found = await search(server.url, *map(str, range(200)))
    assert found == [[f'"{n}"\nAll about {n}.'] for n in range(200)]
    assert 1 < server.most_busy <= 8 and len(server.bodies) > 240


@pytest.mark.parametrize(
    "hit", [lambda c: {"id": 1, "contents": c}, lambda c: {"document": {"title": "T", "text": "x"}}]
)
async def test_every_shape_of_hit_is_read(hit):
    with serve(FakeRetriever('"T"\nx', hit=hit)) as server:
        assert await search(f"{server.url}/retrieve", "q") == [['"T"\nx']]
    assert server.bodies[-1] == {"queries": ["q"], "topk": 1, "return_scores": True}


async def test_a_wrong_address_is_found_on_opening_and_its_password_is_not_shown():
    with pytest.raises(InputError, match="cannot reach the retriever") as raised:
        await search(f"http://me:hunter2@127.0.0.1:{free_port()}/retrieve?key=hunter2")
    assert "hunter2" not in str(raised.value)
    with serve(FakeRetriever(hit=lambda contents: {"url": "?"})) as server:
        with pytest.raises(InputError, match="answered 404"):
            await search(f"{server.url}/search")
        with pytest.raises(InputError, match="does not speak /retrieve"):
            await search(server.url)


async def test_a_server_that_takes_one_query_is_found_out_once():
    class Singular:
        refused = 0

        async def handle(self, request):
            body = await request.json()
            if "query" not in body:
                self.refused += 1
                return web.json_response({"detail": "Field required"}, status=422)
            return web.json_response({"result": [[{"document": {"contents": body["query"]}, "score": 1}]]})

    with serve(Singular()) as server:
        assert (await search(server.url, "a", "b"), server.refused) == ([["a"], ["b"]], 1)


async def test_the_rate_limit_holds_back_the_later_searches():
    started = time.monotonic()
    with serve(FakeRetriever()) as server:
        await search(server.url, *map(str, range(20)), rate=20)
    assert len(server.bodies) == 21 and time.monotonic() - started >= 1
