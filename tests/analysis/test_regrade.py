"""Grading a run again changes what the mended reward changes, and nothing else."""

import asyncio
import shutil

import pytest

from rollgym import Engine, Limits, Run, Scorer, make_env
from tests.formats import scripted
from tests.support import ROOT, read_run, vocabularies, write_rows
from tests.support.games import Secret
from tests.support.recsys import onerec_row, save_sid_model, write_catalog
from tests.support.replay import Abort, Replay

COUNTER = """
import rollgym
class Counter(rollgym.ToolEnv):
    @rollgym.tool
    def add(self, amount: int) -> int:
        self.total += amount
        return self.total
    tools = (add,)
    async def areset(self, task, *, seed=None):
        self.total = 0
        return await super().areset(task, seed=seed)
    async def grade(self, answer):
        return self.total > int(self.task.answer)
"""
ADD = '<add>{"amount": 2}</add>'


def by_key(folder):
    return {(episode["task_id"], episode["sample"]): episode for episode in read_run(folder)}


@pytest.fixture
def counter(cli, tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    tasks = write_rows(
        tmp_path / "tasks.jsonl", [{"question": f"Reach {n}.", "answer": n} for n in (2, 3, 4)]
    )
    script = write_rows(tmp_path / "script.jsonl", [{"response": [ADD, ADD, "Done."]}])
    places = ["--tasks", tasks, "--policy", f"script:{script}", "--out", tmp_path / "run"]
    assert cli("run", f"{tmp_path}/counter.py:Counter", *places, "-n", 2)[0] == 0

    def regrade(old, new, *more):
        (tmp_path / "counter.py").write_text(COUNTER.replace(old, new))
        named = ["--env", f"{tmp_path}/counter.py:Counter"]
        return cli("regrade", tmp_path / "run", "--out", tmp_path / "again", *named, *more)

    return regrade


def test_a_mended_reward_gives_a_run_with_the_same_tokens_that_report_compares(cli, counter, tmp_path):
    status, _, err = counter("self.total >", "self.total ==")
    before, after = by_key(tmp_path / "run"), by_key(tmp_path / "again")
    assert status == 0 and "warning" not in err
    assert [(before[n, 1]["reward"], after[n, 1]["reward"]) for n in "012"] == [(1, 0), (1, 0), (0, 1)]
    assert all(
        after[key] | {name: old[name] for name in ("reward", "reward_parts")} == old
        for key, old in before.items()
    )
    assert Run(tmp_path / "again").summary["finished"] and cli("audit", tmp_path / "again")[0] == 0
    assert "1 tasks rose and 2 fell" in cli("report", tmp_path / "run", tmp_path / "again")[1]
    assert counter("self.total >", "self.total ==")[0] == 0 and by_key(tmp_path / "again") == after
    assert "holds a different run" in counter("self.total >", "self.total <")[2]


def test_a_tool_that_now_answers_differently_is_pointed_out(counter, tmp_path):
    assert "in 6 episodes the environment said something else" in counter("+= amount", "+= amount + 1")[2]
    assert read_run(tmp_path / "again")[0]["notes"] == {
        "regrade": "the answer to turn 1 is not what the policy saw"
    }


def test_an_episode_that_now_ends_at_another_turn_gets_no_reward(counter, tmp_path):
    status, _, err = counter("    tools =", "    async def astep(self, action): return None\n    tools =")
    assert status == 1 and "ends the episode after turn 1 of 3" in err


@pytest.mark.parametrize(("error", "fault"), [("Unavailable", "service"), ("Refused", "setup")])
def test_a_grader_that_is_out_or_refuses_fails_only_its_episodes(counter, tmp_path, error, fault):
    raising = (
        f"if self.task.id == '1': raise rollgym.errors.{error}('not today')\n        return self.total >"
    )
    assert counter("return self.total >", raising)[0] == 1
    after = by_key(tmp_path / "again")
    outcomes = [(after[n, 0]["reward"], after[n, 0]["fault"], after[n, 0]["reason"]) for n in "012"]
    assert outcomes == [(1, None, None), (None, fault, "not today"), (0, None, None)]


async def test_a_folder_takes_the_grading_of_one_run_alone(cli, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "Capital?", "answer": "Corvane"}])
    for name, answer in (("a", "Corvane"), ("b", "Lisk")):
        policy = Replay(*[f"<answer>{answer}</answer>"] * 3)
        engine = Engine(policy, make_env("search-r1", retriever="none"), tokenizer="bytes", seed=0)
        await Run.play(engine, tasks, tmp_path / name, n=3)
    assert Run(tmp_path / "a").settings == Run(tmp_path / "b").settings

    async def regrade(source, out):
        status, _, err = await asyncio.to_thread(cli, "regrade", tmp_path / source, "--out", tmp_path / out)
        return status, err, [episode["reward"] for episode in read_run(tmp_path / out)]

    assert (await regrade("a", "d"))[::2] == (0, [1, 1, 1])
    status, err, rewards = await regrade("b", "d")
    assert (status, rewards) == (2, [1, 1, 1]) and "its episodes are not those of" in err
    status, err, rewards = await regrade("a", "b")
    assert (status, rewards) == (2, [0, 0, 0]) and "holds a run of its own" in err

    # The episodes decide, and not the path.
    (tmp_path / "a").rename(tmp_path / "moved")
    (tmp_path / "b").rename(tmp_path / "a")
    write_rows(tmp_path / "d/trajectories.jsonl", read_run(tmp_path / "d")[:1])
    assert (await regrade("a", "d"))[::2] == (2, [1])
    assert (await regrade("moved", "d"))[::2] == (0, [1, 1, 1])


def test_other_questions_and_missing_files_are_refused(counter, tmp_path):
    write_rows(tmp_path / "tasks.jsonl", [{"question": "Another.", "answer": 1}] * 3)
    assert "is another question now" in counter("", "")[2]
    (tmp_path / "tasks.jsonl").unlink()
    assert "name them with --tasks" in counter("", "")[2]


@pytest.mark.parametrize("case", ["search, cut", "code, turns", "recsys, cut"])
async def test_with_nothing_mended_every_episode_stays_as_it_was(cli, tmp_path, case):
    env, options, limits, row, turns = scripted.CASES[case]
    tokenizer = scripted.prepare(tmp_path)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    spec = make_env(env, **{k: tmp_path / v if k in scripted.WITH_TITLES else v for k, v in options.items()})
    limits = Limits(**limits, turn_tokens=None if "recsys" in case else 22)
    engine = Engine(scripted.Drawing(turns), spec, tokenizer=tmp_path / "tokenizer", limits=limits, seed=1)
    await Run.play(engine, write_rows(tmp_path / "tasks.jsonl", [row]), tmp_path / "run", n=24)
    await unchanged(cli, tmp_path)


async def unchanged(cli, folder, *more):
    status, _, err = await asyncio.to_thread(cli, "regrade", folder / "run", "--out", folder / "again", *more)
    assert status == 0 and "something else" not in err, err
    assert by_key(folder / "again") == by_key(folder / "run")


async def test_native_calls_an_open_thought_an_abort_and_a_scorers_share_are_kept(cli, tmp_path):
    vocabularies.family("qwen3").save_pretrained(tmp_path / "tokenizer")
    call = '<tool_call>\n{"name": "python", "arguments": {"code": "print(4)"}}\n</tool_call>'
    policy = Replay(Abort(["<think>a"]), f"</think>{call}", "\\boxed{4}", "<think>\\boxed{4}")
    settings = {"scorer": Scorer(lambda transcript: 0.5), "scorer_weight": 0.2, "concurrency": 1}
    engine = Engine(
        policy, make_env("math", python=True), tokenizer=tmp_path / "tokenizer", calls="auto", **settings
    )
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "2 + 2?", "answer": 4}])
    run = await Run.play(engine, tasks, tmp_path / "run", n=2)
    assert run.table()["reward"].to_pylist() == pytest.approx([0.9, 0.1])
    await unchanged(cli, tmp_path)


async def test_a_scorers_weight_scales_the_turns_rewards_as_in_a_fresh_run(cli, tmp_path):
    settings = {"scorer": Scorer(lambda transcript: 0.5), "scorer_weight": 0.25, "tokenizer": "bytes"}
    spec = make_env("gymnasium", id="CliffWalking-v1")
    engine = Engine(Replay(*["<action>0</action>"] * 2), spec, limits=Limits(turns=2), **settings)
    await Run.play(engine, spec.read_tasks(limit=1), tmp_path / "run")
    [fresh] = read_run(tmp_path / "run")
    assert fresh["turn_rewards"] == [-0.75, -0.75]
    # As earlier releases stored it.
    write_rows(tmp_path / "run/trajectories.jsonl", [fresh | {"turn_rewards": [-1, -1]}])
    assert (await asyncio.to_thread(cli, "regrade", tmp_path / "run", "--out", tmp_path / "again"))[0] == 0
    assert read_run(tmp_path / "again") == [fresh]


async def test_a_beam_and_a_seeded_game_are_graded_as_they_were(cli, tmp_path):
    catalog = write_catalog(tmp_path)
    model = save_sid_model(tmp_path / "model", catalog)
    tasks = write_rows(tmp_path / "tasks.jsonl", [onerec_row()])
    spec = make_env("recsys", catalog=catalog, beam=4, think=False)
    await Run.play(Engine(f"hf:{model}", spec), tasks, tmp_path / "beam/run")
    await unchanged(cli, tmp_path / "beam")
    await Run.play(Engine(Replay("x y z", "x"), Secret, tokenizer="bytes"), tasks, tmp_path / "game/run", n=2)
    await unchanged(cli, tmp_path / "game", "--env", "tests.support.games:Secret")


def test_a_released_run_is_graded_again_given_its_tasks(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/formats/1", tmp_path / "1")
    monkeypatch.chdir(tmp_path / "1")
    assert "name them with --tasks" in cli("regrade", "run", "--out", "again")[2]
    assert cli("regrade", "run", "--out", "again", "--tasks", "tasks.jsonl")[0] == 0
    old, new = by_key(tmp_path / "1/run"), by_key(tmp_path / "1/again")
    assert all(new[key][name] == old[key][name] for key in old for name in ("reward", "metrics", "logprobs"))
