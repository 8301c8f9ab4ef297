import asyncio

import pytest

from rollgym import Engine, Limits, Run, make_env
from tests.real.forced import Forced
from tests.support import SMOL
from tests.support.task_folders import SOLVE, turns_of, write_task

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("base_image")]


async def test_episodes_in_a_container_pass_the_audit(sglang, smol, tmp_path, cli):
    """The server is made to call the shell twice, and then samples freely."""
    env = make_env("terminal")
    policy = Forced(sglang.url, smol, [f"{turn}junk" for turn in turns_of(["ls /", SOLVE])])
    engine = Engine(policy, env, limits=Limits(turns=3, turn_tokens=40))
    await Run.play(engine, env.read_tasks(write_task(tmp_path / "task")), tmp_path / "run")
    [episode] = Run(tmp_path / "run").trajectories()
    assert episode.reward == 1 and "usr" in episode.segments[1].text and len(episode.segments) == 5
    status, out, err = await asyncio.to_thread(cli, "audit", tmp_path / "run", "--model", SMOL)
    assert not status, out + err
