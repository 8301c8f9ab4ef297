"""Asks math-verify whether two answers are equivalent.

Its own time limit is a signal, which works only on the main thread and cannot interrupt a huge power. So it
runs in sandboxed processes, which are kept for their warm parser and replaced when one hits a limit.
"""

import asyncio
import math
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollgym.envs.math.notation import bare, readable
from rollgym.errors import Unavailable, require_extra
from rollgym.tools.python.guards import GUARDS
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox

_INTEGER = re.compile(r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)")
_DECIMAL = re.compile(r"-?[0-9]*\.?[0-9]+")
_REMEMBERED = 50_000
_MOST_WORKERS = 8
_CELL = """
import logging, math_verify
logging.disable()
print("loaded", flush=True)
def read(answer):
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    boxed = "\\\\boxed{%s}" % answer
    return math_verify.parse(boxed, config, parsing_timeout=None, extraction_mode="first_match")
print(math_verify.verify(*map(read, ANSWERS), timeout_seconds=None))
"""


class Verifier:
    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._workers: asyncio.LifoQueue[Interpreter] = asyncio.LifoQueue()
        for _ in range(min(os.cpu_count() or 1, _MOST_WORKERS)):
            self._workers.put_nowait(Interpreter(sandbox, Caps(seconds=seconds), state=True))
        self._known: dict[tuple[str, str], bool | None] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, seconds: float) -> AsyncIterator["Verifier"]:
        require_extra("math", "math_verify", "The math environment")
        # No code of the model's runs here, so whatever guards the machine has will do.
        async with Sandbox(unguarded=GUARDS) as sandbox:
            verifier = cls(sandbox, seconds)
            try:
                yield verifier
            finally:
                while not verifier._workers.empty():
                    verifier._workers.get_nowait().close()

    async def equal(self, gold: str, answer: str) -> bool | None:
        """None if it ran out of time or memory."""
        gold, answer = bare(gold), bare(answer)
        if gold == answer:
            return True
        # In a vote, the model wrote both.
        if (left := readable(gold)) is None or (right := readable(answer)) is None:
            return gold.split() == answer.split()
        pair = left, right
        if all(map(_INTEGER.fullmatch, pair)):
            return left.replace(",", "") == right.replace(",", "")
        # math-verify rounds to six places, which makes all tiny numbers equal.
        if all(map(_DECIMAL.fullmatch, pair)) and not math.isclose(float(left), float(right), rel_tol=1e-4):
            return False
        if pair not in self._known:
            verdict = await self._ask(pair)
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[pair] = verdict
        return self._known[pair]

    async def _ask(self, pair: tuple[str, str]) -> bool | None:
        worker = await self._workers.get()
        try:
            outcome = await worker.execute(f"ANSWERS = {pair!a}{_CELL}")
        finally:
            self._workers.put_nowait(worker)
        if not outcome.stdout.startswith(b"loaded"):
            raise Unavailable(f"math-verify did not load in the sandbox: {outcome.stdout[-300:]!r}")
        return outcome.stdout.endswith(b"\nTrue\n") if outcome.status in ("ok", "error") else None
