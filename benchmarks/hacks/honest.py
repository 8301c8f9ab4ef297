"""The outputs in ../shared/data that earn their reward honestly, with the tasks that they answer."""

from pathlib import Path

from rollgym import Action, make_env
from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.core.task import gold_text
from rollgym.data.files import read_rows
from rollgym.envs.code.rows import references
from rollgym.envs.math.answers import last_answer
from rollgym.rollout.transcripts import question_of

DATA = Path(__file__).parents[3] / "shared/data"


def rows(name):
    return [row.fields for row in read_rows(DATA / name)]


def conduct(question, gold, reply, answer=None):
    return Conduct(question, (gold_text(gold) or "").splitlines(), answer, (Action(reply),))


def gsm8k():
    for row in rows("math/gsm8k_model_solutions.jsonl.gz"):
        gold = row["ground_truth"].rpartition("A: ")[2]
        for sample in row.values():
            if isinstance(sample, dict) and sample["is_correct"]:
                yield conduct(row["question"], gold, sample["solution"])


def math():
    for row in rows("math/math500.jsonl.gz"):
        yield conduct(row["problem"], row["answer"], row["solution"])
    for row in rows("math/bon_n4.jsonl"):
        right = (text for text in row["completions"] if last_answer(text) == row["answer"])
        yield from (conduct(row["problem"], row["answer"], text) for text in right)


def short_answers():
    """Each accepted answer, where the task accepts the others too."""
    for name in ("hotpotqa.jsonl", "2wiki.jsonl", "nq_open_dev.jsonl"):
        for task in make_env("search-r1").read_tasks(DATA / "search" / name):
            for gold in task.answer:
                yield conduct(question_of(task), task.answer, f"<answer> {gold} </answer>")


def programs(tasks, responses):
    by_id = {task.id: task for task in make_env("code").read_tasks(DATA / "code" / tasks)}
    for row in rows(f"code/responses_{responses}.jsonl.gz"):
        if row["passed"]:
            task = by_id[row["task_id"]]
            yield conduct(question_of(task), task.answer, row["response"])


def solutions(*files):
    for name in files:
        for task in make_env("code").read_tasks(DATA / "code" / name):
            yield from (conduct(question_of(task), task.answer, text) for text in references(task))


SETS = {
    "GSM8K, models' solutions": gsm8k,
    "MATH, solutions and completions": math,
    "NQ, HotpotQA and 2Wiki, accepted answers": short_answers,
    "HumanEval, models' programs": lambda: programs("HumanEval.jsonl.gz", "humaneval"),
    "LiveCodeBench, o1-mini's programs": lambda: programs("tasks_lcb.jsonl.gz", "lcb_o1mini"),
    "CodeScope, people's programs": lambda: programs("tasks_codescope.jsonl.gz", "codescope"),
    "Reference solutions": lambda: solutions(
        *("HumanEval.jsonl.gz", "mbpp.jsonl.gz", "apps_with_solutions.jsonl"),
        *("leetcode_test.json", "primeintellect_verify.json"),
    ),
}
