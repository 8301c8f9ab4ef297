"""The scheduler on real SGLang, beside a release that has none. docs/performance.md has the method.

ROLLGYM_TEST_SERVER=.venv-sglang-1.0.1 python -m benchmarks.scheduling CHECKOUT [PART ...]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx

from benchmarks import cache_loads
from benchmarks.figures import report
from tests.real.processes import Process
from tests.support import ROOT, SMOL
from tests.support.simulation import SimulatedPolicy, SimulatedServer, Speed, simulate

TIGHT_CACHE, ROOMY_CACHE = 4096, 16384
#: For each load, the fixed settings to try. None is the release's default, under which all start at once.
SWEEPS = {
    "tight": (4, 5, 6, 7, 8, None),
    "varied": (5, 6, 8, 12, None),
    "slower": (8, 16, None),
    "shared": (2, 3, None),
    "halves": (2, 3, None),
    "fits": (10, None),
}
#: Fitted to the real server's times at the default number of layers.
CPU = Speed(prefill_token=0.0009, step=0.07, step_per_request=0.004)


def save_model(folder, layers):
    """SmolLM2's first layers. What it writes does not matter, and all of them take five times as long."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=layers).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


@contextmanager
def sglang(model, cache):
    arguments = [
        *("cpu_server", "--model-path", model, "--device", "cpu", "--attention-backend", "torch_native"),
        *("--model-impl", "transformers", "--dtype", "float32", "--max-total-tokens", str(cache)),
        *("--sleep-on-idle", "--context-length", "2048", "--disable-overlap-schedule"),
    ]
    with Process(arguments, Path(model, "server.log")) as server:
        yield server.url


def flush(url):
    httpx.post(f"{url}/flush_cache", trust_env=False).raise_for_status()


def measure(url, checkout, load, concurrency):
    flush(url)
    command = [sys.executable, cache_loads.__file__, url, load, *([str(concurrency)] if concurrency else [])]
    cost = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))
    setting = "scheduled" if checkout == ROOT else f"fixed at {concurrency or 'the default'}"
    line = f"  {load}, {setting}: {cost['seconds']:.1f} s, {cost['prefilled']:,} tokens prefilled"
    print(f"{line} (simulated: {simulated(load, concurrency, checkout == ROOT):,})", flush=True)
    return cost


def simulated(load, concurrency, scheduled):
    server = SimulatedServer(ROOMY_CACHE if load == "fits" else TIGHT_CACHE, CPU)
    settings = {"tokenizer": SMOL, "concurrency": concurrency, "schedule": "cache" if scheduled else "none"}
    simulate(cache_loads.play(cache_loads.LOADS[load], lambda: SimulatedPolicy([server]), seed=0, **settings))
    return server.prefilled


def compare(url, release, load, rounds):
    """The sweep's best setting and the scheduler take turns afterwards, since the machine's speed drifts."""
    sweep = {setting: measure(url, release, load, setting) for setting in SWEEPS[load]}
    best = None if load == "fits" else min(sweep, key=lambda setting: sweep[setting]["seconds"])
    pairs = []
    for number in range(rounds):
        runs = [(ROOT, None), (release, best)][:: -1 if number % 2 else 1]
        costs = {checkout: measure(url, checkout, load, setting) for checkout, setting in runs}
        pairs.append((costs[ROOT], costs[release]))
    time = median(ours["seconds"] / fixed["seconds"] for ours, fixed in pairs)
    # Against the setting that prefills least, which need not be the fastest.
    fewest = min(cost["prefilled"] for cost in sweep.values())
    prefilled = median(ours["prefilled"] for ours, _ in pairs) / fewest
    most_time = {"tight": 1.15, "varied": 1.0, "slower": 1.0, "fits": 1.03}.get(load)
    most_prefilled = {"tight": 1.25, "shared": 1.5, "halves": 1.5}.get(load)
    for what, ratio, target in (("time", time, most_time), ("prefilled tokens", prefilled, most_prefilled)):
        if target:
            report(f"{load}: {what} over the best fixed setting's", ratio, at_most=target)


def check_cache_model(url):
    """Sends the real and the simulated server the same requests, one at a time, and compares the hits."""
    flush(url)
    draws, server, agreed, hits, count = random.Random(0), SimulatedServer(TIGHT_CACHE, CPU), 0, [0, 0], 200
    prompts = [draws.choices(range(1000, 9000), k=60) for _ in range(4)]
    contexts = [[] for _ in range(12)]
    for _ in range(count):
        context = draws.choice(contexts)
        if not 0 < len(context) < 900:
            context[:] = draws.choice(prompts)
        context += draws.choices(range(1000, 9000), k=draws.randint(20, 140))
        body = {"input_ids": context, "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
        reply = httpx.post(f"{url}/generate", json=body, timeout=60, trust_env=False).json()
        real, own = (
            reply["meta_info"]["cached_tokens"],
            simulate(server.generate(context, reply["output_ids"])),
        )
        agreed, hits = agreed + (real == own), [hits[0] + real, hits[1] + own]
        context += reply["output_ids"]
    print(f"The model gave SGLang's hit in {agreed} of {count} requests: {hits[1]:,} tokens for {hits[0]:,}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("release", type=Path, help="a checkout of 55ec08d")
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"model, {', '.join(SWEEPS)}; by default all"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=6, help="of SmolLM2's 30")
    options = parser.parse_args()
    parts = options.parts or ["model", *SWEEPS]
    if unknown := set(parts) - {"model", *SWEEPS}:
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as model:
        save_model(model, options.layers)
        for cache in dict.fromkeys(ROOMY_CACHE if part == "fits" else TIGHT_CACHE for part in parts):
            with sglang(model, cache) as url:
                for part in (part for part in parts if (part == "fits") == (cache == ROOMY_CACHE)):
                    if part == "model":
                        check_cache_model(url)
                    else:
                        compare(url, options.release.resolve(), part, options.rounds)


if __name__ == "__main__":
    main()
