"""What the engine costs, as ratios within one run. docs/performance.md has the method.

python -m benchmarks.engine [cpu] [long] [scaling] [memory] [occupancy] [local] [startup] [first_request]
"""

import asyncio
import compileall
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing, contextmanager
from pathlib import Path
from statistics import median

import httpx

from benchmarks.figures import report
from benchmarks.stand_in import MODEL, TURN_TOKENS, TURNS

REPEATS = 3
ROOT = Path(__file__).parents[1]


@contextmanager
def stand_in(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, "-m", "benchmarks.stand_in", "--port", str(port), *flags])
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def measure(client, url, episodes, concurrency, turns=TURNS):
    sizes = map(str, (episodes, concurrency, turns))
    command = [sys.executable, "-m", "benchmarks.clients", client, url, *sizes]
    return json.loads(subprocess.check_output(command))


def medians(url, runs, repeats=REPEATS):
    """The runs take turns, so that a slow minute falls on all of them."""
    rounds = [[measure(client, url, *size) for client, *size in runs] for _ in range(repeats)]
    for (client, _, concurrency), costs in zip(runs, zip(*rounds, strict=True), strict=True):
        cpu = sorted(cost["cpu_ms"] for cost in costs)
        wall = median(cost["seconds"] for cost in costs)
        print(
            f"  {client}, {concurrency} at once: {median(cpu):.2f} ms a turn "
            f"({cpu[0]:.2f} to {cpu[-1]:.2f}), {wall:.1f} s"
        )
        if tokens := costs[0]["observation_tokens"]:
            print(f"    {tokens:.0f} tokens an observation")
        yield median(cpu)


def cpu():
    with stand_in() as url:
        plain, bare, ours = medians(
            url, [(client, 512, 512) for client in ("plain_httpx", "bare_aiohttp", "rollgym")]
        )
    report("CPU a turn over plain httpx", ours / plain, at_most=0.1)
    report("CPU a turn over bare aiohttp", ours / bare, at_most=0.8)


def long():
    flags = "--latency", "0.02", "--passage-tokens", "181"  # 650 tokens a turn
    with stand_in("--turns", "20", *flags) as brief, stand_in("--turns", "200", *flags) as lasting:
        # Both play the same number of turns, so they see the same text.
        rounds = [
            (measure("rollgym", brief, 160, 16, 20), measure("rollgym", lasting, 16, 16, 200))
            for _ in range(REPEATS)
        ]
        crowded = measure("rollgym", lasting, 32, 32, 200)["peak_mb"]
        sparse = measure("rollgym", lasting, 32, 8, 200)["peak_mb"]
    few, many = (median(cost["cpu_ms"] for cost in costs) for costs in zip(*rounds, strict=True))
    tokens = 200 * TURN_TOKENS + 199 * rounds[0][1]["observation_tokens"]
    print(f"  {few:.2f} ms a turn in 20 turns, {many:.2f} ms in 200 turns and {tokens:,.0f} tokens")
    report("CPU a turn in 200 turns over that in 20", many / few, at_most=1.5)
    report("MB for each live episode of 200 turns", (crowded - sparse) / (32 - 8), at_most=7)


def scaling():
    with stand_in() as url:
        few, many = medians(url, [("rollgym", 4096, 64), ("rollgym", 4096, 4096)], repeats=1)
    report("CPU a turn at 4,096 episodes over that at 64", many / few, at_most=1.5)


def memory():
    with stand_in() as url:
        small, large = (measure("rollgym", url, episodes, 512)["peak_mb"] for episodes in (10_000, 100_000))
    print(f"  peak memory: {small:.0f} MB and {large:.0f} MB")
    report("Peak memory for 100,000 episodes over that for 10,000", large / small, at_most=1.3)


def occupancy():
    slots, episodes, concurrency = 64, 3072, 512
    with stand_in("--slots", str(slots), "--heavy-tail") as url:
        measure("rollgym", url, episodes, concurrency)
        busy = sorted(httpx.get(f"{url}/busy", trust_env=False).json())
    # When the last episode begins, at most `concurrency` are unfinished, each with a turn or more to go.
    start, end = busy[0][0], busy[TURNS * episodes - concurrency][0]
    used = sum(min(until, end) - since for since, until in busy if since < end)
    report(
        "Share of the server's slots in use until the tasks run out",
        used / (slots * (end - start)),
        at_least=0.9,
    )


def local():
    from rollgym import Request, Sampling, TransformersPolicy

    async def tokens_per_second(count, attempt):
        async with aclosing(TransformersPolicy(MODEL)) as policy:
            tokenizer = await policy.start(None)
            prompts = (
                ", ".join(map(str, range(100 * n + attempt, 100 * n + attempt + 8)))
                for n in range(1, count + 1)
            )
            requests = [
                Request(tokenizer.encode_prompt(prompt), 128, Sampling(temperature=0), key=prompt)
                for prompt in prompts
            ]
            started = time.perf_counter()
            generations = await asyncio.gather(*map(policy.generate, requests))
            return sum(len(generation.ids) for generation in generations) / (time.perf_counter() - started)

    rounds = [
        [asyncio.run(tokens_per_second(count, attempt)) for count in (1, 8)] for attempt in range(REPEATS)
    ]
    one, eight = map(median, zip(*rounds, strict=True))
    print(f"  hf: {one:.1f} tokens a second on one episode, {eight:.1f} on eight")
    report("Tokens a second on 8 episodes over that on one", eight / one, at_least=2.5)


def startup():
    # As installing does. Where Python may not write bytecode, each start would compile the source again.
    compileall.compile_dir(ROOT / "rollgym", quiet=1)

    def seconds(arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    for what, arguments in {
        "import rollgym": ("-c", "import rollgym"),
        "rollgym --help": ("-m", "rollgym", "--help"),
    }.items():
        report(f"Seconds for {what}", median(seconds(arguments) for _ in range(9)), at_most=0.5)


def run_until_first_request(url):
    def requests():
        return httpx.get(f"{url}/requests", trust_env=False).json()

    before = requests()
    with tempfile.TemporaryDirectory() as scratch:
        tasks = Path(scratch, "tasks.jsonl")
        tasks.write_text('{"question": "Who wrote it?", "answer": "Nobody"}')
        command = [sys.executable, "-m", "rollgym", "run", "search-r1", "--tasks", tasks, "--policy", url]
        options = ["--set", f"retriever={url}", "--out", Path(scratch, "run")]
        with subprocess.Popen([*command, *options], cwd=ROOT, stderr=subprocess.DEVNULL) as run:
            while requests() == before:
                assert run.poll() is None, "`rollgym run` failed"
                time.sleep(0.2)
            run.kill()


def first_request():
    compileall.compile_dir(ROOT / "rollgym", quiet=1)
    loading = f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({MODEL!r})"

    def cpu_of(step, *arguments):
        used = os.times()
        step(*arguments)
        now = os.times()
        return now.children_user + now.children_system - used.children_user - used.children_system

    with stand_in("--latency", "600") as url:
        rounds = [
            (
                cpu_of(run_until_first_request, url),
                cpu_of(subprocess.check_call, [sys.executable, "-c", loading]),
            )
            for _ in range(5)
        ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(
        f"  {ours:.2f} s of CPU until the first request, {theirs:.2f} s for transformers to load a tokenizer"
    )
    report("CPU until the first request over that", ours / theirs, at_most=0.333)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (cpu, long, scaling, memory, occupancy, local, startup, first_request)
    }
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"no benchmark {unknown.pop()!r}; there are {', '.join(parts)}")
    # For the stand-in and the reference clients; rollgym raises its own.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(10_240, hard), hard))
    for name in sys.argv[1:] or parts:
        parts[name]()
