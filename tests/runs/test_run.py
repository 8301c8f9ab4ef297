"""Writing, reading and thinning a run from Python."""

import json

import pytest

from rollgym import Engine, InputError, Reward, Run, ToolEnv, Unavailable, make_env
from tests.support import write_rows
from tests.support.replay import Replay

ROWS = [{"Frage": question, "answer": "a"} for question in ("easy", "medium", "hard", "out")]
REPLIES = [*"aaaa", "b", "a", "a", "a!", *"bbbb", *"aaaa"]


class Quiz(ToolEnv):
    async def grade(self, answer):
        if self.task.prompt == "out":
            raise Unavailable("out")
        return Reward(answer.startswith(self.task.answer), {"length": len(answer), "turns": 7})


@pytest.fixture
async def run(tmp_path):
    tasks = make_env(Quiz).read_tasks(
        write_rows(tmp_path / "quiz.jsonl", ROWS), columns={"question": "Frage"}
    )
    return await Run.play(
        Engine(Replay(*REPLIES), Quiz, tokenizer="bytes", concurrency=1), tasks, tmp_path / "run", n=4
    )


def test_a_run_is_read_as_trajectories_a_table_and_a_summary(run):
    opened = Run(run.folder)
    assert (opened.settings["n"], opened.summary["failed"], opened.summary["finished"]) == (4, 4, True)
    rewards = [episode.reward for episode in opened.trajectories()]
    table = opened.table().to_pydict()
    assert table["reward"] == rewards == [1] * 4 + [0, 1, 1, 1] + [0] * 4 + [None] * 4
    assert (table["length"][7], table["length"][-1], table["turns"][0], table["metric_turns"][0]) == (
        2,
        None,
        1,
        7,
    )
    with pytest.raises(InputError, match="not a run folder"):
        Run(run.folder.parent)


async def test_rows_from_a_generator_are_played_and_the_same_call_resumes(tmp_path):
    for policy in (Replay("a", "a"), Replay()):
        rows = ({"question": str(n), "answer": "a"} for n in range(2))
        run = await Run.play(Engine(policy, Quiz, tokenizer="bytes"), rows, tmp_path / "run")
        assert (run.summary["episodes"], run.summary["reward_mean"]) == (2, 1)


@pytest.mark.parametrize(
    "flags, kept",
    [
        (["--max-per-task", 2], ["00", "01", "11", "12", "20", "21"]),
        (["--deduplicate"], ["00", "10", "11", "13", "20"]),
        (["--deduplicate", "--max-per-task", 2, "--min-reward", 1], ["00", "11", "13"]),
    ],
)
def test_an_export_keeps_each_tasks_best_distinct_episodes(cli, run, tmp_path, flags, kept):
    assert cli("export", run.folder, "--out", tmp_path / "out.jsonl", *flags)[0] == 0
    assert [
        f"{row['task_id']}{row['sample']}" for row in map(json.loads, (tmp_path / "out.jsonl").open())
    ] == kept


def test_the_tasks_of_a_pass_rate_are_written_under_their_ids(cli, run, tmp_path):
    command = ["export", run.folder, "--out", tmp_path / "some.jsonl", "--as", "tasks"]
    command += ["--env", make_env(Quiz).name]
    assert "wrote 2 of 3 tasks" in cli(*command, "--max-pass-rate", 0.75)[1]
    tasks = make_env(Quiz).read_tasks(tmp_path / "some.jsonl")
    assert [(task.label, task.prompt) for task in tasks] == [("quiz/1", "medium"), ("quiz/2", "hard")]
    assert "no task has a pass rate" in cli(*command, "--min-pass-rate", 0.1, "--max-pass-rate", 0.2)[2]
    assert cli(*command, "--deduplicate")[0] == cli(*command[:4], "--min-pass-rate", 0)[0] == 2
