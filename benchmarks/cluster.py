"""A CPU-bound environment on one Ray worker and on two, each on its own node. Run by `make benchmark-ray`."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from ray.cluster_utils import Cluster

from benchmarks.figures import report
from rollgym import Engine, RayEngine, Task, ToolEnv
from tests.support.network import loopback_only

TASKS, GROUP, ROUNDS = 150, 4, 3


class Busy(ToolEnv):
    async def grade(self, answer):
        return float(sum(n * n for n in range(600_000)) > 0)


async def rate(address, script, workers):
    """Episodes a second, once every worker is ready."""
    async with RayEngine(Engine(f"script:{script}", Busy, concurrency=8), address, workers=workers) as engine:
        while engine.cluster.ready_workers < workers:
            await asyncio.sleep(0.1)
        started = time.perf_counter()
        count = len([e async for e in engine.stream((Task(id=n, prompt="?") for n in range(TASKS)), GROUP)])
        return count / (time.perf_counter() - started)


if __name__ == "__main__":
    if not loopback_only():
        sys.exit(__doc__)
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "script.jsonl")).write_text('{"response": "yes"}')
            rounds = [[asyncio.run(rate(cluster.address, script, n)) for n in (1, 2)] for _ in range(ROUNDS)]
    finally:
        cluster.shutdown()
    for one, two in rounds:
        print(f"  {one:.1f} episodes a second on one worker, {two:.1f} on two")
    report("two workers against one", median(two / one for one, two in rounds), at_least=1.6)
