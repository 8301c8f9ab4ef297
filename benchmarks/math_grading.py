"""Grades HardVerify-Math's labelled answers with the `math` environment, and with math-verify.

python -m benchmarks.math_grading HardVerify-Math.json [theoremqa_test.json]

The files are in the repositories uw-nsl/TinyV (under benchmarks/) and TIGER-AI-Lab/TheoremQA. Each row of the
first has one right and one wrong answer, which are put in a box. Each gold of the second is its own answer.
"""

import asyncio
import json
import logging
import sys
import time
from pathlib import Path

import math_verify

from benchmarks.figures import report
from rollgym import make_env
from rollgym.envs.episode.written import grade_response
from rollgym.envs.math.env import Math


def boxed(answer):
    return f"\\boxed{{{answer}}}"


async def by_rollgym(cases):
    async with make_env("math").open() as pool:
        tasks = [Math.task_from_row({"question": question, "answer": gold}, 0) for question, gold, _ in cases]
        answers = [boxed(answer) for *_, answer in cases]
        return [
            (await grade_response(pool.new(), *pair)).value == 1 for pair in zip(tasks, answers, strict=True)
        ]


async def by_math_verify(cases):
    parse = math_verify.parse
    return [math_verify.verify(parse(boxed(gold)), parse(boxed(answer))) for _, gold, answer in cases]


async def hard_verify(rows):
    cases = [
        (row["question"], row["ground_truth"], row[key]) for key in ("fn_output", "tn_output") for row in rows
    ]
    seconds = []
    for name, grader in (("rollgym", by_rollgym), ("math-verify", by_math_verify)):
        await grader([("?", "\\sqrt8", "2\\sqrt2")])  # so that neither is charged for its start
        started = time.process_time()
        paid = await grader(cases)
        seconds.append(time.process_time() - started)
        refused, wrongly_paid = len(rows) - sum(paid[: len(rows)]), sum(paid[len(rows) :])
        print(f"{name}: of {len(rows)} each, pays {wrongly_paid} wrong and refuses {refused} right answers")
    report("CPU time, rollgym's over math-verify's", seconds[0] / seconds[1], at_most=0.5)


async def theorem_qa(rows):
    paid = await by_rollgym([(row["Question"], row["Answer"], row["Answer"]) for row in rows])
    lists = [row for row in rows if isinstance(row["Answer"], list) and len(row["Answer"]) > 1]
    firsts = await by_rollgym([(row["Question"], row["Answer"], row["Answer"][0]) for row in lists])
    print(
        f"TheoremQA: pays {sum(paid)} of {len(rows)} golds, "
        f"and {sum(firsts)} of {len(lists)} lists' first items"
    )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    logging.disable()
    for measure, name in zip((hard_verify, theorem_qa), sys.argv[1:], strict=False):
        asyncio.run(measure(json.loads(Path(name).read_text(encoding="utf-8"))))
