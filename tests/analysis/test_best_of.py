import asyncio
import json
import re
from itertools import combinations
from math import log
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import Engine, make_env
from rollgym.analysis.best_of.candidates import Candidate, CandidateGroup
from rollgym.analysis.best_of.curve import expected_pick, expected_vote
from rollgym.analysis.figures import estimate
from rollgym.envs.math.answers import last_answer
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.search.voting import classify, pick, vote_weights
from rollgym.runs.runner import run_to_folder
from tests.support import read_run, shared, write_rows
from tests.support.models import save_head
from tests.support.replay import Replay
from tests.support.runs import as_version_0_1, episode, write_run


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1)), min_size=1, max_size=7))
def test_the_estimator_equals_brute_force_over_all_subsets(samples):
    scores, rewards = zip(*samples, strict=True)
    for n in range(1, len(samples) + 1):
        picks = (pick("best", among, scores, scores, ()) for among in combinations(range(len(samples)), n))
        assert expected_pick(scores, rewards, n) == pytest.approx(fmean(rewards[at] for at in picks))


def test_resampled_votes_are_seeded_and_near_the_exact_mean():
    classes = [0] * 7 + [1] * 5 + [None, 2]
    group = CandidateGroup(
        [Candidate(n, c == 0, 1, "", 1) for n, c in enumerate(classes)], [1] * 14, [1] * 14, classes
    )
    exact = fmean(group.pick("majority", among).reward for among in combinations(range(14), 5))
    assert expected_vote(group, "majority", 5, 0) == expected_vote(group, "majority", 5, 0)
    assert fmean(expected_vote(group, "majority", 5, seed) for seed in range(20)) == pytest.approx(
        exact, abs=0.02
    )


def test_negative_scores_do_not_count_against_an_answer():
    scores = [-1.0, -1.0, -1.0, -0.5]
    assert pick("weighted", range(4), scores, vote_weights(scores), [0, 0, 0, 1]) == 0


def test_an_interval_is_near_the_normal_one_and_needs_two_tasks():
    for half in (200, 2000):
        mean, low, high = estimate([0, 1] * half)
        assert (mean, high - low) == (0.5, pytest.approx(2 * 1.96 * 0.5 / (2 * half) ** 0.5, rel=0.1))
    assert estimate([1]) == (1, None, None)


def guessed(text):
    """The record finds an answer even without a box, which `math` never does."""
    _, stated, answer = text.rpartition("final answer is")
    return answer if stated else re.findall(r"\d+", text)[-1]


async def test_the_votes_reproduce_the_recorded_picks():
    rows = list(map(json.loads, shared("data/math/bon_n4.jsonl").read_text().splitlines()))
    different = []
    async with make_env("math").open() as pool:
        same = pool.new().same_answer
        for number, row in enumerate(rows):
            answers = [last_answer(text) or guessed(text) for text in row["completions"]]
            scores, classes = [steps[-1] for steps in row["scores"]], await classify(answers, same)
            for rule, name in {"best": "naive", "majority": "maj", "weighted": "weighted"}.items():
                for n in (1, 2, 4):
                    ours = answers[pick(rule, range(n), scores, scores, classes)]
                    if not await same(last_answer(row[f"pred_{name}@{n}"]), ours):
                        different.append((number, rule, n, ours, row[f"pred_{name}@{n}"]))
    assert different == []


REPLIES = ["\\boxed{7}", "so \\boxed{0.5}", "\\boxed{7} and this is the longest", "\\boxed{1/2} too"]


@pytest.fixture
def make_run(tmp_path, smol):
    def make(name, replies, questions="ab"):
        rows = [{"question": question, "answer": "\\frac12"} for question in questions]
        tasks = write_rows(tmp_path / "tasks.jsonl", rows)
        spec = make_env("math")
        engine = Engine(Replay(*replies * 2), spec, tokenizer=smol, concurrency=1)
        asyncio.run(run_to_folder(engine, spec.read_tasks(tasks), len(replies), tmp_path / name))
        return tmp_path / name

    return make


def test_the_command_shows_over_optimisation(cli, make_run, tmp_path):
    run, trained = make_run("run", REPLIES), make_run("rl", REPLIES[1:2])
    (tmp_path / "rm.py").write_text("def length(transcript): return len(transcript.response) / 100")
    command = ["best-of", run, trained, "--scorer", f"{tmp_path}/rm.py:length"]
    status, out, err = cli(*command, "--plot", tmp_path / "plot.svg", "--winners", tmp_path / "sft.jsonl")
    assert status == 0 and "scored 8 " in err and "oracle" in out, err
    assert "majority vote" in (tmp_path / "plot.svg").read_text()
    winner = json.loads((tmp_path / "sft.jsonl").read_text().splitlines()[0])
    assert winner["messages"][-1] == {"role": "assistant", "content": REPLIES[2]}
    assert sum(winner["loss_mask"]) == sum(read_run(run)[2]["loss_mask"])

    _, out, _ = cli(*command, "--json", "--reduce", "last")
    found = json.loads(out)
    means = {
        rule: [p["rewards"][rule]["mean"] for p in found["points"]] for rule in found["points"][0]["rewards"]
    }
    assert means["best"] == pytest.approx([0.5, 0.5, 0]) and means["oracle"] == pytest.approx([0.5, 5 / 6, 1])
    assert means["majority"] == pytest.approx([0.5, 1 / 3, 0])
    first, _, last = found["points"]
    assert (last["score"] > first["score"], last["tokens"], last["kl"]) == (
        True,
        4 * first["tokens"],
        log(4) - 0.75,
    )
    assert (found["others"][0]["reward"]["mean"], found["others"][0]["gain"]["mean"]) == (1, 0.5)


def test_without_a_scorer_there_are_votes_and_a_failed_episodes_task_is_left_out(cli, make_run):
    run = make_run("run", ["\\boxed{7}", "\\boxed{0.5}", "\\boxed{1/2}"])
    episodes = read_run(run)
    episodes[0] |= {"status": "failed", "reward": None}
    write_rows(run / "trajectories.jsonl", episodes)
    found = json.loads(cli("best-of", run, "--json")[1])
    assert (found["tasks"], found["incomplete_tasks"], [p["n"] for p in found["points"]]) == (1, 1, [1, 2, 3])
    assert {rule: r["mean"] for rule, r in found["points"][-1]["rewards"].items()} == {
        "majority": 1,
        "oracle": 1,
    }
    assert "needs a scorer" in cli("best-of", run, "--winners", run / "sft.jsonl")[2]
    assert (
        "part of the run"
        in cli("best-of", run, "--rule", "majority", "--winners", run / "trajectories.jsonl")[2]
    )


def test_scorers_without_names_of_their_own_do_not_share_a_cache(cli, make_run, tmp_path):
    run, path = make_run("run", ["\\boxed{7}"]), tmp_path / "rm.py"

    def score(name):
        return json.loads(cli("best-of", run, "--json", "--scorer", f"{path}:{name}")[1])["points"][0][
            "score"
        ]

    code = "from functools import partial\na, b = (partial(lambda n, t: n, n) for n in {})"
    path.write_text(code.format((1, 2)))
    assert (score("a"), score("b")) == (1, 2)
    path.write_text(code.format((3, 4)))
    assert score("a") == 3


def test_a_functions_scores_follow_the_data_that_it_reads(cli, make_run, tmp_path):
    run, data = make_run("run", ["x"]), tmp_path / "data"
    (tmp_path / "rm.py").write_text(
        f"import pathlib\nread = lambda t: int(pathlib.Path({str(data)!r}).read_text())"
    )
    for value in (1, 2):
        data.write_text(str(value))
        out = cli("best-of", run, "--json", "--scorer", f"{tmp_path}/rm.py:read")[1]
        assert json.loads(out)["points"][0]["score"] == value


def test_a_local_models_scores_are_kept_until_its_files_change(cli, make_run, tmp_path):
    run, source = make_run("run", ["x"]), Tokenizer.load("bytes").source
    command = "best-of", run, "--scorer", f"hf:{save_head(tmp_path / 'rm', source, 'SequenceClassification')}"
    assert "scored 2 " in cli(*command)[2]
    assert "scored 0 " in cli(*command, "--reduce", "last")[2]
    [cache] = (run / "scores").iterdir()
    cache.write_bytes(cache.read_bytes()[:-5])
    assert "scored 1 " in cli(*command)[2]
    weights = tmp_path / "rm/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "scored 2 " in cli(*command)[2]


def test_other_questions_under_the_same_ids_are_not_paired(cli, make_run):
    status, _, err = cli("best-of", make_run("run", ["x"]), make_run("rl", ["x"], "ac"))
    assert status and "task 1 is another question" in " ".join(err.split())


def test_a_vote_without_any_answers_writes_no_winners(cli, make_run, tmp_path):
    _, _, err = cli("best-of", make_run("run", ["x"]), "--rule", "majority", "--winners", tmp_path / "sft")
    assert "needs answers" in err and not (tmp_path / "sft").exists()


@pytest.mark.parametrize(
    ("settings", "reward", "score", "tokens"),
    [
        ({}, 1, None, 2),
        ({"scorer": {"function": "f", "weight": 1}}, 0.25, 0.5, 2),
        ({"step_search": {"width": 2}}, 1, None, 90),
    ],
)
def test_an_old_runs_settings_say_which_metrics_are_the_engines(
    cli, tmp_path, settings, reward, score, tokens
):
    metrics = {"env_reward": 0.25, "scorer": 0.5, "scorer_overlong": 1, "search_tokens": 90}
    run = write_run(tmp_path / "run", [episode("a", 1.0, "ab", metrics=metrics)])
    (run / "run.json").write_text(json.dumps({"format": 1, "settings": settings}))
    (run / "trajectories.jsonl").write_text(as_version_0_1((run / "trajectories.jsonl").read_text()))
    found = json.loads(cli("best-of", run, run, "--json")[1])
    [point], [other] = found["points"], found["others"]
    assert (point["rewards"]["oracle"]["mean"], point["score"], point["tokens"]) == (reward, score, tokens)
    assert (other["reward"]["mean"], other["tokens"], found["overlong"]) == (reward, tokens, bool(score))
    [report] = json.loads(cli("report", run, "--json")[1])["runs"]
    assert report["sections"]["qa"]["means"]["pass@1"]["mean"] == (reward == 1)
