"""Words a failed test: what it gave, what it wanted and what came."""

from collections.abc import Sequence

from rollgym.envs.code.grader import Trial
from rollgym.envs.code.suite import Rules

_SHOWN_BYTES = 600


def first_failure(trials: Sequence[Trial], total: int, rules: Rules, title: str = "Test") -> str | None:
    """It quotes the test, so only that of a public test may be shown to the model."""
    for number, (case, verdict, outcome) in enumerate(trials, 1):
        if verdict == "accepted":
            continue
        if rules.kind == "asserts":
            parts = {"Test": case.input, "Failure": outcome.result}
        elif rules.kind == "call":
            parts = {"Arguments": case.input, "Expected": case.expected, "Got": outcome.result}
        else:
            parts = {"Input": case.input, "Expected": case.expected, "Got": outcome.stdout}
        lines = [f"{title} {number} of {total}: {verdict.replace('_', ' ')}."]
        lines += [f"{label}:\n{_shortened(data)}" for label, data in parts.items()]
        return "\n".join([*lines, _shortened(outcome.stderr)]).rstrip()
    return None


def _shortened(data: bytes) -> str:
    if len(data) > _SHOWN_BYTES:
        data = data[: _SHOWN_BYTES // 2] + b"\n[...]\n" + data[-_SHOWN_BYTES // 2 :]
    return data.decode(errors="replace").rstrip()
