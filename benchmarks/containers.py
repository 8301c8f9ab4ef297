"""What containers cost, beside Harbor's own trial on the same podman. docs/terminal.md has the method.

make benchmark-containers
"""

import asyncio
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.support.harbor_trials import harbors_rewards, podman

# isort: split
from harbor.agents.nop import NopAgent

from benchmarks.figures import report
from rollgym import ContainerSpec, Engine, ScriptPolicy, make_env
from rollgym.runs.runner import run_on_fast_loop
from rollgym.sandboxes.engines import open_engine
from rollgym.sandboxes.shell import Shell
from tests.support.task_folders import BASE, PYTEST, SOLVE, turns_of, write_task

ROUNDS = 5
COMMANDS = [*(f"ls /etc > listing{number}" for number in range(19)), SOLVE]


class Scripted(NopAgent):
    async def run(self, instruction, environment, context):
        for command in COMMANDS:
            await environment.exec(command)


async def timed(work):
    started = time.perf_counter()
    result = await work
    return time.perf_counter() - started, result


async def one_command():
    async with open_engine("podman") as engine:
        container = await engine.start(ContainerSpec(image=BASE))
        shell, pairs = Shell(container, None), []
        for _ in range(50):
            ours, _ = await timed(shell.run("ls /etc", 10))
            theirs, _ = await timed(podman("exec", container.name, "bash", "-c", "ls /etc"))
            pairs.append((ours, theirs))
        await shell.aclose()
    ours, theirs = map(median, zip(*pairs, strict=True))
    print(f"a command: {1000 * ours:.1f} ms, and {1000 * theirs:.0f} ms through podman exec")
    report("a command, over one podman exec", ours / theirs, at_most=0.1)


async def one_episode(engine, task, folder):
    """The two take turns, after a round that builds the images."""
    pairs = []
    for _ in range(ROUNDS + 1):
        ours, episode = await timed(engine.run(task))
        theirs, rewards = await timed(harbors_rewards(folder, "benchmarks.containers:Scripted"))
        assert episode.reward == 1 and rewards == {"reward": 1}, (episode.reward, rewards)
        pairs.append((ours, theirs))
    ours, theirs = map(median, zip(*pairs[1:], strict=True))
    print(f"an episode of {len(COMMANDS)} commands: {ours:.2f} s, and {theirs:.2f} s in Harbor")
    report("an episode, over Harbor's", ours / theirs, at_most=0.5)


async def many_episodes(engine, task):
    """A timer is late by as much as the loop was blocked, or was given no core. Its CPU time tells which."""
    playing = asyncio.gather(*(engine.run(task, sample=sample) for sample in range(32)))
    started, gaps, work = time.perf_counter(), [], []
    while not playing.done():
        before = time.thread_time()
        gaps.append((await timed(asyncio.sleep(0.005)))[0] - 0.005)
        work.append(time.thread_time() - before)
    assert [episode.reward for episode in playing.result()] == [1] * 32
    gaps.sort()
    print(
        f"32 episodes at once: {time.perf_counter() - started:.0f} s. A 5 ms timer was late by "
        f"{1000 * gaps[len(gaps) * 99 // 100]:.0f} ms at the 99th percentile, "
        f"and at most {1000 * gaps[-1]:.0f} ms"
    )
    report("the most CPU time between two ticks of the loop, in seconds", max(work), at_most=0.1)


async def main():
    await one_command()
    with TemporaryDirectory() as scratch:
        folder = write_task(Path(scratch, "task"), "pytest /tests/test_answer.py", files=PYTEST)
        env = make_env("terminal", engine="podman", max_containers=32)
        [task] = env.read_tasks(folder)
        async with Engine(ScriptPolicy([*turns_of(COMMANDS), "Done."]), env) as engine:
            await one_episode(engine, task, folder)
            await many_episodes(engine, task)


if __name__ == "__main__":
    run_on_fast_loop(main())
