"""Runs checkers, and tells a broken one from one that an output has broken.

Each run has a sandboxed process and a folder of its own, after the solution's process has ended.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec.structs import replace

from rollgym.envs.code import compare
from rollgym.envs.code.suite import Case, Rules, Script
from rollgym.tools.python.records import Caps, Outcome, Program
from rollgym.tools.python.sandbox import Sandbox

_LAUNCHER = """import sys
sys.argv = ["checker.py", "input.txt", "correct_output.txt", "solution_output.txt"]
for name, size in zip(sys.argv[1:], sys.stdin.buffer.readline().split()):
    with open(name, "wb") as file:
        file.write(sys.stdin.buffer.read(int(size)))
del name, size, file
exec(compile({source!a}, "checker.py", "exec"))
"""
# What open-r1's judge allows, whatever the solution's limits are.
_SCRIPT_SECONDS = 10.0
_FULL_MARKS = (b"1", b"100", b"1.0", b"100.0")
# What no output can cause: an unknown name, a wrong signature, or a verdict that is no boolean.
_MISWRITTEN = re.compile(r"failed with .(?:NameError|TypeError: check\()|returned (?!'(?:false|null)')")
_NONSENSE = (b"", b"-80417 Quorvex\n")


class Checker(ABC):
    """Judges outputs. If `fault` has found none, an output that makes it crash or hang is a wrong one."""

    def __init__(self, program: Program, rules: Rules, sandbox: Sandbox, caps: Caps) -> None:
        self._program, self._rules, self._sandbox, self._caps = program, rules, sandbox, caps

    async def accepts(self, case: Case, output: bytes) -> bool:
        return await self._objection(case, output) is None

    @abstractmethod
    async def fault(self, cases: Sequence[Case]) -> str | None:
        """What shows that it is broken. No solution is involved, so none can fake that to escape its 0."""

    @abstractmethod
    async def _objection(self, case: Case, output: bytes) -> str | None:
        """What the checker did, unless it accepted the output."""


def checker_for(checker: str | Script, rules: Rules, sandbox: Sandbox, caps: Caps) -> Checker:
    if isinstance(checker, Script):
        return _ScriptChecker(Program(_LAUNCHER.format(source=checker.source)), rules, sandbox, caps)
    return _FunctionChecker(Program(checker), rules, sandbox, caps)


class _FunctionChecker(Checker):
    """`check(input, expected, output)` returns True."""

    async def fault(self, cases: Sequence[Case]) -> str | None:
        # The row may expect a cost where a program prints a path, so rejecting that is no fault.
        objection = await self._objection(cases[0], cases[0].expected) if cases else None
        return _refuses_expected(cases[0], objection) if objection and _MISWRITTEN.match(objection) else None

    async def _objection(self, case: Case, output: bytes) -> str | None:
        parts = (case.input, case.expected, output)
        if self._rules.kind == "stdin":
            arguments = compare.dumps([part.decode(errors="replace") for part in parts])
        else:
            try:
                # Parsed and written again, so that a forged result cannot add arguments.
                arguments = compare.dumps(list(map(compare.loads, parts)))
            except (ValueError, RecursionError):
                return "could not be given it"
        outcome = await self._sandbox.call(self._program, "check", arguments, self._caps)
        if outcome.status != "ok":
            return _crash(outcome)
        return None if outcome.result == b"true" else f"returned {_quoted(outcome.result)}"


class _ScriptChecker(Checker):
    """open-r1's form: `checker.py INPUT EXPECTED OUTPUT` reads those files, and prints 1 or 100."""

    async def fault(self, cases: Sequence[Case]) -> str | None:
        for case in cases:
            if objection := await self._objection(case, case.expected):
                return _refuses_expected(case, objection)
        telling = [case for case in cases if case.expected.strip()]
        for case in telling:
            for nonsense in _NONSENSE:
                if not await self.accepts(case, nonsense):
                    return None
        return "it accepts nonsense, and no output at all, on every test" if telling else None

    async def _objection(self, case: Case, output: bytes) -> str | None:
        files = [case.input, _without_empty_lines(case.expected), _without_empty_lines(output)]
        stdin = b"".join([b"%d %d %d\n" % tuple(map(len, files)), *files])
        caps = replace(
            self._caps,
            seconds=max(self._caps.seconds, _SCRIPT_SECONDS),
            memory_mb=max(self._caps.memory_mb, Caps().memory_mb),
            output_bytes=self._caps.output_bytes + len(stdin),
            scratch_bytes=self._caps.scratch_bytes + len(stdin),
        )
        outcome = await self._sandbox.run(self._program, stdin, caps)
        if outcome.status != "ok":
            return _crash(outcome)
        return None if outcome.stdout.strip() in _FULL_MARKS else f"printed {_quoted(outcome.stdout)}"


def _without_empty_lines(text: bytes) -> bytes:
    """open-r1's judge drops them, so its checkers were never tried on any."""
    # Not by lines, of which a flood has millions.
    text = text.replace(b"\r\n", b"\n").strip(b"\n")
    while b"\n\n" in text:
        text = text.replace(b"\n\n", b"\n")
    return text + b"\n" if text else b""


def _refuses_expected(case: Case, objection: str) -> str:
    return (
        f"given the expected output {_quoted(case.expected)} for the input {_quoted(case.input)}, "
        f"it {objection}"
    )


def _crash(outcome: Outcome) -> str:
    last_line = outcome.stderr.strip().rpartition(b"\n")[2]
    return f"failed with {_quoted(last_line) if last_line else outcome.status}"


def _quoted(data: bytes) -> str:
    return repr(data[:100].decode(errors="replace").strip())
