"""The `code` environment."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from textwrap import dedent
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from rollgym.core.fences import fenced, last_block
from rollgym.core.records import Action, Observation, Reward, Turn
from rollgym.core.tags import drop_blocks
from rollgym.core.task import Task
from rollgym.data.paths import read_text
from rollgym.envs.code import junk, prompt, rows, source
from rollgym.envs.code.examples import public_cases
from rollgym.envs.code.grader import VERDICTS, Grader, Verdict
from rollgym.envs.code.suite import Case
from rollgym.envs.env import Env
from rollgym.errors import InputError, first_line
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox

_TAGS = ("python", "test")
_TOOL_TURN = Turn(tuple(f"</{tag}>" for tag in _TAGS))


class CodeOptions(Struct, frozen=True):
    tests: int | str = "all"
    seconds: Annotated[float, Meta(gt=0, le=86400)] = 6.0
    memory_mb: Annotated[int, Meta(ge=64)] = 1024
    reward: Literal["all", "fraction"] = "all"
    ignore_case: bool = False
    checker: str | None = None
    multi_turn: bool = False
    unguarded: str | tuple[str, ...] = ()
    concurrency: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if self.tests != "all":
            if not (str(self.tests).isdecimal() and int(self.tests) > 0):
                raise ValueError(f"`tests` is all, or how many of the longest to run, not {self.tests!r}")
            force_setattr(self, "tests", int(self.tests))


class Code(Env):
    """The model writes a program. With `multi_turn`, it may first run code and the public tests."""

    Options = CodeOptions

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        return rows.task_from_row(row, index)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: CodeOptions) -> AsyncIterator[Grader]:
        checker = _read_checker(options.checker) if options.checker else None
        caps = Caps(seconds=options.seconds, memory_mb=options.memory_mb)
        async with Sandbox(unguarded=options.unguarded, concurrency=options.concurrency) as sandbox:
            yield Grader(sandbox, caps, ignore_case=options.ignore_case, checker=checker)

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        await self.arestore(task, [])
        content = prompt.ask(task.prompt, self._suite.rules) if isinstance(task.prompt, str) else task.prompt
        if not self.options.multi_turn:
            return Observation(content)
        return Observation(prompt.with_tools(content, bool(self._public(task))), _TOOL_TURN)

    async def astep(self, action: Action) -> Observation | None:
        if (tag := self._tag_ending(action)) is None:
            return None
        if action.last:
            return Observation("")
        return Observation(prompt.result(await self._use(tag, action.text)), _TOOL_TURN)

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        options: CodeOptions = self.options
        cases = self._suite.longest(options.tests) if isinstance(options.tests, int) else self._suite.cases
        fraction = options.reward == "fraction"
        verdicts: list[Verdict] = ["no_code"]
        if (code := self._submission(actions)).strip():
            trials = await self._grader.run(code, cases, self._suite.rules, go_on=fraction)
            verdicts = [trial.verdict for trial in trials]
        passed = verdicts.count("accepted")
        verdict = next((verdict for verdict in verdicts if verdict != "accepted"), "accepted")
        metrics: dict[str, float] = {name: name == verdict for name in VERDICTS}
        value = passed / len(cases) if fraction else passed == len(cases)
        return Reward(value, {**metrics, "tests": len(cases), "tests_passed": passed})

    def snapshot(self) -> list[None]:
        """Every run starts afresh, so there is nothing to keep."""
        return []

    async def arestore(self, task: Task, state: Any) -> None:
        self._suite = rows.suite_of(task)

    def policy_parts(self, logged: str) -> list[str]:
        return [drop_blocks(logged, "result") if self.options.multi_turn else logged]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        suite = rows.suite_of(task)
        programs = junk.programs(suite, (self._public(task) or suite.cases)[0])
        return {**super().junk(task), **{name: fenced(code) for name, code in programs.items()}}

    def references(self, task: Task) -> list[str]:
        return rows.references(task)

    @property
    def _grader(self) -> Grader:
        grader: Grader = self.resources
        return grader

    def _public(self, task: Task) -> list[Case]:
        return public_cases(rows.suite_of(task), prompt.text_of(task.prompt))

    def _tag_ending(self, action: Action) -> str | None:
        tags = _TAGS if self.options.multi_turn else ()
        return next((tag for tag in tags if action.text.endswith(f"</{tag}>")), None)

    def _submission(self, actions: Sequence[Action]) -> str:
        if not actions or self._tag_ending(actions[-1]):
            return ""
        # A thought may have been opened before a tool's result, and still be open.
        whole = Action("".join(action.text for action in actions), thinking=actions[0].thinking)
        return (whole.reply and last_block(actions[-1].reply)) or ""

    async def _use(self, tag: str, text: str) -> str:
        _, opened, body = text.removesuffix(f"</{tag}>").rpartition(f"<{tag}>")
        if not (opened and body.strip()):
            return f"Error: write the code between <{tag}> and </{tag}>."
        code = (body.lstrip().startswith("```") and last_block(body)) or body.lstrip("\r\n")
        if tag == "python":
            return await Interpreter(self._grader.sandbox, self._grader.caps).run(dedent(code))
        if not (cases := self._public(self.task)):
            return "This problem has no example tests. Try your own between <python> and </python>."
        rules = self._suite.rules
        trials = await self._grader.run(code if rules.prelude else dedent(code), cases, rules)
        return prompt.report(trials, len(cases), rules)


def _read_checker(path: str) -> str:
    try:
        return source.valid_checker(read_text(Path(path)))
    except InputError as error:
        raise InputError(f"checker {path}: {first_line(error)}") from None
