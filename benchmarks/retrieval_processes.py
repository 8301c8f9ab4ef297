"""The processes that benchmarks.retrieval measures."""

import sys
import time
from pathlib import Path

import numpy as np

from rollgym.retrieval import building, index
from rollgym.retrieval.encoder import Encoder, Encoding
from rollgym.retrieval.index import Recipe, read_manifest


class RandomVectors:
    """In place of the encoder, which would take hours on a CPU."""

    dimensions = 384

    def __init__(self, encoding):
        self.encoding, self._draws = encoding, np.random.default_rng(0)

    def encode(self, texts):
        vectors = self._draws.standard_normal((len(texts), self.dimensions), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def build(corpus, out, kind):
    building.Encoder = RandomVectors
    recipe = Recipe() if kind == "bm25" else Recipe(encoding=Encoding(), factory=kind, sample=40_000)
    building.build_index(Path(corpus), Path(out), recipe)
    [peak] = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(time.process_time(), peak.split()[1])


def serve(folder):
    from rollgym.cli import main

    if encoding := read_manifest(Path(folder)).recipe.encoding:
        started, encoder = time.perf_counter(), Encoder(encoding)
        print("encoder loaded in", time.perf_counter() - started, file=sys.stderr)
        index.Encoder = lambda _: encoder
    main(["serve", folder, "--port", "0"])


def one_at_a_time(folder):
    """The same encoder and index, behind a handler that blocks."""
    import socket

    import msgspec
    from aiohttp import web

    opened = index.Index(Path(folder))

    async def retrieve(request):
        body = await request.json()
        return web.Response(body=msgspec.json.encode({"result": opened.find(body["queries"], body["topk"])}))

    app = web.Application()
    app.add_routes([web.post("/retrieve", retrieve)])
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"serving at http://127.0.0.1:{listener.getsockname()[1]}/retrieve", file=sys.stderr)
    web.run_app(app, sock=listener, backlog=1024, print=None, access_log=None)


if __name__ == "__main__":
    {"build": build, "serve": serve, "one-at-a-time": one_at_a_time}[sys.argv[1]](*sys.argv[2:])
