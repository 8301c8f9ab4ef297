"""Our rewards beside those of Harbor's own trial, for doing nothing and for each task's solution.

python -m benchmarks.harbor_parity TASKS [BUILD_FLAG...]

It builds the tasks' Dockerfiles, so read them first. They are played with no network.
"""

import asyncio
import sys
from pathlib import Path

from rollgym import Limits, RollgymError, make_env
from rollgym.core.task import FOLDER
from rollgym.envs.episode.session import Session
from rollgym.envs.terminal.env import OWN_METRICS
from tests.support.harbor_trials import harbors_rewards


async def our_rewards(pool, task, agent):
    env = pool.new()
    session = Session(env, task, seed=0, limits=Limits())

    async def episode():
        await session.begin()
        if agent == "oracle":
            await env.trial.solve()
        return await session.grade()

    try:
        reward = await session.run(episode)
    except RollgymError as error:
        return str(error)
    return {name: value for name, value in reward.metrics.items() if name not in OWN_METRICS} or {
        "reward": reward.value
    }


async def compare(tasks, build_args):
    """For each task and agent: ours, and Harbor's."""
    spec = make_env("terminal", network="none", skip_unsupported=True, build_args=build_args)
    async with spec.open() as pool:
        for task in spec.read_tasks(tasks):
            folder = Path(task.extra[FOLDER])
            for agent in ("nop", "oracle") if (folder / "solution/solve.sh").exists() else ("nop",):
                ours = await our_rewards(pool, task, agent)
                yield task.id, agent, ours, await harbors_rewards(folder, agent, build_args)


async def main(tasks, *build_args):
    agreed = []
    async for name, agent, ours, harbors in compare(tasks, build_args):
        agreed.append(ours == harbors)
        print(f"{name} {agent}: {ours}", "" if agreed[-1] else f"DIFFERS from Harbor's {harbors}", flush=True)
    print(f"{sum(agreed)} of {len(agreed)} agree")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
