"""The speed of `hf:` with the threads that it chooses, against fixed numbers of them.

python -m benchmarks.threads
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack, aclosing
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.figures import report
from benchmarks.stand_in import MODEL
from rollgym import Request, Sampling, TransformersPolicy
from rollgym.policies.hf.policy import load_model

SECONDS, ROUNDS = 1.5, 3


async def tokens_per_second(model, *, seeded=False):
    async with aclosing(TransformersPolicy(model)) as policy:
        ids = (await policy.start(None)).encode_prompt("1, 2, 3, 4, 5, 6, 7")
        request = Request(ids, 2000, Sampling(temperature=0), key="counting", seed_required=seeded)
        started = time.perf_counter()
        asyncio.get_running_loop().call_later(SECONDS, policy.abort, request.key)
        return len((await policy.generate(request)).ids) / (time.perf_counter() - started)


def with_fixed_threads(model, count):
    default = torch.get_num_threads()
    torch.set_num_threads(count)
    with patch.dict(os.environ, OMP_NUM_THREADS=str(count)):
        speed = asyncio.run(tokens_per_second(model))
    torch.set_num_threads(default)
    return speed


def compare(model, load):
    def speeds():
        fixed = [with_fixed_threads(model, count) for count in (1, torch.get_num_threads())]
        return fixed + [asyncio.run(tokens_per_second(model, seeded=seeded)) for seeded in (False, True)]

    one, every, chosen, seeded = map(median, zip(*(speeds() for _ in range(ROUNDS)), strict=True))
    print(f"  tokens a second: {one:.1f} on one thread, {every:.1f} on all, {chosen:.1f} as chosen")
    print(f"  with a seed: {seeded:.1f}")
    report(f"Chosen threads over the better fixed number, {load}", chosen / max(one, every), at_least=0.8)


def main():
    model = load_model(MODEL, "cpu")
    compare(model, "on the cores as they are")
    with ExitStack() as stack:
        for _ in range(torch.get_num_threads()):
            spinning = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinning.kill)
        compare(model, "on busy cores")


if __name__ == "__main__":
    main()
