"""This checkout's CPU time over another's, in one run. docs/performance.md has the method.

python -m benchmarks.baseline CHECKOUT [--rounds 15]
"""

import argparse
import asyncio
import compileall
from pathlib import Path
from statistics import median, quantiles

from benchmarks import engine, gateway
from benchmarks.figures import report
from rollgym.net import raise_file_limit


async def compare(what, cost, baseline, rounds):
    """The two take turns at going first, and each round gives a ratio, since the machine's speed drifts."""
    ratios = []
    for number in range(rounds):
        order = (engine.ROOT, baseline) if number % 2 else (baseline, engine.ROOT)
        costs = {checkout: await cost(checkout) for checkout in order}
        ratios.append(costs[engine.ROOT] / costs[baseline])
    low, _, high = quantiles(ratios)
    report(f"{what} over the baseline's (quartiles {low:.2f} and {high:.2f})", median(ratios), at_most=1.05)


def playing(url, *sizes):
    async def cost(checkout):
        return engine.measure("rollgym", url, *sizes, checkout=checkout)["cpu_ms"]

    return cost


async def main(baseline, rounds):
    raise_file_limit()
    for checkout in (engine.ROOT, baseline):
        compileall.compile_dir(checkout / "rollgym", quiet=1)
    with engine.stand_in() as url:
        await compare("CPU a turn", playing(url, 512, 512), baseline, rounds)
    with engine.stand_in("--turns", "200", "--latency", "0.02", "--passage-tokens", "181") as url:
        await compare("CPU a turn in 200 turns", playing(url, 16, 16, 200), baseline, rounds)
    async with gateway.serving_traffic() as (traffic, url):

        def request(checkout):
            return gateway.measure(traffic, url, "rollgym", 64, checkout=checkout)

        await compare("CPU a request to the gateway", request, baseline, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    asyncio.run(main(options.checkout.resolve(), options.rounds))
