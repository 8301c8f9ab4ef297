"""Run by `make test-ray-containers`, as root and in a network of its own."""

import pytest

from rollgym import Engine, RayEngine, ScriptPolicy, make_env
from tests.support.network import loopback_only
from tests.support.task_folders import SOLVE, left_behind, turns_of, write_task

pytestmark = pytest.mark.skipif(not loopback_only(), reason="run make test-ray-containers")


async def test_workers_play_task_folders_and_leave_nothing(tmp_path, base_image):
    write_task(tmp_path / "easy")
    write_task(tmp_path / "hard", "false")
    env, before = make_env("terminal"), left_behind()
    engine = Engine(ScriptPolicy([*turns_of([SOLVE]), "Done."]), env)
    async with RayEngine(engine, "local", workers=2) as workers:
        episodes = [episode async for episode in workers.stream(env.read_tasks(tmp_path), n=3)]
    assert sorted((each.task_id, each.reward) for each in episodes) == [("easy", 1)] * 3 + [("hard", 0)] * 3
    assert left_behind() <= before
