"""A model server and a retriever that cost almost nothing, so that a benchmark measures its client.

An episode is some searches and an answer. Passages are consecutive stretches of the corpus file that
BENCHMARK_CORPUS names, or else of Python's reference manual, whose few words flatter a cache.
"""

import argparse
import asyncio
import itertools
import os
import random
import time
from pathlib import Path
from pydoc_data.topics import topics

import msgspec
from aiohttp import web

from rollgym.data.rows import read_rows
from rollgym.retrieval.corpus import contents_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, TURN_TOKENS, PASSAGE_TOKENS = 4, 64, 153


def generate_reply(ids, text, stop, prompt_tokens):
    meta = {
        "id": "0" * 32,
        "finish_reason": {"type": "stop", "matched": stop},
        "prompt_tokens": prompt_tokens,
        "weight_version": "v7",
        "num_retractions": 0,
        "input_token_logprobs": [],
        "output_token_logprobs": [[-random.expovariate(2), token, None] for token in ids],
        "output_token_logprobs_length": len(ids),
        "reasoning_tokens": 0,
        "completion_tokens": len(ids),
        "cached_tokens": 0,
        "weight_versions": [{"version": "v7", "start": 0, "end": len(ids)}],
        "cached_tokens_details": None,
        "dp_rank": None,
        "e2e_latency": 0.2,
        "response_sent_to_client_ts": time.time(),
    }
    return {"text": text, "output_ids": ids, "meta_info": meta}


class StandIn:
    def __init__(self, tokenizer, options):
        self.options = options
        self.random = random.Random(0)
        prose = itertools.cycle(tokenizer.encode(read_prose()).ids)

        def excerpt(count):
            return list(itertools.islice(prose, count))

        def turn(tag):
            head, tail = tokenizer.encode("<think>").ids, tokenizer.encode(f"</think><{tag}>it</{tag}>").ids
            ids = head + excerpt(TURN_TOKENS - len(head + tail)) + tail
            # The prompt's length is filled in for each request.
            reply = msgspec.json.encode(generate_reply(ids, tokenizer.decode(ids), f"</{tag}>", -1))
            return reply.split(b'"prompt_tokens":-1')

        def hits():
            documents = (
                {"id": "0", "contents": f'"Python"\n{tokenizer.decode(excerpt(options.passage_tokens))}'}
                for _ in "abc"
            )
            return msgspec.json.encode({"result": [[{"document": d, "score": 1.0} for d in documents]]})

        self.turns = {tag: [turn(tag) for _ in range(64)] for tag in ("search", "answer")}
        self.hits = itertools.cycle([hits() for _ in range(4096)])
        self.title = ",".join(map(str, tokenizer.encode('Doc 1(Title: "Python').ids[1:])).encode()
        self.slots = asyncio.Semaphore(options.slots)
        self.busy = []
        self.requests = 0

    async def generate(self, request):
        self.requests += 1
        body = await request.read()
        # Counted in the raw bytes, since parsing them would make this server the bottleneck.
        searches = body.count(self.title) + body.count(b"Doc 1(Title")
        tag = "search" if searches < self.options.turns - 1 else "answer"
        before, after = self.random.choice(self.turns[tag])
        async with self.slots:
            started = time.time()
            await asyncio.sleep(self.options.latency)
            if self.options.heavy_tail:
                self.busy.append((started, time.time()))
        length = b'"prompt_tokens":%d' % body.count(b",")
        return web.Response(body=before + length + after, content_type="application/json")

    async def retrieve(self, request):
        await request.read()
        if self.options.heavy_tail:
            await asyncio.sleep(min(0.1 * self.random.paretovariate(1.1), 20))
        return web.Response(body=next(self.hits), content_type="application/json")

    async def count_requests(self, request):
        return web.json_response(self.requests)

    def app(self):
        def constant(value):
            async def handle(request):
                return web.json_response(value)

            return handle

        info = {"version": "0.5.23", "max_req_input_len": 262_138, "max_total_num_tokens": 100_000_000}
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/generate", self.generate)
        app.router.add_post("/retrieve", self.retrieve)
        app.router.add_get("/get_model_info", constant({"model_path": MODEL}))
        app.router.add_get("/get_server_info", constant(info))
        app.router.add_get("/busy", constant(self.busy))
        app.router.add_get("/requests", self.count_requests)
        return app


def read_prose():
    if path := os.environ.get("BENCHMARK_CORPUS"):
        texts = [contents_of(row.fields) for row in itertools.islice(read_rows(Path(path)), 20_000)]
        random.Random(0).shuffle(texts)
    else:
        texts = topics.values()
    return " ".join(" ".join(texts).replace("<", " ").split())


def load_tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--latency", type=float, default=0.2)
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--passage-tokens", type=int, default=PASSAGE_TOKENS)
    parser.add_argument("--slots", type=int, default=10**6)
    parser.add_argument("--heavy-tail", action="store_true")
    options = parser.parse_args()
    app = StandIn(load_tokenizer(), options).app()
    web.run_app(app, host="127.0.0.1", port=options.port, backlog=8192, access_log=None, print=None)
