"""The scheduler in a simulation of 64 GPUs. docs/performance.md has the method.

python -m benchmarks.simulation [SETTING ...]

A setting is `scheduled`, `routed`, `default` or a fixed concurrency.
"""

import random
import sys
import zlib

from benchmarks.cache_loads import Load, play
from tests.support import SMOL
from tests.support.simulation import SimulatedPolicy, SimulatedServer, Speed, simulate

#: Each simulated token stands for so many, which keeps the run within a CPU's means.
SCALE = 32
SERVERS, CACHE = 16, 800_000 // SCALE
#: Estimates for a dense model of 32B on four H100s. A step reads the weights, and each running token's KV.
SPEED = Speed(prefill_token=SCALE / 20_000, step=SCALE * 0.010, step_per_token=SCALE**2 * 21e-9)
TURNS = tuple(random.Random(0).choices(range(10, 61), k=256))


def run(setting):
    """`routed` is eight engines that know nothing of each other, behind a router that hashes their keys."""
    clients = 8 if setting == "routed" else 1
    load = Load(
        turns=TURNS[: len(TURNS) // clients],
        group=8,
        clients=clients,
        prompt_words=3200 // SCALE,
        reply_tokens=256 // SCALE,
        result_words=1088 // SCALE,
        tool_seconds=(0.5, 20),
        max_turns=64,
    )
    servers = [SimulatedServer(CACHE, SPEED) for _ in range(SERVERS)]

    def route(request):
        return servers[zlib.crc32(request.key.encode()) % SERVERS]

    settings = {"schedule": "cache" if setting in ("scheduled", "routed") else "none"}
    if setting.isdecimal():
        settings["concurrency"] = int(setting)
    seconds, episodes = simulate(
        play(
            load,
            lambda: SimulatedPolicy(servers, route=route if setting == "routed" else None),
            tokenizer=SMOL,
            seed=0,
            **settings,
        )
    )
    turns = sum(len(episode.actions) for episode in episodes)
    prefilled = SCALE * sum(server.prefilled for server in servers)
    print(
        f"{setting}: {seconds:,.0f} s for {turns:,} turns, {prefilled / 1e6:,.0f} M tokens prefilled",
        flush=True,
    )


if __name__ == "__main__":
    for setting in sys.argv[1:] or ("scheduled", "routed", "default", "256", "320", "384", "512"):
        run(setting)
