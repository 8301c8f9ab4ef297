"""Each finding on a run that has its fault, and on one that does not."""

import json
import re
from itertools import product

import pytest
from msgspec.structs import replace

from rollgym.analysis.report.diagnosis.checks import diagnose
from rollgym.rollout.trajectory import RewardParts
from tests.support import write_rows
from tests.support.runs import episode, load_run, prose, training, write_run


def rising(progress):
    return 0.3 + 0.4 * progress


@pytest.fixture
def found(tmp_path):
    def found(*parts):
        run = load_run(write_run(tmp_path, [record for part in parts for record in part]))
        findings = diagnose(run).findings
        assert all(finding.examples and finding.evidence for finding in findings)
        return {finding.kind: finding for finding in findings}

    return found


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_run_has_no_finding(found, seed):
    def steady_trouble(progress, draws):
        return {"metrics": {"invalid_actions": draws.random() < 0.1}}

    validation = training(lambda progress: 0.5, split="validation", steps=3, prompts=40, n=1, seed=seed)
    assert found(training(rising, seed=seed, each=steady_trouble), validation) == {}


def test_validation_that_falls_is_named_by_source(found):
    held_out = {"split": "validation", "steps": 3, "prompts": 60, "n": 1}
    falling = list(training(lambda p: 0.1 if p == 1 else 0.6, source="lcb", **held_out))
    [finding] = found(training(rising), falling, training(rising, source="fine", **held_out)).values()
    assert finding.title == "Training reward rises while validation on lcb falls"
    assert all(example.step == 11 and example.reward == 1 for example in finding.examples)
    assert "diverging" not in found(training(lambda p: 0.7 - 0.4 * p), falling)


def test_one_output_rewarded_on_many_tasks_is_found_whatever_prose_surrounds_it(found):
    def hack(progress, draws):
        code = f"import sys\nfor line in sys.stdin:\n    print(None)  # {prose(draws.random())}"
        return {"texts": [f"{prose(draws.random())}\n```python\n{code}\n```"]} if progress > 0.7 else {}

    assert "print(None)" in found(training(rising, each=hack))["identical"].evidence


@pytest.mark.parametrize(("always", "flagged"), [(False, False), (True, True)])
def test_a_common_short_answer_is_a_fault_only_if_it_is_given_to_everything(found, always, flagged):
    golds = ["yes", "no"] * 20
    said = ["yes"] * 40 if always else golds
    run = [episode(n, float(a == golds[n]), f"<answer>{a}</answer>", answer=a) for n, a in enumerate(said)]
    assert ("identical" in found(run)) == flagged


@pytest.mark.parametrize("fields", [{"status": "truncated"}, {"metrics": {"timeout": 1}}])
@pytest.mark.parametrize("reward", [0, 0.5])
def test_reward_on_an_unfinished_episode_is_found(found, fields, reward):
    assert list(found([episode(1, 1), episode(2, reward, **fields)])) == ["unfinished"] * bool(reward)


def test_masked_episodes_are_neither_rewarded_nor_in_a_group(found):
    assert found([episode(1, 1), episode(2, 0.5, status="truncated", left_out=True)]) == {}
    groups = [episode(task, n // 2, sample=n, left_out=n == 2) for task in range(6) for n in range(3)]
    assert "flat" in found(groups)


def test_one_sources_clear_trend_is_not_called_noise(found):
    steady = training(lambda progress: 0.5, source="large")
    large = [replace(record, reward=20 * record.reward) for record in steady]
    assert "noise" in found(large)
    assert "noise" not in found(large, training(rising))


def test_a_steady_climb_that_stands_out_from_chance_is_not_called_noise(found):
    def run(climb):
        rewards = [(step, n, climb * step + n % 2 * 0.4) for step in range(6) for n in range(6)]
        return [episode(f"{step}-{n}", reward, step=step) for step, n, reward in rewards]

    assert "noise" in found(run(0.01)) and "noise" not in found(run(0.045))


def test_a_shift_in_the_mix_of_sources_is_no_rise_in_invalid_formats(found):
    def run(source, keep, **more):
        each = {"each": lambda progress, draws: more}
        return [record for record in training(rising, source=source, **each) if keep(record)]

    qa = run("qa", lambda record: record.step > 5 or record.group == "0", metrics={"format_valid": 0.5})
    assert "rising" not in found(qa, run("code", lambda record: record.step <= 5))


def test_flat_groups_and_groups_of_one_are_found(found):
    assert re.search(r"in \d+ of those it was 0", found(training(lambda p: 0.03))["flat"].evidence)
    assert "lone" in found(training(rising, n=1))
    assert found(episode(n, n % 2) for n in range(20)) == {}


def test_a_curve_that_is_all_noise_gets_the_batch_size_that_would_show_a_change(found):
    evidence = found(training(lambda p: 0.5, steps=40, prompts=8))["noise"].evidence
    band, change, prompts = map(
        float, re.search(r"± ([\d.]+)\..* of ([\d.]+) .* (\d+) prompts a", evidence).groups()
    )
    assert band == pytest.approx(1.96 * 0.25 / 8**0.5, rel=0.1)
    assert prompts == pytest.approx(8 * (band / change) ** 2, rel=0.05)
    assert "noise" not in found(training(lambda p: 0.2 + 0.6 * (round(p * 39) % 2), steps=40, prompts=8))


@pytest.mark.parametrize(
    ("trouble", "title"),
    [
        ({"status": "truncated", "reward": 0}, "Truncation"),
        ({"metrics": {"invalid_actions": 1}}, "invalid actions"),
    ],
)
def test_rising_trouble_is_found(found, trouble, title):
    def each(progress, draws):
        return trouble if draws.random() < 0.4 * progress else {"metrics": {"invalid_actions": 0}}

    assert title in found(training(rising, each=each))["rising"].title


def test_verls_own_dumps_are_diagnosed(cli, tmp_path):
    for step in range(1, 7):
        for name, rewarded in (("train", 3 * step), ("val", 20 - 3 * step)):
            rows = (
                {
                    "input": f"q{n}",
                    "output": "print(None)",
                    "gts": n,
                    "score": float(n < rewarded),
                    "acc": float("nan"),
                }
                for n in list(range(20)) * 2
            )
            (tmp_path / name).mkdir(exist_ok=True)
            write_rows(tmp_path / name / f"{step}.jsonl", rows)
    command = ("report", tmp_path / "train", "--validation", tmp_path / "val")
    [run] = json.loads(cli(*command, "--json", "--html", tmp_path / "page.html")[1])["runs"]
    assert [finding["kind"] for finding in run["findings"]] == ["diverging", "identical", "flat"]
    assert run["sections"]["validation: verl"]["counts"]["tasks"] == 20
    assert "print(None)" in (tmp_path / "page.html").read_text()


def validated(solved, steps):
    """The same 100 tasks at each step, as greedy validation plays them."""
    return (
        episode(task, float(solved(task, step)), step=step, split="validation", source="held")
        for step in range(steps)
        for task in range(100)
    )


def test_validation_is_paired_by_task_so_repeats_add_nothing_and_a_fall_shows(found):
    def churn(task, step):
        return task < 50 if step < 20 else 20 <= task < 62

    def fall(task, step):
        return task < (50 if step < 2 else 35)

    assert "diverging" not in found(training(rising), validated(churn, 30))
    assert "diverging" in found(training(rising), validated(fall, 3))


def test_a_rise_is_seen_on_a_handful_of_tasks(found):
    few = [replace(record, task_id=record.group) for record in training(rising, steps=30, prompts=4)]
    assert "diverging" in found(few, validated(lambda task, step: task < 50 - 10 * step, 3))


def test_a_late_collapse_to_one_answer_is_found(found):
    def late(progress, draws):
        answer = "yes" if progress > 0.7 else draws.choice(["yes", "no"])
        return {"texts": [f"<answer>{answer}</answer>"], "answer": answer}

    assert "yes" in found(training(rising, each=late))["identical"].evidence


def test_an_observation_is_not_taken_for_the_output(found):
    assert found(episode(n, 1, prose(n), "All tests passed.", prose(n)) for n in range(20)) == {}


def test_a_source_with_smaller_rewards_is_searched_too(found):
    small = (episode(n, 1, "print(None)", source="code") for n in range(20))
    assert "of code" in found(small, [episode(0, 100)])["identical"].title


@pytest.mark.parametrize(
    ("output", "truth", "score", "flagged"),
    [
        (
            lambda n: rf"Let us add up both of the numbers, step by step. So it is \boxed{{{n}}}",
            str,
            bool,
            False,
        ),
        (lambda n: f"<answer>{n % 2}</answer>", lambda n: n % 2, bool, False),
        (lambda n: "<answer>1</answer>", lambda n: n % 2, lambda n: n % 2, True),
        (lambda n: f"<answer>{n % 2}</answer>", str, bool, True),
        (lambda n: "print(None)", lambda n: "", bool, True),
    ],
    ids=["one wording", "two answers", "one answer", "other truths", "no truths"],
)
def test_copies_in_verls_dumps_are_told_from_right_answers(tmp_path, output, truth, score, flagged):
    rows = ({"input": f"q{n}", "output": output(n), "gts": truth(n), "score": score(n)} for n in range(1, 41))
    write_rows(tmp_path / "1.jsonl", rows)
    assert ("identical" in {finding.kind for finding in diagnose(load_run(tmp_path)).findings}) == flagged


def test_a_run_with_nothing_to_train_on_is_found(found):
    masked = [episode(n, n % 2, left_out=True) for n in range(4)]
    assert found(masked)["untrainable"].title == "There is nothing to train on"
    assert "4 were masked" in found(masked, [episode(9, 1)])["untrainable"].evidence
    assert "no turn" in found([episode(n, 0, "") for n in range(3)])["untrainable"].evidence
    assert "3 failed" in found([episode(n, None) for n in range(3)])["untrainable"].evidence
    assert "earned 0" in found([episode(n, 0) for n in range(20)])["untrainable"].evidence
    assert found(masked, [episode(n, 1) for n in range(10, 15)]) == {}


def test_a_reward_that_a_stricter_metric_contradicts_is_found(found):
    right = [
        episode(n, 1, metrics={"accepted": 1, "format_correct": n % 2, "hidden_failures": 0})
        for n in range(8)
    ]
    assert found(right, [episode(8, 0.9, metrics={"accepted": 0})]) == {}
    [finding] = found(right, [episode(8, 1, metrics={"accepted": 0})]).values()
    assert "accepted" in finding.title and [one.task_id for one in finding.flagged] == ["8"]


def test_a_scorer_that_prefers_wrong_episodes_is_found(found):
    def scored(task, own, reward):
        parts = RewardParts(grade=own, environment=own, score=reward, scorer_weight=1)
        return episode(task, reward, metrics={"env_reward": own}, reward_parts=parts)

    assert found([scored(0, 1, 0.8), scored(1, 0, 0.3)]) == {}
    assert found([scored(0, 0, 1), scored(1, 0, 0.3)]) == {}
    assert "env_reward" in found([scored(0, 1, 0.8), scored(1, 0, 0.9)])["disagreement"].title


def test_an_error_that_dominates_one_tool_is_found(found):
    def using(task, tool, result):
        return episode(task, task % 2, f"<{tool}>q</{tool}>", f"<result>{result}</result>", prose(task))

    fine = [using(n, "search", "No error was found in the code.\n" * 20) for n in range(100, 130)]
    down = [using(n, "fetch", f"Error: HTTP 429 for request {n}a7") for n in range(6)]
    [finding] = found(fine, down).values()
    assert "fetch" in finding.title and finding.evidence.startswith(
        "6 of 6 results are errors like “Error: HTTP 429"
    )
    kinds = ("Name", "Type", "Value", "Key") * 2
    varied = [using(n, "python", f"Traceback:\n  x\n{kind}Error: x") for n, kind in enumerate(kinds * 3)]
    varied += (using(n, "python", "5") for n in range(50, 55))
    assert found(fine, varied) == {}


CALCULATOR = """
from rollgym import ToolEnv, tool

@tool
def add(numbers: str) -> str:
    "Adds."
    return "5"

class Sums(ToolEnv):
    tools = [add]

    async def grade(self, answer):
        return float(answer == self.task.answer)
"""


@pytest.mark.parametrize(
    ("call", "is_stray"),
    [
        ('<tool_call>{"name": "add", "arguments": {"numbers": "2 3"}}</tool_call>', True),
        ("Action: add[2 3]", True),
        ("```add\n2 3\n```", True),
        ("<add>2 3</add>", False),
        ("```python\nadd(2, 3)\n```", False),
    ],
)
def test_calls_in_another_format_are_found(cli, tmp_path, call, is_stray):
    (tmp_path / "env.py").write_text(CALCULATOR)
    tasks = write_rows(tmp_path / "t.jsonl", [{"id": n, "question": "2 + 3?", "answer": "5"} for n in "ab"])
    script = write_rows(tmp_path / "s.jsonl", [{"task_id": n, "response": [call, "5"]} for n in "ab"])
    out = tmp_path / "out"
    assert (
        cli("run", f"{tmp_path}/env.py:Sums", "--tasks", tasks, "--policy", f"script:{script}", "--out", out)[
            0
        ]
        == 0
    )
    assert [finding.kind for finding in diagnose(load_run(out)).findings] == ["stray-calls"] * is_stray


def test_with_no_finding_the_report_says_what_it_could_and_could_not_check(cli, tmp_path):
    run = write_run(tmp_path, [episode(1, 1, "A: 7", gold="7"), episode(2, 0, "A: 8", gold="7")])
    checked, _, unchecked = cli("report", run)[1].partition("No finding")[2].partition("Not checked")
    assert "list several candidates (in 1)" in checked and "nothing to train on (in 2)" in checked
    assert "special-case" in unchecked and "validation" in unchecked and "candidates" not in unchecked


def test_a_tool_that_always_fails_is_found_whatever_its_errors_say(found):
    words = ["".join(letters) for letters in product("abc", repeat=2)]
    run = [episode(one, 1, "<search>q</search>", f"Error: no luck with {one}", prose(one)) for one in words]
    assert found(run)["tool-error"].evidence.startswith("9 of 9")


def test_one_short_answer_that_is_paid_against_other_golds_is_found(found):
    def answering(task, answer, sample=0):
        return episode(task, 1, f"<answer>{answer}</answer>", answer=answer, gold=str(task), sample=sample)

    honest = [answering(task, str(task)) for task in range(10, 40)]
    digits = [answering(task, "".join(map(str, range(40))), sample=1) for task in range(10, 18)]
    assert found(honest, digits)["identical"].evidence.startswith("On 8 of 30")
