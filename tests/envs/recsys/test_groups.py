"""Groups of distinct items after one shared thought, on a real model in this process."""

import asyncio
import json
from collections import Counter
from itertools import permutations
from math import log2, prod

import numpy as np
import pytest
from msgspec.structs import replace

from rollgym import (
    Engine,
    Faults,
    InputError,
    Limits,
    Sampling,
    TransformersPolicy,
    Unavailable,
    make_env,
    tool,
)
from rollgym.core.choices import Trie
from rollgym.envs.recsys.env import RecSys
from rollgym.envs.recsys.reward import rank_aware_reward
from rollgym.policies.policy import Generation, Lookahead, Request
from rollgym.rollout.context.decoders import sample_without_replacement
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.player import Player
from tests.support import read_run, trainer_settings, write_rows
from tests.support.models import random_model
from tests.support.recsys import CODES, brute_force, onerec_row, sid

TASK = RecSys.task_from_row(onerec_row(), 0)
SIDS = [sid(*codes) for codes in CODES]


class Counting(TransformersPolicy):
    """Counts its thoughts and its levels of search, and lets `interfere` spoil a thought."""

    def __init__(self, model, interfere=None):
        super().__init__(model)
        self.thoughts, self.levels, self.interfere = 0, 0, interfere

    async def generate(self, request):
        self.thoughts += 1
        generation = await super().generate(request)
        return await self.interfere(generation) if self.interfere and self.thoughts == 1 else generation

    async def next_logprobs(self, request, branches):
        self.levels += 1
        return await super().next_logprobs(request, branches)


async def abort_after_two(generation):
    return Generation(generation.ids[:2], generation.logprobs[:2], "abort")


@pytest.fixture(scope="module")
def model(tokenizer):
    return random_model(vocab_size=tokenizer.size)


@pytest.fixture
def engine_for(catalog, tokenizer, model):
    def engine_for(options=None, interfere=None, env="recsys", **settings):
        spec = make_env(env, **{"catalog": catalog, "group": 4, "think_tokens": 5, **(options or {})})
        return Engine(Counting(model, interfere), spec, tokenizer=tokenizer, **settings)

    return engine_for


def assert_one_group(episodes, size=4):
    assert len({tuple(episode.response_ids[:-3]) for episode in episodes}) == 1
    ranked = [text for text, _ in episodes[0].segments[-1].ranked]
    assert [episode.segments[-1].text for episode in episodes] == ranked
    assert len(set(ranked) & set(SIDS)) == size


@pytest.mark.parametrize("draw", ["beam", "sample"])
@pytest.mark.parametrize("concurrency", [1, 3, 16])
async def test_one_thought_is_followed_by_distinct_items_and_only_those_are_trained(
    engine_for, model, draw, concurrency
):
    async with engine_for({"group_draw": draw}, concurrency=concurrency) as engine:
        group = await engine.group(TASK, 4)
    assert_one_group(group)
    assert (engine.policy.thoughts, engine.policy.levels) == (1, 3)
    context = group[0].prompt_ids + group[0].response_ids[:-3]
    expected = brute_force(model, context, [episode.response_ids[-3:] for episode in group])
    assert [sum(episode.logprobs[-3:]) for episode in group] == pytest.approx(expected, abs=1e-4)
    assert expected == sorted(expected, reverse=True)
    for episode in group:
        assert episode.loss_mask == [0] * (len(episode.response_ids) - 3) + [1] * 3


async def test_each_member_earns_its_own_reward(engine_for):
    async with engine_for({"group": len(SIDS), "reward": "rank_aware"}) as engine:
        group = await engine.group(TASK, len(SIDS))
    assert [e.segments[-1].text for e in group if e.reward == 1] == [sid(1, 2, 3)]
    misses = [episode.reward for episode in group if episode.reward != 1]
    assert misses == sorted(set(misses)) and misses[-1] < 0
    assert {episode.metrics["prefix_credit"] for episode in group} == {0, 0.2, 0.6, 1}


def test_the_rank_aware_reward_penalises_misses_by_place_and_only_beside_a_hit():
    ranked, total = [("a",), ("b",), ("c",)], 1 + 1 / log2(3) + 1 / 2
    rewards = [rank_aware_reward(own, ranked, [("b",)]) for own in ranked]
    assert rewards == pytest.approx([-1 / total, 1, -0.5 / total])
    assert [rank_aware_reward(own, ranked, [("z",)]) for own in ranked] == [0, 0, 0]


async def test_sampled_pairs_come_as_often_as_two_draws_without_replacement():
    following = {(): [0.06, 0.04], (0,): [0.25, 0.25], (1,): [0.09, 0.01]}

    class Table:
        async def next_logprobs(self, request, branches):
            return [Lookahead(np.log(following[branch.ids]) / 2, None) for branch in branches]

    chances = {(0, 0): 0.3, (0, 1): 0.3, (1, 0): 0.36, (1, 1): 0.04}
    trie, drawn, trials = Trie(np.array(list(chances), np.int32)), Counter(), 1000
    for seed in range(trials):
        request = Request([0], 2, Sampling(temperature=0.5), seed=seed)
        paths = await sample_without_replacement(Table(), request, trie, 2)
        drawn[frozenset(path.ids for path in paths)] += 1
    expected = Counter()
    for pair in permutations(chances, 2):
        expected[frozenset(pair)] += prod(map(chances.get, pair)) / (1 - chances[pair[0]])
    assert {pair: count / trials for pair, count in drawn.items()} == pytest.approx(expected, abs=0.04)


async def test_a_seeded_group_is_the_same_whichever_member_comes_first_and_is_drawn_anew(engine_for):
    async with engine_for({"group_draw": "sample"}, seed=3) as engine:
        forwards = [await engine.run(TASK, sample=n) for n in range(4)]
        backwards = [await engine.run(TASK, sample=n, group_seed=3) for n in reversed(range(4))]
        assert [e.text for e in forwards] == [e.text for e in reversed(backwards)]
        # Validation asks only for the first member, and the weights change in between.
        await engine.run(TASK)
        await engine.run(TASK)
        assert engine.policy.thoughts == 4


async def test_groups_of_one_task_stay_apart(engine_for):
    async with engine_for() as engine:
        played = await asyncio.gather(*(engine.run(TASK, sample=n // 2, group_seed=n % 2) for n in range(8)))
    assert_one_group(played[::2])
    assert_one_group(played[1::2])
    assert played[0].segments[0].ids != played[1].segments[0].ids


async def test_a_group_goes_on_after_an_abort_even_in_another_engine(engine_for):
    async with engine_for(interfere=abort_after_two) as engine:
        aborted = await asyncio.gather(*(engine.run(TASK, sample=n, group_seed=1) for n in range(4)))
    assert [(e.sample, e.status, len(e.response_ids)) for e in aborted] == [
        (n, "aborted", 2) for n in range(4)
    ]
    async with engine_for() as engine:
        group = [await engine.run(TASK, resume=Trajectory.from_json(e.to_json())) for e in aborted]
    assert_one_group(group)
    assert engine.policy.thoughts == 1 and group[3].response_ids[:2] == aborted[0].response_ids
    assert sum(group[0].loss_mask) == 3


async def test_a_group_is_played_through_the_servers_own_abort(engine_for):
    async with engine_for(interfere=abort_after_two) as engine:
        assert_one_group(await engine.group(TASK, 4))
    assert (engine.policy.thoughts, engine.policy.levels) == (2, 3)


async def test_an_outage_fails_all_who_waited_at_once(engine_for):
    async def go_out(generation):
        raise Unavailable("the server is out")

    async with engine_for(interfere=go_out, seed=0) as engine:
        failed = await engine.group(TASK, 4)
        assert {(e.status, e.reason) for e in failed} == {("failed", "the server is out")}
        assert engine.policy.thoughts == 1
        assert_one_group(await engine.group(TASK, 4))


async def test_cancelling_the_member_that_thinks_leaves_the_others_their_group(engine_for):
    async def cancel_first(generation):
        members[0].cancel()
        await asyncio.Event().wait()

    async with engine_for(interfere=cancel_first) as engine:
        members = [asyncio.create_task(engine.run(TASK, sample=n, group_seed=1)) for n in range(4)]
        others = await asyncio.gather(*members[1:])
    assert [e.segments[-1].text for e in others] == [text for text, _ in others[0].segments[-1].ranked[1:]]


async def test_members_that_wait_for_a_hung_thought_say_so(engine_for):
    async def hang(generation):
        await asyncio.Event().wait()

    async with engine_for(interfere=hang, seed=0) as engine:
        plans = [engine.runner.plan(TASK, sample) for sample in range(2)]
        for plan in plans:
            engine.runner.spawn(engine.runner.attempt(plan))
        while not engine.policy.thoughts:
            await asyncio.sleep(0)
        assert [plan.progress.activity for plan in plans] == ["the policy", "its group's shared draw"]


async def test_a_tool_in_the_thought_runs_once_for_the_group(engine_for, tokenizer):
    calls = []

    @tool
    def recall(text: str) -> str:
        """Recalls something."""
        calls.append(text)
        return f"memory {len(calls)}"

    class WithTool(RecSys):
        tools = (recall,)

    async def call_the_tool(generation):
        ids = tokenizer.encode([("<think><recall>x</recall>", True)])
        return Generation(ids, [-1.0] * len(ids), "stop")

    async with engine_for({"think_tokens": 30}, call_the_tool, WithTool) as engine:
        group = await engine.group(TASK, 4)
    assert_one_group(group)
    assert calls == ["x"] and "memory 1" in group[3].text and sum(group[3].loss_mask) == 3


async def test_an_environment_that_cannot_be_saved_is_refused(engine_for):
    class Unsaved(RecSys):
        def snapshot(self):
            return None

    async with engine_for(env=Unsaved) as engine:
        with pytest.raises(InputError, match="Unsaved needs snapshot"):
            await engine.group(TASK, 4)


async def test_in_a_mix_only_the_route_that_asks_for_it_shares_a_draw(catalog, tokenizer, model):
    options = {"catalog": catalog, "think_tokens": 5}
    routes = {
        "video": {"env": "recsys", "options": options | {"group": 4}},
        "*": {"env": "recsys", "options": options, "name": "free"},
    }
    async with Engine(Counting(model), make_env("mix", routes=routes), tokenizer=tokenizer) as engine:
        assert_one_group(await engine.group(TASK, 4))
        assert engine.policy.thoughts == 1
        others = await engine.group(replace(TASK, source="ads"), 3)
    assert len({episode.segments[0].ids for episode in others}) == 3


async def test_a_member_that_is_tried_again_gets_its_own_item(engine_for):
    outages = [Unavailable("the grader is out")]

    class Flaky(RecSys):
        async def grade(self, answer):
            if outages:
                raise outages.pop()
            return await super().grade(answer)

    async with engine_for(env=Flaky) as engine:
        first, *others = [await engine.run(TASK, sample=n, group_seed=1) for n in range(4)]
        assert first.status == "failed"
        assert_one_group([await engine.run(TASK, group_seed=1), *others])
    assert engine.policy.thoughts == 1


@pytest.mark.parametrize("tokens", [3, 16])
async def test_a_limit_in_the_thought_or_in_the_item_truncates_every_member(engine_for, tokens):
    async with engine_for(limits=Limits(tokens=tokens), seed=0) as engine:
        group = await engine.group(TASK, 4)
    assert {(e.status, e.reward, len(e.response_ids)) for e in group} == {("truncated", 0, tokens)}
    assert engine.policy.thoughts == 1


async def test_what_cannot_be_a_whole_group_is_refused(engine_for):
    async with engine_for({"group_draw": "sample"}, faults=Faults("skip")) as engine:
        with pytest.raises(InputError, match="n must be 4, not 3"):
            await engine.group(TASK, 3)
        with pytest.raises(InputError, match="n must be 4, not 8"):
            await anext(engine.stream([TASK], 8))
        with pytest.raises(InputError, match="all of a group or none"):
            await anext(engine.stream([TASK], 4, skip={(*TASK.key, 1)}))
        with pytest.raises(InputError, match="none is sample 4"):
            await engine.run(TASK, sample=4)
        with pytest.raises(InputError, match="top_p and top_k"):
            await engine.run(TASK, sampling=Sampling(top_p=0.9))
    with pytest.raises(InputError, match="needs as many different items, not 17"):
        async with engine_for({"group": 18}):
            pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": 4, "beam": 4}, "set one"),
        ({"group_draw": "sample"}, "need the option `group`"),
        ({"reward": "rank_aware"}, "need the option `group`"),
        ({"group": 4, "reward": "ndcg@4"}, "all have the same"),
    ],
)
def test_options_that_contradict_each_other_are_refused(catalog, options, message):
    with pytest.raises(InputError, match=message):
        make_env("recsys", catalog=catalog, **options)


async def test_a_trainer_plays_a_group_member_by_member(catalog, tokenizer, model):
    options = {"catalog": catalog, "group": 4, "think_tokens": 5}
    config = trainer_settings({"env": "recsys", "options": options, "constrained_logprobs": True})
    player = await Player(*config, Counting(model, abort_after_two), tokenizer).open()
    try:
        assert_one_group(await asyncio.gather(*(player.play(TASK, sample=n, seed=5) for n in range(4))))
    finally:
        await player.close()


@pytest.fixture
def run(cli, catalog, sid_model, tmp_path):
    def run(*more):
        tasks = write_rows(tmp_path / "rows.jsonl", map(onerec_row, "abc"))
        command = [
            "run",
            "recsys",
            "--tasks",
            tasks,
            "--policy",
            f"hf:{sid_model}",
            "--out",
            tmp_path / "run",
        ]
        return cli(*command, "--set", f"catalog={catalog}", "--set", "think_tokens=4", *more)

    return run


def test_a_run_of_groups_passes_the_audit_and_is_regraded_and_measured(cli, run, sid_model, tmp_path):
    assert run("--set", "group=17", "--set", "reward=rank_aware", "-n", 17, "--temperature", 0.7)[0] == 0
    status, out, _ = cli("audit", tmp_path / "run", "--model", sid_model)
    assert status == 0 and "unchecked" not in out, out
    out = cli("signal", tmp_path / "run")[1]
    assert "0% of 3 groups give no gradient" in out and "rank_aware" in out and "ndcg@" not in out
    assert cli("regrade", tmp_path / "run", "--out", tmp_path / "again")[0] == 0
    before, after = (
        {(e["task_id"], e["sample"]): e["reward"] for e in read_run(tmp_path / name)}
        for name in ("run", "again")
    )
    assert before == after


def test_a_half_written_group_is_played_again_as_a_whole(run, tmp_path):
    command = "--set", "group=4", "-n", 4
    run(*command)
    lines = sorted(read_run(tmp_path / "run"), key=lambda e: (e["task_id"], e["sample"]))
    for line in lines:
        line["notes"] = {"from": "the first run"}
    write_rows(tmp_path / "run" / "trajectories.jsonl", lines[:6])
    assert run(*command)[0] == 0
    episodes = read_run(tmp_path / "run")
    assert Counter((e["task_id"], bool(e["notes"])) for e in episodes) == {
        ("a", True): 4,
        ("b", False): 4,
        ("c", False): 4,
    }
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["finished"] and summary["episodes"] == 12


def test_a_run_with_another_group_size_is_refused_before_it_writes(run, tmp_path):
    status, _, err = run("--set", "group=4", "-n", 2)
    assert status != 0 and "n must be 4, not 2" in err
    assert not (tmp_path / "run" / "run.json").exists()


def test_signal_reads_a_beam_as_a_group(cli, run, tmp_path):
    run("--set", "beam=8")
    missed = np.mean(
        [sid(1, 2, 3) not in dict(e["segments"][-1]["ranked"]) for e in read_run(tmp_path / "run")]
    )
    out = " ".join(cli("signal", tmp_path / "run")[1].split())
    assert f"a beam of 8. As groups, {missed:.0%} of the beams" in out and "one episode" not in out
