"""A group's samples must play the same problem, or their rewards cannot be compared."""

from functools import partial

import pytest

from rollgym import Engine, Limits, Observation, Reward, Sampling, Task, Trajectory, Turn
from tests.support import TASK, read_run, search_env, write_rows
from tests.support.games import Secret, game_of
from tests.support.replay import Abort, Replay, play

TASKS = [Task(id=name, prompt="q") for name in "ab"]


@pytest.mark.parametrize("seed", [None, 3])
async def test_a_group_shares_its_game_and_each_sample_has_its_own_sampling_seed(smol, seed):
    async with Engine(policy := Replay(*"x" * 18), Secret, tokenizer=smol, seed=seed) as engine:
        first, again = [{game_of(e.metrics) for e in await engine.group(TASK, 6)} for _ in range(2)]
        streamed = {(e.task_id, game_of(e.metrics)) async for e in engine.stream(TASKS, 3)}
    assert len(first) == len(again) == 1 and first != again
    assert len(streamed) == len({game for _, game in streamed}) == 2
    assert len({request.seed for request in policy.requests[:6]}) == 6
    assert {request.seed_required for request in policy.requests} == {seed is not None}


async def draws_of(smol, *epochs):
    """For each epoch on one seeded engine, its games and its requests' seeds."""
    drawn = []
    async with Engine(policy := Replay(*"x" * 12), Secret, tokenizer=smol, seed=0) as engine:
        for epoch in epochs:
            before = len(policy.requests)
            games = {game_of(episode.metrics) for episode in await epoch(engine)}
            drawn.append((games, {request.seed for request in policy.requests[before:]}))
    return drawn


async def grouped(engine, **seeds):
    return await engine.group(TASK, 2, **seeds)


async def streamed(engine, **seeds):
    return [episode async for episode in engine.stream([TASK], 2, **seeds)]


async def singly(engine, **seeds):
    return [await engine.run(TASK, sample=sample, **seeds) for sample in range(2)]


@pytest.mark.parametrize("epoch", [grouped, streamed, singly])
async def test_a_seeded_engine_draws_anew_in_each_epoch_and_repeats_as_a_whole(smol, epoch):
    steps = [partial(epoch, group_seed=step) for step in (1, 2, 1)]
    drawn = await draws_of(smol, epoch, epoch, *steps)
    assert drawn == await draws_of(smol, grouped, grouped, *steps) and drawn[2] == drawn[4]
    assert [len(games) for games, _ in drawn] == [1] * 5
    assert len(set().union(*(games for games, _ in drawn))) == 4
    assert len(set().union(*(seeds for _, seeds in drawn))) == 8


async def test_samples_that_are_made_up_get_their_groups_game(smol):
    async with Engine(Replay("x", "x", "x", Abort([]), "x", "x"), Secret, tokenizer=smol, seed=0) as engine:
        first = await streamed(engine)
        made_up = [e async for e in engine.stream([TASK], 2, skip={(*TASK.key, 0)})]
        aborted, *again = [await engine.run(TASKS[0], sample=sample) for sample in (0, 0, 1)]
    assert len({episode.env_seed for episode in first + made_up}) == 1
    assert aborted.status == "aborted" and again[0].env_seed == again[1].env_seed


async def test_episodes_played_singly_share_a_game_by_their_group_seed(smol):
    async with Engine(Replay(*"x" * 4), Secret, tokenizer=smol) as engine:
        games = [
            game_of((await engine.run(TASK, sample=n, seed=n, group_seed=n // 2)).metrics) for n in range(4)
        ]
    assert games[0] == games[1] != games[2] == games[3]


async def test_an_episode_that_starts_over_after_an_abort_keeps_its_game(smol):
    aborted, _ = await play(smol, Abort(["x"]), env=Secret)
    assert (aborted.status, aborted.checkpoint) == ("aborted", None)
    resumed, _ = await play(smol, "x", env=Secret, resume=Trajectory.from_json(aborted.to_json()))
    assert resumed.metrics["seed"] == aborted.env_seed == resumed.env_seed


async def test_a_restored_episode_goes_on_with_its_generator_where_it_was(smol):
    class Dice(Secret):
        async def astep(self, action):
            return None if action.last else Observation(f" {self.np_random.integers(10**9)} ", Turn())

        async def agrade(self, actions):
            return Reward(0)

        def snapshot(self):
            return []

        async def arestore(self, task, state):
            pass

    settings = {"env": Dice, "seed": 0, "limits": Limits(turns=3)}
    whole, _ = await play(smol, "a", "b", "c", **settings)
    aborted, _ = await play(smol, "a", Abort([]), **settings)
    resumed, _ = await play(smol, "b", "c", **settings, resume=Trajectory.from_json(aborted.to_json()))
    assert resumed.response_ids == whole.response_ids


def test_a_resumed_run_without_a_seed_gives_the_missing_samples_the_same_game(cli, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "q"}] * 2)
    script = write_rows(tmp_path / "script.jsonl", [{"response": "x"}])

    def games(out):
        command = ["run", "tests.support.games:Secret", "--tasks", tasks, "--policy", f"script:{script}"]
        assert cli(*command, "-n", 3, "--out", tmp_path / out)[0] == 0
        return {(e["task_id"], game_of(e["metrics"])) for e in read_run(tmp_path / out)}

    before = games("run")
    write_rows(tmp_path / "run/trajectories.jsonl", read_run(tmp_path / "run")[:1])
    assert len(before) == 2 and games("run") == before and games("other").isdisjoint(before)


async def test_one_episode_can_have_its_own_sampling_limits_and_key(smol):
    policy = Replay(*["<search>Lake Orrin</search>"] * 4)
    settings = {"limits": Limits(turns=2, tokens=2000), "sampling": Sampling(temperature=0.5)}
    async with Engine(policy, search_env(), tokenizer=smol, **settings) as engine:
        own = await engine.run(
            TASK, sampling=Sampling(top_p=0.9), limits=Limits(observation_tokens=20), key="mine"
        )
        usual = await engine.run(TASK)
    first, *_, last = policy.requests
    assert (first.sampling, first.key, first.max_tokens) == (
        Sampling(temperature=0.5, top_p=0.9),
        "mine",
        2000,
    )
    assert (last.sampling.top_p, own.reason) == (1, "turns")
    assert len(own.segments[1].ids) <= 20 < len(usual.segments[1].ids)
