"""Compares two answers, and runs the algebra that this takes within a time limit.

math-verify's own limit is a signal, which works only on the main thread and cannot stop a huge power. So it
runs in sandboxed processes, which are kept for their warm parser and replaced when one hits a limit.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from rollgym.envs.math.compare import AnswerComparison
from rollgym.envs.math.copies import is_copy
from rollgym.envs.math.numbers import read_number, same_number
from rollgym.errors import Unavailable, require_extra
from rollgym.tools.python.guards import GUARDS
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox

_REMEMBERED = 50_000
_MOST_WORKERS = 8
_LOADING_SECONDS = 60
_ALGEBRA = Path(__file__).with_name("algebra.py")


class _OverLimit(Exception):
    """A comparison ran out of time or memory."""


class Verifier:
    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._workers: asyncio.LifoQueue[Interpreter] = asyncio.LifoQueue()
        for _ in range(min(os.cpu_count() or 1, _MOST_WORKERS)):
            self._workers.put_nowait(Interpreter(sandbox, Caps(seconds=seconds), state=True))
        self._seconds = seconds
        self._known: dict[tuple[str, ...], bool | None] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, seconds: float) -> AsyncIterator["Verifier"]:
        require_extra("math", "math_verify", "The math environment")
        # No code of the model's runs here, so whatever guards the machine has will do.
        async with Sandbox(unguarded=GUARDS, packages=["math_verify"]) as sandbox:
            verifier = cls(sandbox, seconds)
            try:
                yield verifier
            finally:
                while not verifier._workers.empty():
                    verifier._workers.get_nowait().close()

    async def equal(
        self, gold: str, answer: str, question: str = "", options: Mapping[str, str] | None = None
    ) -> bool | None:
        """None if it ran out of time or memory. `options` has a multiple-choice question's, by letter."""
        options = options or {}
        verdict = await self._same_value(gold, answer, question, options)
        if not verdict or gold == answer:
            return verdict

        async def is_right(text: str) -> bool:
            # With a time limit of its own, so that a huge power in the question fails no answer.
            return bool(await self._same_value(gold, text, question, options))

        return not await is_copy(gold, answer, question, options, is_right)

    async def _same_value(
        self, gold: str, answer: str, question: str, options: Mapping[str, str]
    ) -> bool | None:
        if gold == answer:
            return True
        if (first := read_number(gold)) and (second := read_number(answer)):
            return same_number(first, second)
        spent = 0.0

        async def algebra(*query: str) -> bool:
            nonlocal spent
            if query not in self._known:
                # The parts of a list or a matrix share one time limit.
                if spent > self._seconds:
                    raise _OverLimit
                verdict, seconds = await self._ask(query)
                spent += seconds
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[query] = verdict
            if self._known[query] is None:
                raise _OverLimit
            return bool(self._known[query])

        try:
            return await AnswerComparison(algebra, question, options).same_answer(gold, answer)
        except _OverLimit:
            return None

    async def _ask(self, query: tuple[str, ...]) -> tuple[bool | None, float]:
        """The verdict, and the CPU time that it took."""
        worker = await self._workers.get()
        try:
            if not worker.holds_state:
                await self._load(worker)
            outcome = await worker.execute(f"answer(*{query!a})")
        finally:
            self._workers.put_nowait(worker)
        if outcome.status != "ok":
            return None, self._seconds
        verdict, seconds = outcome.stdout.split()[-2:]
        return verdict == b"True", float(seconds)

    async def _load(self, worker: Interpreter) -> None:
        """Importing SymPy has a time limit of its own, so that no answer is charged for it."""
        caps, worker.caps = worker.caps, Caps(seconds=_LOADING_SECONDS)
        loaded = False
        try:
            outcome = await worker.execute(_ALGEBRA.read_text(encoding="utf-8"))
            loaded = outcome.status == "ok"
        finally:
            worker.caps = caps
            if not loaded:
                worker.close()
        if not loaded:
            raise Unavailable(f"math-verify did not load in the sandbox: {outcome.stdout[-300:]!r}")
