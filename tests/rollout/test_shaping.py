import json
from functools import partial

import pytest

from rollgym import Engine, Faults, InputError, Limits, Scorer
from tests.support import CORPUS, QUESTIONS, read_run, search_env, write_rows
from tests.support.replay import Abort, Replay, play
from tests.support.restarting import Forgetful, Looking

SEARCH, ANSWER = "<search>Vessany</search>", "<answer>Corvane</answer>"


async def test_the_overlong_penalty_grows_over_its_buffer_and_counts_observations(smol):
    plain, _ = await play(smol, SEARCH, ANSWER)
    length = len(plain.response_ids)
    for limit, expected in [(length + 40, 1), (length + 30, 0.875), (length, 0.5), (length - 9, 0.5)]:
        shape = f"overlong_penalty(limit={limit}, buffer=40, penalty=0.5)"
        episode, _ = await play(smol, SEARCH, ANSWER, shape=shape)
        assert (episode.reward, episode.metrics["env_reward"], episode.metrics["masked"]) == (expected, 1, 0)


async def test_a_masked_episode_keeps_its_reward_and_trains_no_token_of_any_sequence(smol):
    turns, limits = ["<note>a</note>"] * 2, Limits(turns=2)
    episode, _ = await play(smol, *turns, env=Forgetful, limits=limits, shape="mask_truncated")
    assert (episode.status, episode.reward, episode.left_out) == ("truncated", 3, True)
    assert [any(one.loss_mask) for one in episode.sequences] == [False, False]
    assert episode.metrics["masked"] == 1


@pytest.mark.parametrize(
    ("env", "turns", "masked"),
    [
        (None, [SEARCH, ANSWER], False),
        (None, [SEARCH, "<answer>wrong</answer>"], False),
        (None, [SEARCH] * 3, False),
        (None, ["I wonder.", ANSWER], True),
        (None, [SEARCH, SEARCH, "I wonder."], True),
        (None, [SEARCH, "and on " * 50], True),
        (Looking, ["<look>a</look>", "Corvane"], False),
        (Looking, ["<look>a</look>", ""], True),
        ("math", [r"So \boxed{4}."], False),
        ("math", ["I cannot say."], True),
    ],
)
async def test_a_turn_that_neither_calls_nor_answers_masks_its_episode(smol, env, turns, masked):
    limits = Limits(turns=3, turn_tokens=40)
    episode, _ = await play(smol, *turns, env=env, limits=limits, shape="mask_void_turns")
    assert episode.left_out is masked


async def test_shapes_apply_in_order_after_the_scorer_and_once_across_an_abort(smol):
    def times(episode, factor):
        return episode.reward * factor

    settings = {
        "scorer": Scorer(lambda transcript: 0.0),
        "scorer_weight": 0.5,
        "shape": [lambda episode: episode.reward + 1, partial(times, factor=2)],
    }
    aborted, _ = await play(smol, Abort(["<answer>"]), **settings)
    done, _ = await play(smol, "Corvane</answer>", resume=aborted, **settings)
    again, _ = await play(smol, resume=done, **settings)
    assert (aborted.reward, done.reward, again.reward, done.metrics["env_reward"]) == (None, 3, 3, 1)


async def test_a_shape_that_returns_no_number_is_an_error_that_follows_on_error(smol):
    def broken(episode):
        return float("nan")

    with pytest.raises(InputError, match="broken returned nan"):
        await play(smol, ANSWER, shape=broken)
    episode, _ = await play(smol, ANSWER, shape=lambda episode: 1 / 0, faults=Faults("skip"))
    assert episode.status == "failed" and "ZeroDivisionError" in episode.reason


async def later(episode):
    return 1


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("overlong_penalty", "takes the numbers limit, buffer, penalty"),
        ("overlong_penalty(limit='4k', buffer=1)", "takes the numbers"),
        ("overlong_penalty(limit=10, buffer=20)", "buffer <= limit"),
        (["overlong_penalty(limit=10", "buffer=2)"], "quote a shape"),
        ("mask_truncated(x=1)", "takes no arguments"),
        ("print('hello')", "no shape"),
        ("missing.py:shape", "no such file"),
        ({"mask_truncated": True}, "function of one episode"),
        (lambda episode, reward: 1, "function of one episode"),
        (later, "plain function"),
    ],
)
def test_a_wrong_shape_is_refused_at_the_start(shape, message):
    with pytest.raises(InputError, match=message):
        Engine(Replay(), search_env(), shape=shape)


def test_a_run_records_its_shape_and_notices_a_change(cli, tmp_path):
    shapes = tmp_path / "shapes.py"
    shapes.write_text("def halve(episode):\n    return episode.reward / 2 or None\n")
    script = write_rows(tmp_path / "script.jsonl", [{"response": ANSWER}])
    command = ["run", "search-r1", "--tasks", QUESTIONS, "--limit", 2, "--set", f"retriever={CORPUS}"]
    command += ["--policy", f"script:{script}", "--out", tmp_path / "run"]
    assert cli(*command, "--shape", f"{shapes}:halve")[0] == 0
    wrong, right = sorted(read_run(tmp_path / "run"), key=lambda line: line["task_id"])
    assert (right["reward"], right["metrics"]["env_reward"], all(right["loss_mask"])) == (0.5, 1, True)
    assert (wrong["status"], wrong["metrics"]["masked"], any(wrong["loss_mask"])) == ("completed", 1, False)

    assert cli("export", tmp_path / "run", "--out", tmp_path / "out.jsonl")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["task_id"] == right["task_id"]
    passed = ["--as", "tasks", "--min-pass-rate", 1, "--out", tmp_path / "tasks.jsonl"]
    assert "wrote 1 of 2 tasks" in cli("export", tmp_path / "run", *passed)[1]

    assert "shape was" in cli(*command)[2]
    shapes.write_text("def halve(episode):\n    return episode.reward / 4\n")
    assert "the shape code changed" in cli(*command, "--shape", f"{shapes}:halve")[2]

    assert cli("regrade", tmp_path / "run", "--out", tmp_path / "again", "--shape", f"{shapes}:halve")[0] == 0
    again = {
        line["task_id"]: (line["reward"], all(line["loss_mask"])) for line in read_run(tmp_path / "again")
    }
    assert again == {right["task_id"]: (0.25, True), wrong["task_id"]: (0, True)}
    assert cli("regrade", tmp_path / "run", "--out", tmp_path / "other", "--shape", "mask_truncated")[0] == 0
    assert sorted(line["reward"] for line in read_run(tmp_path / "other")) == [0, 1]
