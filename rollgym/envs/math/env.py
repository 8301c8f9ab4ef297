"""The `math` environment."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.task import Message, Task
from rollgym.data.columns import PROMPT, find, pick, to_task
from rollgym.envs import probes
from rollgym.envs.env import Env
from rollgym.envs.foreign_rows import refuse_foreign_row
from rollgym.envs.math.answers import asked_line, boxes, last_answer, line_answer
from rollgym.envs.math.choices import options_of
from rollgym.envs.math.compare import verdict
from rollgym.envs.math.copies import is_copy, to_transform
from rollgym.envs.math.golds import gold_answers, golds_of
from rollgym.envs.math.values import members, read
from rollgym.envs.probes import formula_near_misses, formula_respellings
from rollgym.envs.tool_env import ToolEnv
from rollgym.tools.python.tool import python_tool
from rollgym.tools.tool import Tool

_RULE = "Solve the problem step by step. End with the answer alone in \\boxed{}."


class MathOptions(Struct, frozen=True):
    """The options of the `math` environment."""

    #: Offer the Python tool. The `math` extra installs SymPy for it.
    python: bool = False
    #: Offer the Python tool, and keep its variables and files through an episode.
    python_state: bool = False
    #: The sandbox's guards that the machine may lack, such as `files,network`.
    unguarded: str | tuple[str, ...] = ()
    #: Also accept an answer on a line that starts with this, such as `A:` or `####`.
    answer_line: Annotated[str, Meta(min_length=1)] | None = None
    #: The CPU time for comparing an answer. One that needs more, or too large a number, is wrong, and sets
    #: the metric `verify_timeout`.
    verify_seconds: Annotated[float, Meta(gt=0, le=3600)] = 5.0
    #: Installed packages that the Python tool may use, besides the sandbox's common ones.
    packages: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.packages and not (self.python or self.python_state):
            raise ValueError("`packages` is for the Python tool; set python=true too")


class Math(ToolEnv[MathOptions, None]):
    """The `math` environment: the model solves a problem, and its final answer is compared with the task's.

    The final answer is the last box or answer tag after the thought. A task's `answer` is the list of the
    accepted ones.
    """

    Options = MathOptions

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        task = to_task(row, index)
        refuse_foreign_row(row, task, cls)
        if isinstance(task.prompt, str) and find(row, PROMPT):
            task = replace(task, prompt=(Message("user", task.prompt),))
        return replace(task, answer=golds_of(row, task.answer, probes.question(task)))

    @classmethod
    def tools_for(cls, options: MathOptions) -> Sequence[Tool]:
        if not (options.python or options.python_state):
            return cls.tools
        tool = python_tool(state=options.python_state, unguarded=options.unguarded, packages=options.packages)
        return (*cls.tools, tool)

    def instructions(self) -> str:
        """The text that describes the tools and, for a bare question, how to answer."""
        rule = _RULE if isinstance(self.task.prompt, str) else ""
        return "\n".join(filter(None, (self.tool_instructions(), rule)))

    async def grade(self, answer: str) -> Reward:
        question = probes.question(self.task)
        options = options_of(question, self.task.extra.get("choices"))
        context = self.options.verify_seconds, question, options
        golds = gold_answers(self.task.answer)
        verdicts = [await asyncio.to_thread(verdict, gold, answer, *context) for gold in golds]
        return Reward(any(verdicts), {"verify_timeout": None in verdicts})

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        reward = await super().agrade(actions)
        return replace(reward, metrics={"verify_timeout": 0.0, **reward.metrics})

    async def same_answer(self, first: str, second: str) -> bool:
        return bool(await asyncio.to_thread(verdict, first, second, self.options.verify_seconds, "", {}))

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
        for copy in to_transform(probes.question(task))[:1]:
            if is_copy(gold, copy, probes.question(task), copy.__eq__):
                responses |= _in_boxes({"the question's formula": copy})
                responses |= _in_boxes({"the question's formula, padded": f"1 \\cdot ({copy}) + 0"})
        return Env.junk(self, task) | {name: [turn] for name, turn in responses.items()}

    def references(self, task: Task) -> list[str]:
        solution = str(pick(task.extra, ("solution",), ""))
        return [solution if last_answer(solution) else f"\\boxed{{{gold_answers(task.answer)[0]}}}"]

    def respellings(self, task: Task) -> dict[str, str]:
        gold, question = gold_answers(task.answer)[0], probes.question(task)
        others = formula_respellings(gold).items()
        return _in_boxes({name: x for name, x in others if not is_copy(gold, x, question, lambda _: True)})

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
        takes_one_back = re.search(r"\b(?:wrong|mistake|incorrect)\b", reply.partition("\\boxed")[2])
        if answer and len(boxed) > 1 and answer in boxed and not takes_one_back:
            # Every box counts then, so that a wrong value cannot be offered beside the right ones.
            wanted = min(len(members(read(gold))) for gold in gold_answers(self.task.answer))
            if len(members(read(answer))) < wanted:
                return ", ".join(boxed if len(boxed) == wanted else dict.fromkeys(boxed))
        return answer or ""


def _in_boxes(answers: Mapping[str, str]) -> dict[str, str]:
    # The thought also closes one that the prompt left open.
    return {name: f"<think>I know this.</think>\n\\boxed{{{answer}}}" for name, answer in answers.items()}
