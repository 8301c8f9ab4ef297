"""The `code` environment."""

import copy
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from textwrap import dedent
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.task import Task
from rollgym.core.text import drop_blocks, fenced, last_block
from rollgym.data.columns.prompts import text_of
from rollgym.data.paths import read_text
from rollgym.envs.code import probes, prompt, rows, source
from rollgym.envs.code.grader import VERDICTS, Grader, Verdict
from rollgym.envs.code.lookup import LOOKUP, lookup_program
from rollgym.envs.code.prompt import first_failure
from rollgym.envs.code.source import missing_import, own_code
from rollgym.envs.code.submission import program_in, reply_of
from rollgym.envs.code.suite import Case, Suite, public_cases
from rollgym.envs.env import Env
from rollgym.envs.episode.session import forfeit
from rollgym.envs.tool_env import ToolEnv, reward_for
from rollgym.errors import InputError, Refused, ToolError, first_line
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox
from rollgym.tools.tool import BuiltInTool, Tool


class CodeOptions(Struct, frozen=True):
    """The options of the `code` environment."""

    #: How many of a task's tests to run. A number takes those with the longest inputs.
    tests: int | str = "all"
    #: The time limit for each test. A whole `check` function or test file is one test.
    seconds: Annotated[float, Meta(gt=0, le=86400)] = 6.0
    #: The memory limit for each test.
    memory_mb: Annotated[int, Meta(ge=64)] = 1024
    #: `all` pays 1 if every test passes, and stops at the first failure. `fraction` runs every test and pays
    #: the share passed.
    reward: Literal["all", "fraction"] = "all"
    #: Ignore case when comparing. A row's `ignore_case` column outranks this.
    ignore_case: bool = False
    #: A Python file whose `check(input, expected, output)` judges each output. A row's own checker outranks
    #: this.
    checker: str | None = None
    #: Let the model run code and the public tests before it submits.
    multi_turn: bool = False
    #: The sandbox's guards that the machine may lack, such as `files,network`.
    unguarded: str | tuple[str, ...] = ()
    #: Lowers the number of programs that run at once, which is one for each CPU.
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    #: Run asserts in the solution's process, so that they can patch and seed it. A solution can then cheat,
    #: so do not train with this.
    same_process: bool = False
    #: Installed packages that solutions and tests may use, besides the sandbox's common ones.
    packages: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.tests != "all":
            if not (str(self.tests).isdecimal() and int(self.tests) > 0):
                raise ValueError(f"`tests` is all, or how many of the longest to run, not {self.tests!r}")
            force_setattr(self, "tests", int(self.tests))


class Code(ToolEnv[CodeOptions, Grader]):
    """The `code` environment: the model writes a program, which is graded by tests.

    With `multi_turn`, it may first run code and the public tests. A subclass may list further `tools`,
    and override `instructions` or `grade`.
    """

    _suite: Suite

    @classmethod
    def tools_for(cls, options: CodeOptions) -> Sequence[Tool]:
        if not options.multi_turn:
            return cls.tools
        python = BuiltInTool(cls._run_python, "python", prompt.PYTHON_TOOL)
        return (python, BuiltInTool(cls._run_examples, "test", prompt.TEST_TOOL), *cls.tools)

    @classmethod
    def own_columns(cls) -> Collection[str]:
        # Contest statements mark their illustrations, and can be solved from their text and examples.
        return {*super().own_columns(), "<image>"}

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        return rows.task_from_row(row, index)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: CodeOptions) -> AsyncIterator[Grader]:
        checker = _read_checker(options.checker) if options.checker else None
        caps = Caps(seconds=options.seconds, memory_mb=options.memory_mb)
        async with Sandbox(options.unguarded, options.concurrency, options.packages) as sandbox:
            if missing := missing_import([checker or ""], sandbox.packages):
                raise InputError(f"checker {options.checker} imports {missing}")
            yield Grader(
                sandbox,
                caps,
                ignore_case=options.ignore_case,
                checker=checker,
                same_process=options.same_process,
            )

    def instructions(self) -> str:
        """The text after the problem, which describes the tools and, for a bare statement, how to answer."""
        parts = []
        if isinstance(self.task.prompt, str):
            parts.append(prompt.answer_rule(self._suite.rules))
        if self.options.multi_turn and not self.native_calls:
            parts.append(prompt.tag_rules(bool(self._public(self.task))))
        return "\n".join(filter(None, (*parts, self.tool_instructions())))

    async def grade(self, answer: str) -> Reward:
        """Run the program `answer` on the task's tests."""
        fraction = self.options.reward == "fraction"
        trials = await self.resources.run(answer, self._cases, self._suite.rules, go_on=fraction)
        reward = self._reward([trial.verdict for trial in trials])
        failure = first_failure(trials, len(self._cases), self._suite.rules)
        return replace(reward, notes={"failed_test": failure}) if failure else reward

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        self.task = task
        await self.arestore(task, [])
        return Observation(prompt.followed_by(task.prompt, self.instructions()), self.expected_turn())

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        code = self._submission(actions)
        if code.strip():
            return await reward_for(self, code)
        return replace(self._reward(["no_code"]), value=forfeit(self).value)

    def snapshot(self) -> list[None]:
        """An empty state. Every program runs in a fresh process, so there is nothing to keep."""
        return []

    async def arestore(self, task: Task, state: Any) -> None:
        self._suite = rows.suite_of(task)
        if missing := missing_import(own_code(self._suite), self.resources.sandbox.packages):
            raise Refused(f"the tests of task {task.label} import {missing}")
        if fault := await self.resources.checker_fault(self._suite, self._cases):
            raise Refused(
                f"the checker of task {task.label} is broken: {fault}. Mend it, or leave out the task"
            )

    def policy_parts(self, logged: str) -> list[str]:
        return [drop_blocks(logged, "result") if self.tool_stops() else logged]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        suite = rows.suite_of(task)
        programs = probes.junk_programs(suite, (self._public(task) or suite.cases)[0])
        if lookup := lookup_program(suite, text_of(task.prompt)):
            programs[LOOKUP] = lookup
        return {**Env.junk(self, task), **{name: fenced(code) for name, code in programs.items()}}

    def references(self, task: Task) -> list[str]:
        return rows.references(task)

    def expected_turn(self) -> Turn:
        return Turn(self.tool_stops())

    @property
    def _cases(self) -> Sequence[Case]:
        count = self.options.tests
        return self._suite.longest(count) if isinstance(count, int) else self._suite.cases

    def _reward(self, verdicts: list[Verdict]) -> Reward:
        total, passed = len(self._cases), verdicts.count("accepted")
        verdict = next((verdict for verdict in verdicts if verdict != "accepted"), "accepted")
        metrics: dict[str, float] = {name: name == verdict for name in VERDICTS}
        value = passed / total if self.options.reward == "fraction" else passed == total
        return Reward(value, {**metrics, "tests": total, "tests_passed": passed})

    def _public(self, task: Task) -> list[Case]:
        return public_cases(rows.suite_of(task), text_of(task.prompt))

    def _submission(self, actions: Sequence[Action]) -> str:
        if not actions or self.calls_in(actions[-1]):
            return ""
        return program_in(reply_of(actions), self._suite)

    async def _run_python(self, code: str) -> str:
        grader = self._tools_grader
        return await Interpreter(grader.sandbox, grader.caps).run(dedent(self._unwrapped(code, "python")))

    async def _run_examples(self, code: str) -> str:
        code, rules = self._unwrapped(code, "test"), self._suite.rules
        if not (cases := self._public(self.task)):
            how = "with the python tool" if self.native_calls else "between <python> and </python>"
            return f"This problem has no example tests. Try your own {how}."
        trials = await self._tools_grader.run(code if rules.prelude else dedent(code), cases, rules)
        return prompt.report(trials, len(cases), rules)

    @property
    def _tools_grader(self) -> Grader:
        """The grader, with each run held to the time limit on tools."""
        grader, seconds = copy.copy(self.resources), self.limits.tool_seconds
        if seconds is not None and seconds < grader.caps.seconds:
            grader.caps = replace(grader.caps, seconds=seconds)
        return grader

    def _unwrapped(self, code: str, tag: str) -> str:
        """The code of a call, without a fence around it."""
        if not code.strip():
            mistake = (
                "the code is empty" if self.native_calls else f"write the code between <{tag}> and </{tag}>."
            )
            raise ToolError(mistake)
        return (code.lstrip().startswith("```") and last_block(code)) or code.lstrip("\r\n")


def _read_checker(path: str) -> str:
    try:
        return source.valid_checker(read_text(Path(path)))
    except InputError as error:
        raise InputError(f"checker {path}: {first_line(error)}") from None
