"""Group shapes, in an engine, a run that is resumed, a regrade and a mix."""

import json
import math
import shlex

import pytest

from rollgym import (
    Engine,
    Faults,
    InputError,
    Limits,
    Observation,
    Reward,
    Run,
    ScriptPolicy,
    Task,
    Unavailable,
)
from rollgym.runs.episodes import EpisodeFile
from tests.rollout.gateway.test_roles import game
from tests.support import read_run, write_rows
from tests.support.agents import QUESTION, env_of
from tests.trainers.scenes import Scripted, by_rank

SCRIPT = ["a", "b", "c"]
PROJECT = """
import os
from rollgym import Env, Observation, Reward, Unavailable

class Count(Env):
    '''Pays each episode the number that its seeded policy said. One fails if that is in $DOWN.'''

    async def areset(self, task, *, seed=None):
        return Observation(task.prompt)

    async def astep(self, action):
        return None

    async def agrade(self, actions):
        if actions[0].text in os.environ.get("DOWN", ""):
            raise Unavailable("down")
        return int(actions[0].text)

def best_wins(episodes):
    '''And the worst is masked. It would show a reward, a mask or a note that an earlier shaping left.'''
    assert not any(one.left_out or one.notes or not any(one.loss_mask) for one in episodes)
    rewards = [one.reward for one in episodes]
    paid = [Reward(own / max(rewards), notes={f"of {len(rewards)}": "-"}) for own in rewards]
    return [None if own == min(rewards) else one for own, one in zip(rewards, paid)]

def doubled(episode):
    return 2 * episode.reward
"""
POLICY = """
from rollgym import Generation, Policy
from rollgym.policies.tokenizer import Tokenizer

class Digit(Policy):
    async def start(self, tokenizer):
        self.tokenizer = Tokenizer.load("bytes")
        return self.tokenizer

    async def generate(self, request):
        ids = [*self.tokenizer.encode_text(str(1 + request.seed % 9)), self.tokenizer.eos_id]
        return Generation(ids, [0.0] * len(ids), "eos", "none")
"""


def task(fates, name="1", source="s"):
    return Task(id=name, source=source, prompt="Play.", answer=fates)


async def group(fates, group_shape, **settings):
    Scripted.begun.clear()
    async with Engine(ScriptPolicy(SCRIPT), Scripted, group_shape=group_shape, **settings) as engine:
        return await engine.group(task(fates), len(fates.split()))


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_it_gets_the_graded_episodes_in_order_after_their_own_shapes(concurrency):
    def noted(episodes):
        seen.append([(one.sample, one.reward) for one in episodes])
        return [Reward(7, {"rank": 1}, notes={"why": "best"}), None, 0.5]

    seen = []
    episodes = await group("3 fail 1 2", noted, shape=lambda one: one.reward + 10, concurrency=concurrency)
    assert seen == [[(0, 13), (2, 11), (3, 12)]]
    assert [(one.reward, any(one.loss_mask)) for one in episodes] == [
        (7, True),
        (None, True),
        (11, False),
        (0.5, True),
    ]
    assert episodes[0].metrics == {"to_mask": 0, "env_reward": 3, "masked": 0, "group/rank": 1}
    assert episodes[0].notes == {"group/why": "best"} and episodes[2].left_out


@pytest.mark.parametrize("returned", [[1], None, 1.0, [1, math.nan], [1, "2"], "12"])
async def test_anything_but_a_reward_for_each_is_refused(returned):
    with pytest.raises(InputError, match=r"the group shape .* returned"):
        await group("1 2", lambda episodes: returned)


@pytest.mark.parametrize(("error", "fault"), [(Unavailable("out"), "service"), (KeyError("out"), "bug")])
async def test_a_shape_that_fails_fails_its_group(error, fault):
    def failing(episodes):
        raise error

    episodes = await group("1 2", failing, faults=Faults("skip"))
    assert {(one.fault, one.reward, "out" in one.reason) for one in episodes} == {(fault, None, True)}


async def test_what_plays_no_whole_group_is_refused():
    for wrong in ("mask_truncated", lambda: 1, 3):
        with pytest.raises(InputError, match="a group shape is a function"):
            Engine(ScriptPolicy(SCRIPT), Scripted, group_shape=wrong)
    async with Engine(ScriptPolicy(SCRIPT), Scripted, group_shape=by_rank) as engine:
        with pytest.raises(InputError, match="call `group` or `stream`"):
            await engine.run(task("1"))
        with pytest.raises(InputError, match="`earlier`"):
            await anext(engine.stream([task("1")], 2, skip={("s", "1", 0)}))


async def test_an_abort_lets_go_of_the_episodes_that_have_ended():
    Scripted.begun.clear()
    async with Engine(ScriptPolicy(SCRIPT), Scripted, group_shape=by_rank, concurrency=1) as engine:
        stream = engine.stream([task("5 1 3 3")], 4, should_abort=lambda: Scripted.begun.total() > 2)
        assert [one.reward async for one in stream] == [1, 0, None]


async def test_a_member_whose_prompt_is_filtered_holds_back_no_other():
    class Wordy(Scripted):
        async def areset(self, task, *, seed=None):
            prompt = await super().areset(task, seed=seed)
            return Observation("long " * 99) if self.fate == "7" else prompt

    Scripted.begun.clear()
    limits = Limits(prompt_tokens=99, overlong="filter")
    async with Engine(
        ScriptPolicy(SCRIPT), Wordy, group_shape=by_rank, limits=limits, concurrency=1
    ) as engine:
        tasks = [task("1 7 2", "1"), task("2 1 7", "2"), task("1 1 1", "3")]
        assert [one.reward async for one in engine.stream(tasks, 3)] == [0, 1, 1, 0, 0.5, 0.5, 0.5]


async def test_each_role_is_shaped_among_its_own_kind():
    results = iter([{"white": 5, "black": 1}, {"white": 2, "black": 3}, 4])
    env = env_of(game(results.__next__))
    async with Engine(ScriptPolicy(["Yes."] * 3), env, group_shape=by_rank, concurrency=1) as engine:
        episodes = await engine.group(QUESTION, 3)
    assert [list(one.role_rewards.values()) for one in episodes] == [[1, 0], [0, 0.5], [0.5, 1]]
    assert [one.metrics["white/env_reward"] for one in episodes] == [5, 2, 4]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project.py").write_text(PROJECT)
    (tmp_path / "digit.py").write_text(POLICY)
    write_rows(
        tmp_path / "rows.jsonl", [{"question": "Say.", "answer": "-", "source": source} for source in "aab"]
    )

    def play(out, *flags, n=4, env="project.py:Count", shape=("--group-shape", "project.py:best_wins")):
        common = "--tasks", "rows.jsonl", "--policy", "digit.py:Digit", "--seed", 1, "-n", n
        return cli("run", env, *common, *shape, *flags, "--out", out)

    return play


def outcome(folder):
    kept = ("reward", "reward_parts", "metrics", "notes", "left_out", "loss_mask")
    summary = Run(folder).summary
    episodes = {
        one.key: [json.loads(one.to_json())[name] for name in kept] for one in Run(folder).trajectories()
    }
    return (
        episodes,
        summary["episodes"],
        round(summary["reward_mean"], 9),
        round(summary["metrics"]["masked"], 9),
    )


@pytest.mark.parametrize("first", ["failures", "fewer samples", "a lost line", "a kill while shaping again"])
def test_a_resumed_run_ends_as_one_that_never_stopped(run, tmp_path, monkeypatch, first):
    assert not run("whole")[0]
    with monkeypatch.context() as patch:
        patch.setenv("DOWN", "123" if first == "failures" else "")
        run("resumed", n=4 if first in ("failures", "a lost line") else 2)
    if first == "a lost line":
        write_rows(tmp_path / "resumed/trajectories.jsonl", read_run(tmp_path / "resumed")[:-1])
    if first == "a kill while shaping again":
        with monkeypatch.context() as patch:
            patch.setattr(EpisodeFile, "_erase", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                run("resumed")
        assert len(read_run(tmp_path / "resumed")) == 7 == len(list(Run("resumed").trajectories())) + 1
    else:
        assert sum(each["reward"] is not None for each in read_run(tmp_path / "resumed")) < 12
    assert not run("resumed")[0] and outcome("resumed") == outcome("whole")


def test_a_run_does_not_resume_under_another_group_shape(run, tmp_path):
    run("out", n=2)
    assert "group_shape was" in run("out", shape=())[2]
    (tmp_path / "other").mkdir()
    (tmp_path / "other/project.py").write_text(PROJECT + "# edited")
    assert "group shape code changed" in run("out", shape=("--group-shape", "other/project.py:best_wins"))[2]


def test_regrade_gives_what_a_run_gives(run, cli, monkeypatch):
    run("shaped"), run("plain", shape=())
    env, shape = ("--env", "project.py:Count"), ("--group-shape", "project.py:best_wins")
    assert "--group-shape" in cli("regrade", "shaped", *env, "--out", "refused")[2]
    for source in ("shaped", "plain"):
        with monkeypatch.context() as patch:
            patch.setenv("DOWN", "123")
            assert cli("regrade", source, *env, *shape, "--out", f"{source}-again")[0]
        assert not cli("regrade", source, *env, *shape, "--out", f"{source}-again")[0]
        assert outcome(f"{source}-again") == outcome("shaped")


def test_a_route_has_its_own_shapes(run, cli, tmp_path):
    def routes(**own):
        table = {"a": {"env": "project.py:Count"}, "b": {"env": "project.py:Count", "name": "own", **own}}
        return "--set", f"routes={json.dumps(table)}"

    own = routes(shape="project.py:doubled", group_shape=[])
    assert not run("out", *own, env="mix")[0]
    for one in Run("out").trajectories():
        assert (
            one.reward == 2 * one.metrics["env_reward"]
            if one.source == "b"
            else one.reward <= 1 or one.left_out
        )
    assert "own_group_shape was []" in run("out", *routes(shape="project.py:doubled"), env="mix")[2]
    assert "route 'own'" in run("bad", *routes(shape="nothing"), env="mix")[2]

    flags = shlex.split(cli("regrade", "out", "--out", "again")[2].partition("command:")[2])
    assert not cli("regrade", "out", "--out", "again", *flags)[0] and outcome("again") == outcome("out")
