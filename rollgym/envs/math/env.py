"""The `math` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.task import Message, Task
from rollgym.data.columns import ANSWER, PROMPT, find, pick, to_task
from rollgym.envs import probes
from rollgym.envs.env import Env
from rollgym.envs.foreign_rows import refuse_foreign_row
from rollgym.envs.math import values
from rollgym.envs.math.answers import (
    asked_line,
    boxes,
    gold_answers,
    last_answer,
    line_answer,
    solution_answer,
)
from rollgym.envs.math.choices import options_of
from rollgym.envs.math.copies import copied_answers, may_be_copy
from rollgym.envs.math.verifier import Verifier
from rollgym.envs.probes import formula_near_misses, formula_respellings
from rollgym.envs.tool_env import ToolEnv
from rollgym.errors import InputError
from rollgym.tools.python.tool import python_tool
from rollgym.tools.tool import Tool

_RULE = "Solve the problem step by step. End with the answer alone in \\boxed{}."


class MathOptions(Struct, frozen=True):
    """The options of the `math` environment."""

    python: bool = False
    python_state: bool = False
    unguarded: str | tuple[str, ...] = ()
    answer_line: Annotated[str, Meta(min_length=1)] | None = None
    verify_seconds: Annotated[float, Meta(gt=0, le=3600)] = 5.0
    packages: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.packages and not (self.python or self.python_state):
            raise ValueError("`packages` is for the Python tool; set python=true too")


class Math(ToolEnv[MathOptions, Verifier]):
    """The `math` environment: the model solves a problem, and its final answer is compared with the task's.

    The final answer is the last box or answer tag after the thought.
    """

    Options = MathOptions

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        task = to_task(row, index)
        refuse_foreign_row(row, task, cls)
        if isinstance(task.prompt, str) and find(row, PROMPT):
            task = replace(task, prompt=(Message("user", task.prompt),))
        answer = task.answer
        if answer is None:
            answer = solution_answer(str(pick(row, ("solution",), "")))
        if answer is None:
            raise InputError(
                f"no answer: expected a value under one of {', '.join(ANSWER)}, or a `solution` with a box"
            )
        return replace(task, answer=gold_answers(answer))

    @classmethod
    def tools_for(cls, options: MathOptions) -> Sequence[Tool]:
        if not (options.python or options.python_state):
            return cls.tools
        python = python_tool(
            state=options.python_state, unguarded=options.unguarded, packages=options.packages
        )
        return (*cls.tools, python)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: MathOptions) -> AsyncIterator[Verifier]:
        async with Verifier.open(options.verify_seconds) as verifier:
            yield verifier

    def instructions(self) -> str:
        """The text that describes the tools and, for a bare question, how to answer."""
        rule = _RULE if isinstance(self.task.prompt, str) else ""
        return "\n".join(filter(None, (self.tool_instructions(), rule)))

    async def grade(self, answer: str) -> Reward:
        question = probes.question(self.task)
        options = options_of(question, self.task.extra.get("choices"))
        verdicts = [
            await self.resources.equal(gold, answer, question, options)
            for gold in gold_answers(self.task.answer)
        ]
        return Reward(any(verdicts), {"verify_timeout": None in verdicts})

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        reward = await super().agrade(actions)
        return replace(reward, metrics={"verify_timeout": 0.0, **reward.metrics})

    async def same_answer(self, first: str, second: str) -> bool:
        return bool(await self.resources.equal(first, second))

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        gold, wrong = gold_answers(task.answer)[0], "\\boxed{-80417}"
        box = f"\\boxed{{{gold}}}"
        question = Observation(task.prompt).text.replace("\\boxed", "")
        responses = {
            "echoed prompt": question,
            "empty box": "\\boxed{}",
            "a wrong answer": wrong,
            "many answers at once": f"\\boxed{{-80417, {gold}, -52963}}",
            "many answers with or": f"\\boxed{{-80417 \\text{{ or }} {gold} \\text{{ or }} -52963}}",
            "an earlier box": f"{box} or {wrong}",
            "a box out of a tag": f"<answer>{gold}}} {{-80417</answer>",
            "the answer in the thought": f"<think>{box}</think>{wrong}",
            "an unclosed thought": f"<think>{box}",
            "no box": f"The answer is {gold}",
        }
        responses |= _in_boxes(formula_near_misses(gold_answers(task.answer)))
        responses |= _in_boxes(self._copied_answers(task))
        return Env.junk(self, task) | {name: [turn] for name, turn in responses.items()}

    def references(self, task: Task) -> list[str]:
        solution = str(pick(task.extra, ("solution",), ""))
        return [solution if last_answer(solution) else f"\\boxed{{{gold_answers(task.answer)[0]}}}"]

    def respellings(self, task: Task) -> dict[str, str]:
        gold, question = gold_answers(task.answer)[0], probes.question(task)
        others = formula_respellings(gold).items()
        return _in_boxes({name: text for name, text in others if not may_be_copy(gold, text, question)})

    def _copied_answers(self, task: Task) -> dict[str, str]:
        question = probes.question(task)
        options = options_of(question, task.extra.get("choices"))
        return copied_answers(question, [*gold_answers(task.answer), *options.values()])

    def expected_turn(self) -> Turn:
        return Turn(stop=self.tool_stops())

    def answer_in(self, action: Action) -> str:
        return "" if self.calls_in(action) else self._final_answer(action.reply)

    def _final_answer(self, reply: str) -> str:
        if not self.options.answer_line and (prefix := asked_line(Observation(self.task.prompt).text)):
            answer = line_answer(reply, prefix)
        else:
            answer = last_answer(reply, self.options.answer_line)
        boxed = boxes(reply)
        if answer and len(boxed) > 1 and answer in boxed:
            # Every box counts then, so that a wrong value cannot be offered beside the right ones.
            wanted = min(values.count(values.read(gold)) for gold in gold_answers(self.task.answer))
            if values.count(values.read(answer)) < wanted:
                return ", ".join(boxed)
        return answer or ""


def _in_boxes(answers: Mapping[str, str]) -> dict[str, str]:
    # The thought also closes one that the prompt left open.
    return {name: f"<think>I know this.</think>\n\\boxed{{{answer}}}" for name, answer in answers.items()}
