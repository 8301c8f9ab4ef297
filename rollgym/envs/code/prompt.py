"""The text that the environment writes: instructions, and the results of a turn."""

from collections.abc import Sequence

from msgspec.structs import replace

from rollgym.core.task import Prompt, Rendered
from rollgym.envs.code.grader import Trial
from rollgym.envs.code.suite import Rules

_ANSWER = "Give the complete solution in a ```python code block. Only your last code block is graded."
_PYTHON = "To run Python code, write it between <python> and </python>."
_TEST = "To try a solution on the example tests, write it between <test> and </test>."
_RESULT = "The output follows between <result> and </result>. A reply that ends without such a tag is final."
PYTHON_TOOL = "Runs Python and shows what it prints. Each call starts afresh."
TEST_TOOL = "Tries a complete solution on the problem's example tests."
_SHOWN_BYTES = 600
#: The middle of an assert is where its call ends and its expected value begins.
_SHOWN_ASSERT_BYTES = 1800


def answer_rule(rules: Rules) -> str:
    if rules.kind == "stdin":
        how = "Write a Python program that reads standard input and prints to standard output."
    elif rules.kind == "call" and rules.names:
        how = f"Write Python code that defines `{rules.names[0]}`, which returns its result."
    else:
        how = "Write it in Python."
    return f"{how} {_ANSWER}"


def tag_rules(has_examples: bool) -> str:
    return " ".join([_PYTHON, _TEST, _RESULT] if has_examples else [_PYTHON, _RESULT])


def followed_by(prompt: Prompt, instructions: str) -> Prompt:
    """The prompt, with the instructions after its last user message. A rendered one stays as it is."""
    if isinstance(prompt, Rendered) or not instructions:
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n\n{instructions}"
    at = max((n for n, message in enumerate(prompt) if message.role == "user"), default=0)
    told = replace(prompt[at], content=f"{prompt[at].content.rstrip()}\n\n{instructions}")
    return (*prompt[:at], told, *prompt[at + 1 :])


def report(trials: Sequence[Trial], total: int, rules: Rules) -> str:
    """How the public tests went. `trials` ends at the first failure."""
    return first_failure(trials, total, rules, "Example test") or f"Passed {total} of {total} example tests."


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
        most = _SHOWN_ASSERT_BYTES if rules.kind == "asserts" else _SHOWN_BYTES
        lines += [f"{label}:\n{_shortened(data, most)}" for label, data in parts.items()]
        return "\n".join([*lines, _shortened(outcome.stderr)]).rstrip()
    return None


def _shortened(data: bytes, most: int = _SHOWN_BYTES) -> str:
    if len(data) > most:
        data = data[: most // 2] + b"\n[...]\n" + data[-most // 2 :]
    return data.decode(errors="replace").rstrip()
