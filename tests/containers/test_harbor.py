"""Against Harbor itself, which needs Python 3.12."""

import asyncio

import pytest

pytest.importorskip("harbor")

from benchmarks.harbor_parity import compare
from rollgym import InputError, Unavailable, make_env
from tests.support import ROOT, harbor_trials
from tests.support.task_folders import (
    FROM_BASE,
    PYTEST,
    SOLVE,
    WRITER,
    play_task,
    podman,
    reward_of,
    write_task,
)

pytestmark = [pytest.mark.containers, pytest.mark.usefixtures("nothing_is_left")]
PROVIDER = "tests.support.harbor_trials:Podman"


async def test_the_example_tasks_earn_what_harbor_gives_them():
    results = [each async for each in compare(ROOT / "examples/terminal/tasks", FROM_BASE)]
    assert len(results) == 6
    for name, agent, ours, harbors in results:
        assert ours == harbors and set(ours.values()) == {agent == "oracle"}, name


async def test_a_provider_plays_a_task(tmp_path, monkeypatch):
    monkeypatch.setenv("UNNAMED", "private")
    # The large file does not fit in a command.
    files = {**PYTEST, "tests/data": bytes(range(256)) * 400}
    toml = '[environment.env]\nA = "${ABSENT:-${UNNAMED}}"'
    task = write_task(
        tmp_path, "pytest /tests && [ $(wc -c < /tests/data) = 102400 ]", toml=toml, files=files
    )
    edit = '<edit>{"path": "answer", "new": "42\\n"}</edit>'
    graded, shown = await play_task(task, "cd /tmp; X=1", "echo $PWD $X $A; cd /app", edit, engine=PROVIDER)
    assert (graded.reward.value, shown[1]) == (1, "/tmp 1 ${UNNAMED}\n[exit status 0]")
    assert (await reward_of(task, WRITER, engine=PROVIDER)).value == 0


async def test_a_lost_container_is_the_agents_only_if_its_commands_lose_another(tmp_path):
    task = write_task(tmp_path)
    graded, _ = await play_task(task, SOLVE, "rm /bin/bash", "true", engine=PROVIDER)
    assert (graded.ending.status, graded.reward.value) == ("truncated", 0)
    playing = asyncio.create_task(reward_of(task, "touch /now; sleep 3", engine=PROVIDER))
    names = []
    while not (playing.done() or any(podman("exec", name, "ls", "/now") for name in names)):
        await asyncio.sleep(0.2)
        names = podman("ps", "--quiet", "--filter", "name=harbor-")
    await harbor_trials.podman("kill", *names)
    with pytest.raises(Unavailable, match="stopped from outside"):
        await playing


@pytest.mark.parametrize(
    ("engine", "cause"), [("daytonna", "Did you mean daytona"), ("daytona", "daytona does not work here")]
)
async def test_a_provider_that_cannot_work_is_refused_at_the_start(engine, cause, monkeypatch):
    monkeypatch.delenv("DAYTONA_API_KEY", raising=False)
    with pytest.raises(InputError, match=cause):
        async with make_env("terminal", engine=engine).open():
            pass
