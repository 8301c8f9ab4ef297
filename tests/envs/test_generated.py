import io
import json
import pickle
import random
from itertools import pairwise

import pytest

from rollgym import Engine, InputError, Task, ToolEnv, check_env, make_env
from rollgym.envs.generated import TaskMaker
from rollgym.trainers.rows import to_task
from rollgym.trainers.verl import compute_score
from tests.support import read_run, write_rows
from tests.support.games import Dice, throws_of

DICE, SUMS = "tests.support.games:Dice", f"{__name__}:Sums"


class Sums(ToolEnv):
    @classmethod
    def generate_task(cls, seed, options):
        return Task(id=seed, prompt=f"What is {seed} + 1000?", answer=str(seed + 1000))

    async def grade(self, answer):
        return answer == self.task.answer


@pytest.fixture
def script(tmp_path):
    return f"script:{write_rows(tmp_path / 'script.jsonl', [{'response': ['</go>'] * 3}])}"


def games(folder):
    return sorted((e["task_id"], e["sample"], e["env_seed"], e["turn_rewards"]) for e in read_run(folder))


def test_every_run_plays_the_same_games_and_a_larger_limit_adds_to_them(cli, script, tmp_path):
    run = "run", DICE, "--policy", script, "-n", 2, "--out"
    assert cli(*run, tmp_path / "a", "--limit", 2)[0] == 0
    first = read_run(tmp_path / "a")
    assert cli(*run, tmp_path / "a", "--limit", 4)[0] == 0
    assert cli(*run, tmp_path / "b", "--limit", 4, "--seed", 9)[0] == 0
    assert read_run(tmp_path / "a")[:4] == first
    expected = [(str(seed), sample, seed, throws_of(seed)) for seed in range(4) for sample in range(2)]
    assert games(tmp_path / "a") == games(tmp_path / "b") == expected
    assert cli(*run, tmp_path / "a", "--limit", 3)[0] == 2


async def test_a_file_of_seeds_gives_held_out_tasks_which_keep_their_seed_in_another_process(
    script, tmp_path
):
    (tmp_path / "held.csv").write_text("Seed,source\n1000000,held\n")
    [task] = make_env(Dice).read_tasks(tmp_path / "held.csv", skip_blank_answers=True)
    async with Engine(script, Dice) as engine:
        episode = await engine.run(pickle.loads(pickle.dumps(task)), group_seed=3)
    assert (episode.source, episode.task_id, episode.metrics["seed"]) == ("held", "1000000", 1000000)


def test_score_and_play_get_the_game_that_a_run_does(cli, tmp_path, monkeypatch):
    responses = write_rows(tmp_path / "r.jsonl", [{"task_id": n, "response": "</go>" * 3} for n in (70, 3)])
    lines = map(json.loads, cli("score", DICE, "--responses", responses)[1].splitlines())
    assert [line["turn_rewards"] for line in lines] == [throws_of(70), throws_of(3)]
    monkeypatch.setattr("sys.stdin", io.StringIO("</go>\n" * 3))
    status, out, _ = cli("play", DICE, "--task", 70)
    assert status == 0 and "Table 70." in out and f"reward {7000 + sum(throws_of(70))}" in out


def test_probe_and_check_env_need_no_tasks(cli):
    assert "20 tasks probed, 20 with a reference" in cli("probe", SUMS)[1]
    assert "3 tasks probed" in cli("probe", SUMS, "--limit", 3)[1]
    check_env(Sums, limit=2)
    with pytest.raises(AssertionError, match=r"generated/\d, junk"):
        check_env(Dice, limit=2)


def test_reset_plays_its_seeds_task_and_then_draws_others():
    with Dice() as env:
        assert env.reset(seed=7)[0] == "Table 7."
        assert [env.step("</go>")[1] for _ in range(2)] == throws_of(7)[:2]
        drawn = [env.reset()[0] for _ in range(3)]
        env.reset(seed=7)
        assert [env.reset()[0] for _ in range(3)] == drawn and len(set(drawn)) == 3


def test_draws_from_listed_seeds_do_not_fall_into_a_cycle():
    with Dice(tasks=[{"seed": n} for n in range(3)]) as env:
        drawn = [env.reset(seed=0)[0], *(env.reset()[0] for _ in range(40))]
    assert len(set(pairwise(drawn))) > 3


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Play.", "seed": 12},
        {"prompt": "3", "seed": 12.0},
        {"prompt": "12"},
        {"prompt": 12},
        {"prompt": [{"role": "user", "content": "12"}]},
    ],
)
def test_a_trainers_row_needs_only_a_seed(row):
    assert to_task(TaskMaker(Dice, None), row, "trainer") == list(make_env(Dice).read_tasks(limit=13))[12]


def test_verls_reward_function_grades_a_seed():
    assert [compute_score("sums", "1012", None, {"seed": n}, env=Sums)["score"] for n in (12, 13)] == [1, 0]


@pytest.mark.parametrize(
    "row", [{"prompt": "Play."}, *({"seed": seed} for seed in (-1, 1.5, True, "x", 2**63))]
)
def test_a_row_without_a_proper_seed_is_refused(row):
    with pytest.raises(InputError, match=r"needs a `seed`|a seed is a whole number"):
        to_task(TaskMaker(Dice, None), row, "trainer")


def test_rows_of_the_usual_kind_play_too():
    [fixed] = make_env(Sums).read_tasks([{"question": "1 + 1?", "answer": "2"}])
    assert fixed.prompt == "1 + 1?"


def test_a_generate_task_that_is_no_class_method_is_refused():
    class Forgetful(Sums):
        def generate_task(self, seed, options): ...

    with pytest.raises(InputError, match="generate_task must be a @classmethod"):
        make_env(Forgetful).read_tasks([{"question": "1 + 1?", "seed": 4}])


@pytest.mark.parametrize(
    "env, flags, message",
    [
        ("math", ["--limit", 2], "--tasks is required"),
        (DICE, [], "say how many with --limit"),
        (DICE, ["--limit", 4, "--subset", 2], "need a file"),
    ],
)
def test_a_run_that_cannot_know_its_tasks_is_refused(cli, script, tmp_path, env, flags, message):
    status, _, error = cli("run", env, "--policy", script, "--out", tmp_path / "run", *flags)
    assert status == 2 and message in error and not (tmp_path / "run").exists()


def test_score_and_probe_refuse_what_needs_a_file(cli, tmp_path):
    responses = "--responses", write_rows(tmp_path / "r.jsonl", [{"task_id": "q7", "response": ""}])
    assert "`task_id` is a seed, not 'q7'" in cli("score", DICE, *responses)[2]
    assert "--tasks is required" in cli("score", "math", *responses)[2]
    assert "--tasks is required" in cli("probe", "math")[2]
    assert "--clean copies task files" in cli("probe", SUMS, "--clean", tmp_path / "clean.jsonl")[2]


@pytest.mark.parametrize(
    "generate, message",
    [
        (lambda seed: Task(id=seed, prompt=str(random.SystemRandom().random())), "made two different tasks"),
        (lambda seed: Task(id="x", prompt="?"), "must name a task for its seed"),
        (lambda seed: {"question": "?"}, "must return Task"),
    ],
)
def test_a_faulty_generator_is_named(generate, message):
    class Faulty(Sums):
        @classmethod
        def generate_task(cls, seed, options):
            return generate(seed)

    with pytest.raises(InputError, match=f"Faulty.generate_task {message}"):
        list(make_env(Faulty).read_tasks(limit=1))
