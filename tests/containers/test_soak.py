"""Many episodes, of which most go wrong in some way."""

import asyncio
import os
import random
from collections import Counter

import pytest

from rollgym import Engine, Limits, ScriptPolicy, Terminal, make_env
from tests.support import write_rows
from tests.support.leaks import descendants
from tests.support.task_folders import SOLVE, WRITER, turns_of, write_task

pytestmark = [pytest.mark.containers, pytest.mark.usefixtures("nothing_is_left")]
FORKS = "python3 -c 'import os, time\nwhile os.fork(): pass\ntime.sleep(99)' &> /dev/null"
#: A multiple of 40.
EPISODES = int(os.environ.get("ROLLGYM_TEST_EPISODES", 200))
#: For each kind of episode: how many of 200, its commands, and how it must end.
KINDS = {
    "solved": (40, [SOLVE], ("completed", 1, None)),
    "idle": (20, [], ("completed", 0, None)),
    "cancelled": (50, ["sleep 1", WRITER, SOLVE], None),
    "slow-command": (20, ["sleep 99", SOLVE], ("completed", 1, None)),
    "out-of-time": (15, ["sleep 99", SOLVE], ("truncated", 0, None)),
    "hung-tests": (10, ["mkfifo /app/answer"], ("completed", 0, None)),
    "forks": (10, [SOLVE, FORKS], ("completed", 1, None)),
    "writer": (10, [WRITER.replace("; done", "; sleep 0.05; done")], ("completed", 0, None)),
    "killed": (25, ["sleep 2", SOLVE], ("failed", None, "service")),
}
SETTINGS = {"out-of-time": "[agent]\ntimeout_sec = 2", "hung-tests": "[verifier]\ntimeout_sec = 3"}


class Killing(Terminal):
    async def astep(self, action):
        if self.task.id != "killed" or self.call_counts[0]:
            return await super().astep(action)
        killer = await asyncio.create_subprocess_exec(
            "podman", "kill", self.trial.container.name, stdout=asyncio.subprocess.DEVNULL
        )
        return (await asyncio.gather(killer.wait(), super().astep(action), return_exceptions=False))[1]


async def test_each_has_the_right_blame_and_nothing_is_left(tmp_path):
    for kind in KINDS:
        write_task(tmp_path / "set" / kind, toml=SETTINGS.get(kind, ""))
    rows = [
        {"task_id": kind, "response": [*turns_of(commands), "Done."]}
        for kind, (_, commands, _) in KINDS.items()
    ]
    env, draw = make_env(Killing, max_containers=4, memory_mb=2048), random.Random(0)
    tasks = [
        task for task in env.read_tasks(tmp_path / "set") for _ in range(KINDS[task.id][0] * EPISODES // 200)
    ]
    draw.shuffle(tasks)
    processes, at_once, endings = descendants(os.getpid()), asyncio.Semaphore(5), Counter()

    async def play(engine, task, sample, cancel_after):
        async with at_once:
            playing = asyncio.create_task(engine.run(task, sample=sample))
            if task.id == "cancelled":
                await asyncio.wait([playing], timeout=cancel_after)
                playing.cancel()
                await asyncio.wait([playing])
                assert playing.cancelled() or playing.result().reward == 1
                endings[task.id, None] += 1
            else:
                episode = await playing
                endings[task.id, (episode.status, episode.reward, episode.fault)] += 1

    policy = ScriptPolicy(write_rows(tmp_path / "script.jsonl", rows))
    async with Engine(policy, env, limits=Limits(tool_seconds=4)) as engine:
        await asyncio.gather(*(play(engine, task, n, draw.uniform(0, 6)) for n, task in enumerate(tasks)))
    assert endings == {(kind, ending): count * EPISODES // 200 for kind, (count, _, ending) in KINDS.items()}
    assert endings.total() == EPISODES and descendants(os.getpid()) == processes
