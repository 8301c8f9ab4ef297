import json
import math

import pytest

from rollgym import (
    Env,
    InputError,
    Limits,
    Observation,
    Scorer,
    Task,
    Trajectory,
    Turn,
    Unavailable,
    make_env,
)
from rollgym.policies.tokenizer import Tokenizer
from tests.support import read_run, write_rows
from tests.support.games import Dice, throws_of
from tests.support.replay import Abort, play

BYTES = Tokenizer.load("bytes")
TASK = Task(id="1", prompt="Name your price.")
NAME = f"{__name__}:Paying"
GRADE = 0.5


class Paying(Env):
    """Pays a turn the number that it ends with. A word before the number says how the episode goes on."""

    async def areset(self, task, *, seed=None):
        return Observation(task.prompt, Turn(stop=";"))

    async def astep(self, action):
        word, _, price = action.text.removesuffix(";").rpartition(" ")
        if word == "outage":
            raise Unavailable("the bank is shut")
        if not action.text.endswith(";"):
            return None
        return Observation("paid", Turn(stop=";"), reward=float(price), end=word or None)

    async def agrade(self, actions):
        return GRADE

    def junk(self, task):
        return {"asking": ["2;"]}

    def snapshot(self):
        return []

    async def arestore(self, task, state):
        pass


async def episode_of(*turns, **settings):
    return (await play(BYTES, *turns, env=Paying, task=TASK, **settings))[0]


@pytest.mark.parametrize(
    "turns, limit, paid, ending",
    [
        (["1;", "-3;", "bye"], 8, (1, -3, 0), ("completed", None)),
        (["1;", "completed 2;"], 8, (1, 2), ("completed", None)),
        (["1;", "truncated 2;"], 8, (1, 2), ("truncated", "environment")),
        (["1;", "2;"], 2, (1, 2), ("truncated", "turns")),
        (["1;", "completed 2;"], 2, (1, 2), ("completed", None)),
    ],
)
async def test_the_engine_and_step_pay_the_same_turns(turns, limit, paid, ending):
    episode = await episode_of(*turns, limits=Limits(turns=limit))
    assert (episode.turn_rewards, episode.reward) == (paid, sum(paid) + GRADE)
    assert (episode.status, episode.reason) == ending
    assert Trajectory.from_json(episode.to_json()).turn_rewards == paid

    with Paying(tasks=[TASK], max_turns=limit) as env:
        env.reset()
        steps = [env.step(turn) for turn in turns]
    assert [step[1] for step in steps] == [*paid[:-1], paid[-1] + GRADE]
    assert steps[-1][2:4] == (ending[0] == "completed", ending[0] == "truncated")


@pytest.mark.parametrize("tokens, paid", [(8, (1, 0)), (3, (1,))])
async def test_a_turn_that_a_limit_cuts_has_an_entry_and_one_that_never_began_has_none(tokens, paid):
    episode = await episode_of("1;", "1234567;", limits=Limits(tokens=tokens))
    assert (episode.status, episode.turn_rewards, episode.reward) == ("truncated", paid, 1 + GRADE)
    assert len(paid) == sum(segment.origin == "policy" for segment in episode.segments)


async def test_they_survive_an_abort_and_are_not_paid_twice():
    [task] = make_env(Dice).read_tasks([{"seed": 5}])
    aborted, _ = await play(BYTES, "</go>", Abort(["</g"]), env=Dice, task=task)
    saved = Trajectory.from_json(aborted.to_json())
    done, _ = await play(BYTES, "o>", "</go>", env=Dice, task=task, resume=saved)
    assert (list(done.turn_rewards), done.reward) == (throws_of(5), sum(throws_of(5)) + 500)


async def test_a_checkpoint_from_before_turn_rewards_gets_an_entry_for_each_turn():
    line = json.loads((await episode_of("0;", Abort(["2"]))).to_json())
    del line["actions"], line["turn_rewards"], line["checkpoint"]["turn_rewards"]
    done = await episode_of(";", "bye", resume=Trajectory.from_json(json.dumps(line)))
    assert done.turn_rewards == (0, 2, 0)


async def test_a_failed_episode_keeps_none_of_them():
    episode = await episode_of("1;", "outage 0;")
    assert (episode.status, episode.reward, episode.turn_rewards) == ("failed", None, ())


async def test_a_scorer_is_mixed_with_the_whole_sum_and_scales_each_turn():
    episode = await episode_of("1;", "completed 2;", scorer=Scorer(lambda _: 1.0), scorer_weight=0.5)
    assert (episode.metrics["env_reward"], episode.reward, episode.turn_rewards) == (3.5, 2.25, (0.5, 1))


@pytest.mark.parametrize("price", [math.nan, math.inf])
async def test_one_that_is_not_finite_is_refused_by_the_environments_name(price):
    with pytest.raises(InputError, match=r"Paying, task 1: a turn's reward is .* not a finite number"):
        await episode_of(f"{price};")


async def test_what_cannot_be_honoured_is_refused():
    class Prepaid(Paying):
        async def areset(self, task, *, seed=None):
            return Observation("Hello.", reward=1)

    with pytest.raises(InputError, match="Prepaid, task 1: a prompt answers no turn"):
        await play(BYTES, "bye", env=Prepaid, task=TASK)
    with pytest.raises(InputError, match="not True"):
        Observation("", end=True)
    with pytest.raises(InputError, match="not a finite number"):
        Observation("", reward="1")


def test_the_commands_count_them(cli, tmp_path):
    tasks = "--tasks", write_rows(tmp_path / "tasks.jsonl", [{"id": "1", "question": "?"}])
    turns = write_rows(tmp_path / "turns.jsonl", [{"task_id": "1", "response": ["0.25;", "completed 7;"]}])
    assert cli("run", NAME, *tasks, "--policy", f"script:{turns}", "--out", tmp_path / "run")[0] == 0
    scored = json.loads(cli("score", NAME, *tasks, "--responses", turns)[1])
    for line in (*read_run(tmp_path / "run"), scored):
        assert (line["turn_rewards"], line["reward"]) == ([0.25, 7], 7.75)

    [finding] = json.loads(cli("probe", NAME, *tasks, "--allow", 0.5, "--json")[1])["findings"]
    assert finding["junk"] == {"asking": 2.5}

    assert cli("report", tmp_path / "run", "--html", tmp_path / "page.html")[0] == 0
    data = (tmp_path / "page.html").read_text().partition('id="data"')[2].partition(">")[2]
    [shown] = json.loads(data.partition("</script>")[0])["episodes"]
    assert [segment["reward"] for segment in shown["segments"]] == [0.25, None, 7]
