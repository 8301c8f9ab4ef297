"""The scheduler in a simulation of 64 GPUs. docs/performance.md has the method.

python -m benchmarks.simulation [SETTING ...]

A setting is `scheduled`, `routed`, `shared`, `default` or a fixed concurrency.
"""

import random
import sys
from functools import cache

from benchmarks.cache_loads import Load, play
from tests.support import SMOL
from tests.support.simulation import SimulatedPolicy, SimulatedServer, Speed, simulate

#: Each simulated token stands for so many, which keeps the run within a CPU's means.
SCALE = 32
SERVERS, CACHE = 16, 800_000 // SCALE
#: Estimates for a dense model of 32B on four H100s. A step reads the weights, and each running token's KV.
SPEED = Speed(prefill_token=SCALE / 20_000, step=SCALE * 0.010, step_per_token=SCALE**2 * 21e-9)
#: Those of 32 tasks, which come eight times.
TURNS = tuple(random.Random(0).sample(range(10, 61), k=32))


def run(setting):
    """`routed` is behind a router that picks each key's server at random. `shared` is eight such engines."""
    clients, is_routed = 8 if setting == "shared" else 1, setting in ("routed", "shared")
    load = Load(
        turns=TURNS * (8 // clients),
        group=8,
        clients=clients,
        prompt_words=3200 // SCALE,
        reply_tokens=256 // SCALE,
        result_words=1088 // SCALE,
        tool_seconds=(0.5, 20),
        max_turns=64,
    )
    servers = [SimulatedServer(CACHE, SPEED) for _ in range(SERVERS)]

    draws = random.Random(0)
    route = cache(lambda key: draws.choice(servers))
    settings = {"schedule": "cache" if setting == "scheduled" or is_routed else "none"}
    if setting.isdecimal():
        settings["concurrency"] = int(setting)
    seconds, episodes = simulate(
        play(
            load,
            lambda: SimulatedPolicy(servers, route=route if is_routed else None),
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
    for setting in sys.argv[1:] or ("scheduled", "routed", "shared", "default", "256", "320", "384"):
        run(setting)
