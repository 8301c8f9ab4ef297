"""Tasks that are generated from seeds, here by reasoning-gym, whose scorers run in the sandbox.

pip install reasoning-gym
rollgym run examples/11_reasoning_gym.py:Reasoning --set generator=ab --limit 100 --policy POLICY --out DIR
rollgym probe examples/11_reasoning_gym.py:Reasoning --set partial_credit=true --limit 1

Many of its scorers pay a little for junk, as that probe shows. So only a full score counts by default.
"""

import pickle
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import reasoning_gym

from rollgym import InputError, Reward, Task, ToolEnv, check_env
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox

# These scorers run the answer as Python, by eval() or sympy. The sandbox protects the machine from that, but
# not the score, which is computed in the same process. So they get formulas only, and no other code.
EVALUATING = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"}
EVALUATING |= {"simple_integration", "intermediate_integration", "polynomial_multiplication"}
FORMULA = re.compile(r"([0-9\s+\-*/^().,\[\]]|\b([A-Za-z_]|a?(sin|cos|tan)|exp|log|ln|sqrt|Abs|pi)\b)*")

SCORE = Program("""
import importlib.util, pickle, sys
import numpy, sympy  # the sandbox has these loaded already

def load_without_init(package):
    # Its __init__ would import every generator, and matplotlib, for each answer.
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))

load_without_init("reasoning_gym")
import reasoning_gym.coaching  # its modules import one another, and this one must come first
load_without_init(pickle.load(sys.stdin.buffer))
kind, config, entry, answer = pickle.load(sys.stdin.buffer)
print("", float(kind(config).score_answer(answer, entry)))
""")


@dataclass
class Options:
    generator: str = "countdown"
    config: dict = field(default_factory=dict)
    partial_credit: bool = False


def dataset(seed, options):
    try:
        return reasoning_gym.create_dataset(options.generator, seed=seed, size=1, **options.config)
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(f"reasoning-gym cannot make {options.generator!r}: {error}") from None


class SandboxedScorer:
    def __init__(self, sandbox, puzzles):
        self.sandbox, self.kind, self.config = sandbox, type(puzzles), puzzles.config

    async def run(self, entry, answer):
        package = self.kind.__module__.rpartition(".")[0]
        stdin = pickle.dumps(package) + pickle.dumps((self.kind, self.config, entry, answer))
        return await self.sandbox.run(SCORE, stdin, Caps(seconds=20))


class Reasoning(ToolEnv[Options, SandboxedScorer]):
    @classmethod
    def generate_task(cls, seed, options):
        entry = dataset(seed, options)[0]
        question, answer = entry["question"], entry["answer"]
        return Task(id=seed, source=options.generator, prompt=question, answer=answer, extra={"entry": entry})

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        puzzles = dataset(0, options)
        async with Sandbox(packages=["reasoning-gym"]) as sandbox:
            scorer = SandboxedScorer(sandbox, puzzles)
            # A scorer that cannot run there must not look like a model that is always wrong.
            entry = puzzles[0]
            trial = await scorer.run(entry, entry["answer"])
            if trial.status != "ok":
                raise InputError(f"the scorer fails in the sandbox: {trial.stderr.decode()[-300:]}")
            yield scorer

    async def grade(self, answer):
        is_safe = answer == self.task.answer or FORMULA.fullmatch(answer)
        if self.options.generator in EVALUATING and not is_safe:
            return Reward(0, notes={"scorer": "the answer is no formula"})
        outcome = await self.resources.run(self.task.extra["entry"], answer)
        if outcome.status != "ok":
            return Reward(0, notes={"scorer": f"{outcome.status}: {outcome.stderr[-300:]!r}"})
        score = float(outcome.stdout.split()[-1])
        return score if self.options.partial_credit else score >= 1


if __name__ == "__main__":
    check_env(Reasoning, limit=1)
    with Reasoning() as env:
        print(env.reset(seed=7)[0], "\nreward:", env.step(f"<answer>{env.task.answer}</answer>")[1])
