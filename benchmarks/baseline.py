"""This checkout's CPU time over another's, in one run. docs/performance.md has the method.

python -m benchmarks.baseline CHECKOUT [--rounds 6]
"""

import argparse
import asyncio
import compileall
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks import engine, gateway
from benchmarks.figures import report
from benchmarks.stand_in import TURNS
from rollgym.net import raise_file_limit


async def compare(what, cost, baseline, rounds):
    """The two run at once on one core, so that a change in the machine's speed meets both alike."""
    cores, ratios = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    for number in range(rounds):
        order = (engine.ROOT, baseline) if number % 2 else (baseline, engine.ROOT)
        costs = dict(zip(order, await asyncio.gather(*map(cost, order)), strict=True))
        ratios.append(costs[engine.ROOT] / costs[baseline])
    os.sched_setaffinity(0, cores)
    report(
        f"{what} over the baseline's ({min(ratios):.2f} to {max(ratios):.2f})", median(ratios), at_most=1.05
    )


def playing(url, *sizes):
    async def cost(checkout):
        command = [sys.executable, "-m", "benchmarks.clients", "rollgym", url, *map(str, sizes)]
        client = await asyncio.create_subprocess_exec(*command, cwd=checkout, stdout=subprocess.PIPE)
        return json.loads((await client.communicate())[0])["cpu_ms"]

    return cost


async def main(baseline, rounds):
    raise_file_limit()
    for checkout in (engine.ROOT, baseline):
        compileall.compile_dir(checkout / "rollgym", quiet=1)
    with engine.stand_in() as url:
        await compare("CPU a turn", playing(url, 512, 512, TURNS), baseline, rounds)
    with engine.stand_in("--turns", "200", "--latency", "0.02", "--passage-tokens", "181") as url:
        await compare("CPU a turn in 200 turns", playing(url, 16, 16, 200), baseline, rounds)
    async with gateway.serving_traffic() as (traffic, url):

        def request(checkout):
            return gateway.measure(traffic, url, "rollgym", 64, checkout=checkout)

        await compare("CPU a request to the gateway", request, baseline, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    asyncio.run(main(options.checkout.resolve(), options.rounds))
