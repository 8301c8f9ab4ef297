"""Model-written task folders, and ways to play them."""

import subprocess

from rollgym import Limits, make_env
from rollgym.envs.episode.loop import play
from rollgym.envs.episode.session import Session
from rollgym.envs.episode.written import WrittenContext

BASE = "localhost/rollgym-test-base"
FROM_BASE = ("--from", BASE)
PAY = "echo 1 > /logs/verifier/reward.txt"
SOLVE = "echo 42 > /app/answer"
WRITER = f"setsid nohup sh -c 'while :; do {PAY}; done' &> /dev/null &"
PYTEST = {
    "tests/test_answer.py": "def test_answer():\n    assert open('/app/answer').read() == '42\\n'\n",
}


def script(check):
    return f"#!/bin/bash\nif {check}; then {PAY}; else echo 0 > /logs/verifier/reward.txt; fi\n"


def write_task(folder, check="grep -qx 42 /app/answer", *, toml="", docker="", files=None, solve=SOLVE):
    """`toml` goes on in [environment], and `docker` after the Dockerfile's first lines."""
    contents = {
        "instruction.md": "Write 42 to /app/answer.\n",
        "task.toml": f'[environment]\nnetwork_mode = "no-network"\nmemory_mb = 256\n{toml}\n',
        "environment/Dockerfile": f"FROM {BASE}\nWORKDIR /app\n{docker}\n",
        "tests/test.sh": script(check),
        "solution/solve.sh": solve and f"#!/bin/bash\n{solve}\n",
    } | (files or {})
    for name, content in contents.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def turns_of(commands):
    return [each if each.startswith("<edit>") else f"<shell>{each}</shell>" for each in commands]


async def play_in(pool, task, *commands):
    """The graded episode, and what each command showed."""
    context = WrittenContext([*turns_of(commands), "Done."])
    graded = await play(Session(pool.new(), task, seed=0, limits=Limits()), context)
    results = [
        each.text.strip().removeprefix("<result>").removesuffix("</result>") for each in context.observations
    ]
    return graded, results[1:]


async def play_task(folder, *commands, seconds=None, **options):
    spec = make_env("terminal", **options)
    [task] = spec.read_tasks(folder)
    async with spec.open(limits=Limits(tool_seconds=seconds)) as pool:
        return await play_in(pool, task, *commands)


async def reward_of(folder, *commands, **options):
    return (await play_task(folder, *commands, **options))[0].reward


def podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, text=True).stdout.split()


def left_behind():
    """Containers, also those of builds, and snapshots and volumes."""
    snapshots = podman("images", "--quiet", "--filter", "label=rollgym")
    return {*podman("ps", "--all", "--external", "--quiet"), *snapshots, *podman("volume", "ls", "--quiet")}
