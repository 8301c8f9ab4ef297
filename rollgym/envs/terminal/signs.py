"""Reads a run of the tests for signs that they never ran. Many a test.sh writes 0 all the same."""

import re
from typing import Literal, NamedTuple

from rollgym.envs.terminal.verifier import VerifierRun
from rollgym.sandboxes.container import FAILED_DOWNLOAD

#: Programs that run tests, or fetch what does.
RUNNERS = "pytest py.test uv uvx tox nosetests npm npx yarn jest mocha bats".split()  # noqa: SIM905
_TESTS_RAN = re.compile(
    r"\b[1-9]\d* (?:passed|failed|errors? in)\b|^Ran [1-9]\d* tests? |^FAIL\b|AssertionError", re.MULTILINE
)
_NO_COMMAND = re.compile(r"(?<![\w.+-])([\w.+-]{1,80}): (?:command )?not found")
_NO_MODULE = re.compile(r"No module named '?(\w+)")
_INSTALLS = re.compile(r"\b(?:install|add|--with)\b(.*)")
_NOT_INSTALLED = re.compile(r"No matching distribution|^E: Unable to (?:locate|fetch)|Failed to download")
# `apt-get update` warns in these words, and often to no harm.
_APT_WARNING = re.compile(r"^W: |(?:resolving|resolve) '")
# Tests that ask the agent's own server fail in the same words as a download.
_LOCAL = re.compile(r"refused|localhost|127\.0\.0\.1|curl: \((?:7|22)\)")


class Trouble(NamedTuple):
    """Why a run of the tests may say nothing of the agent's work."""

    #: "unfetched" lacks something that test.sh was to fetch. "doubtful" lacks what the agent may owe.
    kind: Literal["no reward", "hung", "unfetched", "doubtful"]
    text: str
    #: The module or command that is missing, or the words for a connection that failed.
    lacks: str | None = None


def trouble_in(run: VerifierRun, script: str) -> Trouble | None:
    """`script` is the text of test.sh."""
    if run.value > 0:
        return None
    sign = _sign(run.output, script)
    if not run.failure or (sign and sign.kind == "unfetched"):
        return sign
    last = run.output.strip().rpartition("\n")[2][-300:]
    text = f"{run.failure}: {sign.text if sign else last}".removesuffix(": ")
    return Trouble("hung" if run.hung else "no reward", text, sign.lacks if sign else None)


def _sign(output: str, script: str) -> Trouble | None:
    lines, ran = [line.strip()[:300] for line in output.splitlines()], _TESTS_RAN.search(output)
    modules = [(found[1], line) for line in lines if (found := _NO_MODULE.search(line))]
    commands = [(found[1], line) for line in lines if not ran and (found := _NO_COMMAND.search(line))]
    failed = [line for line in lines if FAILED_DOWNLOAD.search(line) and not _APT_WARNING.search(line)]
    after = f", after: {failed[-1]}" if failed else ""
    # A module need not have its package's name.
    not_installed = any(map(_NOT_INSTALLED.search, lines))
    wanted = {*RUNNERS, *_installed_by(script)}
    for name, line in (*commands, *modules):
        if not_installed or name.lower().replace("-", "_") in wanted:
            return Trouble("unfetched", line + after)
    if not ran and (downloads := [line for line in failed if not _LOCAL.search(line)]):
        return Trouble("unfetched", downloads[-1])
    if missing := modules or commands:
        return Trouble("doubtful", missing[-1][1], missing[-1][0])
    return Trouble("doubtful", failed[-1], failed[-1]) if failed and not ran else None


def _installed_by(script: str) -> set[str]:
    lines = _INSTALLS.findall(script.replace("\\\n", " ").lower())
    return {word.replace("-", "_") for line in lines for word in re.findall(r"[\w-]+", line)}
