import json

import pytest

from rollgym import Engine, InputError, Run, ScriptPolicy, Task, TrainingRecord
from tests.trainers.scenes import Scripted

TASKS = [Task(id=str(n), prompt="Play.", answer="1 0 fail") for n in range(2)]


async def train(folder, steps, **given):
    async with Engine(ScriptPolicy(["a", "b", "c"]), Scripted) as engine:
        with TrainingRecord(engine, folder) as record:
            for step in steps:
                record.add([one async for one in engine.stream([*TASKS, TASKS[0]], 3)], step=step, **given)


async def test_a_loops_own_record_is_reported_audited_and_replaced_from_a_checkpoint(tmp_path, cli):
    await train(tmp_path, range(3))
    await train(tmp_path, [1])
    await train(tmp_path, [1], split="validation")
    episodes = list(Run(tmp_path).trajectories())
    assert {(one.split, one.step, one.launch) for one in episodes} == {
        ("train", 0, 1),
        ("train", 1, 2),
        ("validation", 1, 3),
    }
    assert (len(episodes), len({one.group for one in episodes})) == (27, 9)
    [report] = json.loads(cli("report", tmp_path, "--json")[1])["runs"]
    assert report["last_steps"] and not cli("audit", tmp_path)[0]


async def test_it_holds_the_rewards_that_the_loop_trained_on(tmp_path):
    async with Engine(ScriptPolicy(["a", "b", "c"]), Scripted) as engine:
        group = await engine.group(TASKS[0], 3)
        with TrainingRecord(engine, tmp_path) as record:
            record.add(group, step=0, rewards=[5, None, 0])
            for wrong in (
                {"rewards": [1]},
                {"rewards": [float("nan")] * 3},
                {"split": "test"},
                {"step": 0.5},
            ):
                with pytest.raises(InputError):
                    record.add(group, **{"step": 1} | wrong)
    kept = [(one.reward, one.left_out, one.metrics.get("env_reward")) for one in Run(tmp_path).trajectories()]
    assert kept == [(5, False, 1), (0, True, 0), (None, False, None)]
