"""Retrieval's throughput, recall and growth. docs/retrieval.md has the method.

python -m benchmarks.retrieval throughput DATA_FOLDER
python -m benchmarks.retrieval recall DATA_FOLDER DENSE_INDEX
python -m benchmarks.retrieval scale
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing, contextmanager
from pathlib import Path

import faiss
import httpx
import numpy as np

from benchmarks.figures import report
from rollgym.data.rows import read_rows
from rollgym.retrieval import dense
from rollgym.retrieval.building import build_index
from rollgym.retrieval.corpus import PassageStore
from rollgym.retrieval.encoder import Encoder, Encoding
from rollgym.retrieval.index import Index
from rollgym.retrieval.retriever import open_retriever

SETS = ("hotpotqa", "2wiki")
CLIENTS, VECTORS, DIMENSIONS = 256, 500_000, 384
PROCESSES = [sys.executable, "-m", "benchmarks.retrieval_processes"]


def rows_of(data, name):
    return [row.fields for row in read_rows(data / f"{name}.jsonl")]


def write_corpus(path, count, length=100):
    """Words are drawn as in prose, by Zipf's law."""
    draws, words = np.random.default_rng(0), np.array([f"w{n}" for n in range(200_000)], dtype=object)
    bounds = np.cumsum(1 / np.arange(30, 30 + len(words)))
    with path.open("w") as file:
        for start in range(0, count, 10_000):
            block = words[bounds.searchsorted(draws.random((10_000, length)) * bounds[-1])]
            for number, passage in enumerate(block.tolist(), start):
                file.write(json.dumps({"id": number, "contents": f'"T"\n{" ".join(passage)}'}) + "\n")
    return path


@contextmanager
def server(*arguments):
    """Yields the URL, the process, and the seconds that its encoder took to load."""
    with subprocess.Popen([*PROCESSES, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            loading = 0.0
            for line in process.stderr:
                loading = float(line.split()[-1]) if line.startswith("encoder") else loading
                if line.startswith("serving"):
                    break
            else:
                raise RuntimeError("the server did not start")
            yield line.split()[-1], process, loading
        finally:
            process.kill()


async def load(url, queries):
    async with aclosing(await open_retriever(url, concurrency=CLIENTS, patience=600)) as client:
        started = time.perf_counter()
        found = await asyncio.gather(*(client.search(query, 3, 600) for query in queries))
        return len(queries) / (time.perf_counter() - started), found


def throughput(folder, data):
    questions = list(dict.fromkeys(row["question"] for name in SETS for row in rows_of(Path(data), name)))
    loads = {"distinct": questions[:512], "groups of 8": [q for q in questions[512:576] for _ in range(8)]}
    build = [*PROCESSES, "build", write_corpus(folder / "c.jsonl", VECTORS, 10), folder / "index", "Flat"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    results = {}
    for kind in ("one-at-a-time", "serve"):
        with server(kind, folder / "index") as (url, _, _):
            for name, queries in loads.items():
                results[kind, name] = asyncio.run(load(url, queries))
    for name, target in zip(loads, (2, 8), strict=True):
        (theirs, expected), (ours, found) = results["one-at-a-time", name], results["serve", name]
        same = sum(a == b for a, b in zip(expected, found, strict=True))
        print(
            f"  {ours:.0f} against {theirs:.1f} queries a second; the same passages for {same}/{len(found)}"
        )
        report(f"throughput, {name}", ours / theirs, at_least=target)


def recall(folder, data, built):
    sets = {name: rows_of(Path(data), name) for name in SETS}
    questions = [row["question"] for rows in sets.values() for row in rows]
    passages = PassageStore(Path(built))

    def show(name, seconds, rankings, note=""):
        tops = iter(rankings)
        shares = [
            np.mean([not set(row["gold_passages"]).isdisjoint(next(tops)) for row in rows])
            for rows in sets.values()
        ]
        print(
            f"{name}: {shares[0]:.3f} {shares[1]:.3f}, {1000 * seconds / len(questions):.3f} ms a query{note}"
        )

    build_index(Path(data, "corpus.jsonl.gz"), folder)
    index, started = Index(folder), time.process_time()
    found = index.find(questions, 3)
    show("BM25", time.process_time() - started, [[hit.document.id for hit in hits] for hits in found])

    flat = faiss.read_index(str(Path(built, dense.FAISS_FILE)))
    vectors = flat.reconstruct_n(0, flat.ntotal)
    queries = Encoder(Encoding()).encode([Encoding().query_prefix + question for question in questions])
    exact = flat.search(queries, 3)[1]
    faiss.omp_set_num_threads(1)
    for factory in ("Flat", "HNSW32", "IVF256,PQ48"):
        dense.fill_index(index := dense.new_index(factory, DIMENSIONS, None), vectors, len(vectors))
        started = time.process_time()
        positions = [index.search(query[None], 3)[1][0].tolist() for query in queries]
        seconds = time.process_time() - started
        overlap = np.mean(
            [len(set(ours) & set(best)) / 3 for ours, best in zip(positions, exact, strict=True)]
        )
        show(
            factory,
            seconds,
            [[passages[at].id for at in top] for top in positions],
            f", {overlap:.3f} of flat's",
        )


def scale(folder):
    costs = {}
    for count in (100_000, 1_000_000):
        corpus = write_corpus(folder / f"{count}.jsonl", count)
        for kind in ("bm25", "Flat", "IVF1024,PQ48"):
            out = folder / f"{kind}-{count}"
            costs[kind, count], peak = map(
                float, subprocess.check_output([*PROCESSES, "build", corpus, out, kind]).split()
            )
            started = time.perf_counter()
            with server("serve", out) as (url, process, loading):
                httpx.post(
                    url, json={"query": "w5 w500 w50000"}, trust_env=False, timeout=60
                ).raise_for_status()
                ready = time.perf_counter() - started - loading
                status = dict(
                    line.split(":", 1)
                    for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                )
            sizes = {path.name: path.stat().st_size / 1e6 for path in out.rglob("*")}
            text = sizes.pop("passages.jsonl")
            private = int(status["RssAnon"].split()[0]) / 1e3
            print(f"{kind}, {count}: {costs[kind, count]:.0f} s of CPU at a peak of {peak / 1e3:.0f} MB")
            print(f"  {sum(sizes.values()):.0f} MB on disk, beside {text:.0f} MB of text")
            print(f"  first answer after {ready:.1f} s, with {private:.0f} MB of private memory", flush=True)
    for kind in dict.fromkeys(kind for kind, _ in costs):
        growth = costs[kind, 1_000_000] / costs[kind, 100_000]
        print(f"{kind}: ten times the passages take {growth:.1f} times as long")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, recall, scale)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
