"""20,000 episodes, with every kind of misbehaviour mixed in."""

import json
import random
import threading
from collections import Counter

import psutil
import pytest

from rollgym import Call, Engine, Faults, Limits, Task, tool
from rollgym.runs.runner import run_on_fast_loop, run_to_folder
from tests.support import read_run
from tests.support.misbehaving import Misbehaving, Steady, counts

pytestmark = pytest.mark.real
TASKS, SAMPLES = 5000, 4
PLACES = ("areset", "astep", "tool", "grade")
FAILING = [f"{how} in {where}" for how in ("raise", "exit", "outage", "cancelled") for where in PLACES]
FAILING += [f"hang in {where}" for where in ("areset", "astep", "grade")]
threads = Counter()


class Soaked(Misbehaving):
    @tool(concurrency=2, timeout=0.01)
    def dawdle(self, text: str) -> None:
        threads["now"] += 1
        threads["most"] = max(threads["most"], threads["now"])
        threading.Event().wait(0.03)
        threads["now"] -= 1

    tools = (Misbehaving.act, dawdle)

    async def misbehave(self, here):
        await super().misbehave(here)
        if (self.task.prompt, here) == ("dawdle", "grade"):
            await self.run_calls([Call("dawdle", {"text": ""})])


def questions():
    dice = random.Random(0)
    odd = [*FAILING * 10, *["huge", "dawdle"] * 20, "nap in grade", "nap in astep", "block in astep"]
    mixed = odd + ["fine"] * (TASKS - len(odd))
    dice.shuffle(mixed)
    return mixed


def test_every_episode_ends_once_and_nothing_is_left(smol, tmp_path):
    tasks = [Task(id=number, prompt=question) for number, question in enumerate(questions())]
    process, memory = psutil.Process(), {}

    def watch(summary, total):
        if summary.episodes in (5000, 20_000):
            memory[summary.episodes] = process.memory_info().rss / 2**20

    def engine():
        faults = Faults(on_error="skip", episode_seconds=3)
        return Engine(Steady(), Soaked, tokenizer=smol, faults=faults, limits=Limits(observation_tokens=50))

    # So that what the first run of all sets up for good is not counted.
    run_on_fast_loop(run_to_folder(engine(), [Task(id=0, prompt="huge")], 1, tmp_path / "first"))
    counts.clear()
    before = threading.active_count(), process.num_fds()
    run_on_fast_loop(run_to_folder(engine(), tasks, SAMPLES, tmp_path / "run", watch))
    threading.Event().wait(0.2)
    assert (threading.active_count(), process.num_fds()) == before

    episodes = read_run(tmp_path / "run")
    assert Counter((e["task_id"], e["sample"]) for e in episodes) == Counter(
        (task.id, sample) for task in tasks for sample in range(SAMPLES)
    )
    must_fail = {task.id for task in tasks if task.prompt in (*FAILING, "block in astep")}
    assert all(e["reward"] == (None if e["task_id"] in must_fail else 1) for e in episodes)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["finished"], summary["episodes"]) == (True, 20_000)
    assert (summary["failed"], summary["reward_mean"]) == (SAMPLES * len(must_fail), 1)
    assert counts["began"] == counts["ended"] == 20_000 and threads["most"] <= 2
    print(f"memory in MB: {memory}")
    assert memory[20_000] - memory[5000] < 30
