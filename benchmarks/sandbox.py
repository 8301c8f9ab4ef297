"""What grading costs, as ratios within one run. docs/sandbox.md has the method.

python -m benchmarks.sandbox DATA_FOLDER [codescope] [humaneval] [overhead] [leaks]

The baselines run the data's programs without a sandbox, so give it only data that you trust.
"""

import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from statistics import median

from benchmarks.figures import report
from rollgym import make_env
from rollgym.core.text import last_block
from rollgym.data.rows import read_rows
from rollgym.envs.episode.written import grade_response
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox
from tests.support.leaks import churn

ROUNDS = 3
BUBBLEWRAP = ["bwrap", "--unshare-all", "--as-pid-1", "--ro-bind", "/", "/", "--dev", "/dev"]
# In a process of its own, since it forks: the less that is loaded, the faster it is.
HUMAN_EVAL = """
import json, resource, sys
from human_eval.execution import check_correctness
def cpu():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
rows, before = json.load(sys.stdin), cpu()
passed = sum(check_correctness(row, row["canonical_solution"], 6.0)["passed"] for row in rows)
print(cpu() - before, passed)
"""


def cpu():
    """Of this process and all its reaped descendants."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def timed(work):
    before = cpu()
    passed = work()
    return cpu() - before, passed


def rows_of(path):
    return [row.fields for row in read_rows(path)]


def compare(unit, count, graders):
    """The graders take turns, so that a slow minute falls on all of them."""
    rounds = [[grader() for grader in graders.values()] for _ in range(ROUNDS)]
    for name, results in zip(graders, zip(*rounds, strict=True), strict=True):
        costs = sorted(1000 * seconds / count for seconds, _ in results)
        passed = min(passed for _, passed in results)
        spread = f"{costs[0]:.2f} to {costs[-1]:.2f}"
        print(f"  {name}: {median(costs):.2f} ms a {unit} ({spread}), {passed}/{count} passed")
        yield median(costs)


async def grade(pairs, metric):
    """The whole of it: starting the sandbox, finding the code, running, comparing and closing."""
    async with make_env("code", reward="fraction").open(scoring=True) as pool:
        rewards = [await grade_response(pool.new(), task, response, 1) for task, response in pairs]
    return int(sum(reward.metrics[metric] for reward in rewards))


def fresh(wrapper, pairs):
    passed = 0
    with tempfile.TemporaryDirectory() as folder:
        # An empty environment, since installed packages' start-up hooks can triple Python's start.
        venv.create(folder, symlinks=True)
        command = [*wrapper, Path(folder, "bin/python"), "-I", program := Path(folder, "program.py")]
        for task, response in pairs:
            program.write_text(last_block(response))
            for case in task.answer.cases:
                done = subprocess.run(command, input=case.input, capture_output=True)
                passed += done.stdout.split() == case.expected.split()
    return passed


def codescope(data):
    tasks = {task.id: task for task in make_env("code").read_tasks(data / "tasks_codescope.jsonl.gz")}
    pairs = [(tasks[r["task_id"]], r["response"]) for r in rows_of(data / "responses_codescope.jsonl.gz")]
    graders = {
        "rollgym": lambda: timed(lambda: asyncio.run(grade(pairs, "tests_passed"))),
        "python -I": lambda: timed(lambda: fresh([], pairs)),
        "bubblewrap": lambda: timed(lambda: fresh(BUBBLEWRAP, pairs)),
    }
    ours, plain, wrapped = compare("test", sum(len(task.answer.cases) for task, _ in pairs), graders)
    report("CPU a CodeScope test, against python -I", ours / plain, at_most=0.5)
    report("CPU a CodeScope test, against bubblewrap", ours / wrapped, at_most=0.333)


def humaneval(data):
    path = data / "HumanEval.jsonl.gz"
    rows, tasks = rows_of(path), make_env("code").read_tasks(path)
    pairs = [(t, f"```python\n{r['canonical_solution']}```") for t, r in zip(tasks, rows, strict=True)]

    def package():
        seconds, passed = subprocess.check_output(
            [sys.executable, "-c", HUMAN_EVAL], input=json.dumps(rows), text=True
        ).split()
        return float(seconds), int(passed)

    graders = {"rollgym": lambda: timed(lambda: asyncio.run(grade(pairs, "accepted"))), "human-eval": package}
    ours, theirs = compare("program", len(rows), graders)
    report("CPU a HumanEval program, against human-eval", ours / theirs, at_most=0.5)


def overhead(_, count=2000):
    async def echo():
        program = Program("print(input())")
        async with Sandbox() as sandbox:
            return sum([(await sandbox.run(program, b"1\n", Caps())).stdout == b"1\n" for _ in range(count)])

    [cost] = compare("test", count, {"one-line program": lambda: timed(lambda: asyncio.run(echo()))})
    report("overhead a test, in ms", cost, at_most=2)


def leaks(_):
    statuses, kills, left = asyncio.run(churn(10_000, timeouts=200, kills=5))
    print(f"{statuses.total()} executions {dict(statuses)}, {kills} servers killed. Left: {left}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (codescope, humaneval, overhead, leaks)}
    if len(sys.argv) < 2 or set(sys.argv[2:]) - parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
