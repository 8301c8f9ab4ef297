"""What all trainers share: the record, outages and devices."""

import asyncio
import itertools
import json
import multiprocessing
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from rollgym import InputError, Task, ToolEnv, Trajectory, Unavailable, search_tool
from rollgym.policies.script import ScriptPolicy
from rollgym.rollout.faults import handling
from rollgym.trainers.outcome import statistics_of, step_metrics
from rollgym.trainers.player import Player
from tests.support import ROOT, read_run, trainer_settings

DICE = "tests.support.games:Dice"


class Served(ToolEnv):
    """Its service is out for a task whose prompt says so."""

    async def grade(self, answer):
        if self.task.prompt == "out":
            raise Unavailable("http://judge.test:80 refused the connection")
        return 1


@pytest.fixture
async def open_player():
    players = []

    async def opened(env=Served, tokenizer="bytes", **settings):
        config = trainer_settings(
            {"env": env, **({"record_share": 1} if "record" in settings else {}), **settings}
        )
        players.append(await Player(*config, ScriptPolicy(["<answer>a</answer>"]), tokenizer).open())
        return players[-1]

    yield opened
    for player in players:
        await player.close()


async def train(player, steps, split="train", prompt="fine"):
    for step in steps:
        episode = await player.play(Task(id=step, prompt=prompt, answer=1))
        await player.record(episode, step=step, group=f"{split}{step}", split=split)


def stages(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [f"{line['split'][0]}{line['step']}@{line['launch']}" for line in lines]


async def test_players_with_different_settings_share_one_record(open_player, tmp_path, cli, smol):
    record = str(tmp_path)
    players = [await open_player(env, record=record) for env in (Served, DICE, DICE, Served)]
    for player in players:
        await train(player, [1])
    assert stages(tmp_path / "trajectories.jsonl") == ["t1@1"] * 4
    stored = json.loads((tmp_path / "run.json").read_text())
    assert [entry["settings"]["env"] for entry in stored["other_settings"]] == [DICE]
    with pytest.raises(InputError, match="recorded with another tokenizer"):
        await open_player(tokenizer=smol, record=record)


async def test_a_run_of_the_command_line_is_not_recorded_into(open_player, tmp_path):
    shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "run")
    with pytest.raises(InputError, match="holds a run of `rollgym run`"):
        await open_player(record=str(tmp_path / "run"))


def train_and_die(record):
    async def main():
        config = trainer_settings({"env": Served, "record": record, "record_share": 1})
        player = await Player(*config, ScriptPolicy(["<answer>a</answer>"]), "bytes").open()
        for step in range(1, 5):
            await train(player, [step])
            await train(player, [step] * (step % 2 == 0), "validation")
        with Path(record, "trajectories.jsonl").open("a") as file:
            file.write('{"task_id": "torn')
        os._exit(0)

    asyncio.run(main())


async def test_a_resumed_trainer_sets_the_steps_that_it_replays_aside(open_player, tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=train_and_die, args=[str(tmp_path)])
    process.start()
    process.join()
    kept, aside = tmp_path / "trajectories.jsonl", tmp_path / "superseded.jsonl"
    first = await open_player(record=str(tmp_path))
    await train(first, [0], prompt="out")  # a failure's step may be unknown, so it replaces nothing
    await train(first, [2], "validation")
    assert stages(aside) == ["v2@1"]
    await train(first, [3])
    late_worker = await open_player(record=str(tmp_path))
    await train(late_worker, [3, 4])
    await train(first, [4], "validation")
    assert stages(kept) == ["t1@1", "t2@1", "t0@2", "v2@2", "t3@2", "t3@2", "t4@2", "v4@2"]
    assert stages(aside) == ["v2@1", "t3@1", "t4@1", "v4@1"]


async def test_a_replayed_step_is_set_aside_even_if_none_of_it_is_recorded(open_player, tmp_path):
    earlier = await open_player(record=str(tmp_path))
    await train(earlier, [1, 2])
    await earlier.close()
    await train(await open_player(record=str(tmp_path), record_share=0), [2])
    assert [episode["step"] for episode in read_run(tmp_path)] == [1]


def test_a_masked_episode_does_not_make_its_group_less_flat():
    graded = Trajectory(task_id="1", source="", sample=0, status="completed", reward=1.0)
    masked = replace(graded, reward=0.0, left_out=True)
    logged = step_metrics([statistics_of(episode, "group") for episode in (graded, graded, masked)])
    assert (logged["rollgym/flat_groups"], logged["rollgym/failed"]) == (1, 0)


async def test_a_trainer_can_be_resumed_within_its_process(open_player, tmp_path):
    await train(await open_player(record=str(tmp_path)), [1, 2])
    resumed = await open_player(record=str(tmp_path))
    await resumed.begin_launch()
    await train(resumed, [2])
    assert stages(tmp_path / "trajectories.jsonl") == ["t1@1", "t2@2"]


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(handling, "monotonic", lambda: now.seconds)
    return now


async def play_a_minute(player, clock, prompts, seconds_each):
    """Each prompt is also its task's source."""
    for number, prompt in enumerate(itertools.islice(itertools.cycle(prompts), int(60 / seconds_each))):
        clock.seconds += seconds_each
        await player.play(Task(id=number, source=prompt, prompt=prompt))


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize(("prompts", "seconds"), [(["out"], 4), (["out", "fine"], 2), (["out", "fine"], 0.1)])
async def test_a_lasting_outage_stops_training_however_small_the_steps(
    open_player, clock, prompts, seconds, retries
):
    with pytest.raises(Unavailable, match=r"tries failed.*: http://judge\.test:80"):
        await play_a_minute(await open_player(retries=retries), clock, prompts, seconds)
    assert clock.seconds < 40


async def test_an_outage_of_one_rare_route_stops_training(open_player, clock):
    prompts = ["out", *["fine"] * 19]
    await play_a_minute(await open_player(), clock, prompts, 0.4)  # in one environment, they are scattered
    routes = {"out": {"env": Served, "name": "judged"}, "fine": {"env": Served}}
    with pytest.raises(Unavailable, match=r"route 'judged': 12 of the last 12 tries failed, over 24 s: http"):
        await play_a_minute(await open_player("mix", options={"routes": routes}), clock, prompts, 0.4)


async def test_short_outages_one_bad_task_and_a_high_max_failures_do_not_stop_training(open_player, clock):
    player = await open_player()
    await play_a_minute(player, clock, ["out"] * 4 + ["fine"] * 146, 0.2)
    player = await open_player()
    for _ in range(8):
        clock.seconds += 10
        assert (await player.play(Task(id=1, prompt="out"))).status == "failed"
    await play_a_minute(await open_player(max_failures=1000), clock, ["out"], 2)


async def test_a_model_in_the_workers_process_needs_a_device(open_player, tmp_path):
    dense = ROOT / "tests/formats/1/dense"

    class Searching(Served):
        tools = (search_tool(dense),)

    for settings in (
        {"scorer": {"model": "hf:any"}},
        {"env": "search-r1", "options": {"retriever": dense}},
        {"env": Searching},
    ):
        with pytest.raises(InputError, match=r"onto a training GPU.*device"):
            await open_player(**settings)
    for settings in (
        {"scorer": {"model": "hf:any", "device": "nowhere"}},
        {"env": "search-r1", "options": {"retriever": dense, "retriever_device": "nowhere"}},
    ):
        with pytest.raises(InputError, match="cannot use the device 'nowhere'"):
            await open_player(**settings)
