"""Runs a solution on tests. Expected outputs stay in this process, and asserts run in another."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from rollgym.envs.code import compare, source
from rollgym.envs.code.checkers import Checker, checker_for
from rollgym.envs.code.suite import Case, Rules, Suite
from rollgym.tools.python.records import Caps, Outcome, Program
from rollgym.tools.python.sandbox import Sandbox

Verdict = Literal[
    "accepted", "wrong_answer", "timeout", "memory", "runtime_error", "compile_error", "no_code"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_FAILURES: dict[str, Verdict] = {
    "wrong": "wrong_answer",
    "output": "wrong_answer",
    "timeout": "timeout",
    "memory": "memory",
    "error": "runtime_error",
    "scratch": "runtime_error",
    "compile": "compile_error",
}


class Trial(NamedTuple):
    #: Of asserts that failed, it holds only the lines that did.
    case: Case
    verdict: Verdict
    outcome: Outcome


class Grader:
    """`ignore_case` and `checker` serve the tasks that do not set their own.

    With `same_process`, asserts run beside the solution, where they can patch it and it can cheat them.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        caps: Caps,
        *,
        ignore_case: bool = False,
        checker: str | None = None,
        same_process: bool = False,
    ) -> None:
        self.sandbox, self.caps = sandbox, caps
        self._ignore_case, self._same_process = ignore_case, same_process
        self._default_checker = checker
        # By the suite's digest, so that a task's checker is tried once, however many episodes it has.
        self._checker_faults: dict[str, str | None] = {}
        self._trying: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def checker_fault(self, suite: Suite, cases: Sequence[Case]) -> str | None:
        """What shows that the suite's checker is broken. `cases` are those of its tests that are run."""
        if (checker := self._checker(suite.rules)) is None:
            return None
        async with self._trying[suite.digest]:
            if suite.digest not in self._checker_faults:
                self._checker_faults[suite.digest] = await checker.fault(cases)
        return self._checker_faults[suite.digest]

    async def run(
        self, code: str, cases: Sequence[Case], rules: Rules, *, go_on: bool = False
    ) -> list[Trial]:
        """The trials up to the first failure; with `go_on`, all of them, less those that cannot compile."""
        program = Program(source.after_prelude(rules.prelude, code))
        checker = self._checker(rules)
        if rules.kind == "call" and not rules.names:
            # verl passes a reward function no prompt, and so no starter code.
            rules = replace(rules, names=(source.entry_point(code) or "solution",))
        trials: list[Trial] = []
        failed = False
        for case in cases:
            outcome = await self._execute(program, case, rules)
            if outcome.status != "ok":
                verdict = _FAILURES[outcome.status]
            else:
                verdict = "accepted" if await self._right(outcome, case, rules, checker) else "wrong_answer"
            last = verdict == "compile_error" or (verdict != "accepted" and not go_on)
            # Only the first failure is ever shown, and the other outcomes may each hold megabytes.
            shown = last or (verdict != "accepted" and not failed)
            failed = failed or shown
            kept = outcome if shown else replace(outcome, stdout=b"", stderr=b"", result=b"")
            trial = Trial(case, verdict, kept)
            trials.append(_at_failure(trial) if shown and rules.kind == "asserts" else trial)
            if last:
                break
        return trials

    def _checker(self, rules: Rules) -> Checker | None:
        checker = rules.checker or self._default_checker
        if not checker or rules.kind == "asserts":
            return None
        return checker_for(checker, rules, self.sandbox, self.caps)

    async def _execute(self, program: Program, case: Case, rules: Rules) -> Outcome:
        caps = self._room_for(2 * len(case.expected))
        if rules.kind == "stdin":
            return await self.sandbox.run(program, case.input, caps)
        if rules.kind == "call":
            return await self.sandbox.call(program, rules.names[0], case.input, caps)
        tests = f"{rules.fixture}\n{case.input.decode()}".lstrip()
        if self._same_process:
            return await self.sandbox.check_in_same_process(program, tests, caps)
        return await self.sandbox.check(program, tests, rules.names, caps, setup=rules.prelude)

    def _room_for(self, size: int) -> Caps:
        return replace(self.caps, output_bytes=size) if size > self.caps.output_bytes else self.caps

    async def _right(self, outcome: Outcome, case: Case, rules: Rules, checker: Checker | None) -> bool:
        if rules.kind == "asserts":
            return True  # the sandbox says "ok" only when they ran to their end
        if checker:
            return await checker.accepts(case, outcome.stdout if rules.kind == "stdin" else outcome.result)
        fold = self._ignore_case if rules.ignore_case is None else rules.ignore_case
        if rules.kind == "stdin":
            return compare.same_output(outcome.stdout, case.expected, ignore_case=fold)
        return compare.same_result(outcome.result, case.expected, wrapped=rules.wrapped, ignore_case=fold)


def _at_failure(trial: Trial) -> Trial:
    """A test may be a file of many asserts, whose first would be taken for the one that failed."""
    case, verdict, outcome = trial
    lines, _, reason = outcome.result.partition(b"\n\n")
    if lines and reason:
        case = case._replace(input=lines)
    reason = reason or lines or b"No assert failed, but the test did not get to its end."
    return Trial(case, verdict, replace(outcome, result=reason))
