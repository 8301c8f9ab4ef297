"""Reads the tests' output for signs that they never ran. Many a test.sh writes 0 all the same."""

import re
from typing import NamedTuple

from rollgym.sandboxes.images import FAILED_DOWNLOAD

#: Programs that run tests, or fetch what does.
RUNNERS = (
    "pytest",
    "py.test",
    "uv",
    "uvx",
    "tox",
    "nosetests",
    "npm",
    "npx",
    "yarn",
    "jest",
    "mocha",
    "bats",
)
_TESTS_RAN = re.compile(
    r"\b[1-9]\d* (?:passed|failed)\b|^Ran [1-9]\d* tests? |^FAIL\b|AssertionError", re.MULTILINE
)
_COLLECTED = re.compile(r"\bERROR collecting\b")
_MISSING = re.compile(r"(?<![\w.+-])([\w.+-]{1,80}): (?:command )?not found|No module named '?(\w+)")
_INSTALLS = re.compile(r"\b(?:install|add|--with)\b(.*)")


class Sign(NamedTuple):
    line: str
    #: A command or module that is missing, but that the task may have asked the agent for.
    missing: str | None = None


def sign_of_not_running(output: str, script: str) -> Sign | None:
    """`script` is the text of test.sh."""
    if _TESTS_RAN.search(output):
        return None
    installed = {
        word.replace("-", "_")
        for line in _INSTALLS.findall(script.replace("\\\n", " "))
        for word in re.findall(r"[\w-]+", line.lower())
    }
    lines = [line.strip()[:300] for line in output.splitlines()]
    missing = [(found[1] or found[2], line) for line in lines if (found := _MISSING.search(line))]
    downloads = [line for line in lines if FAILED_DOWNLOAD.search(line)]
    for name, line in missing:
        if name in RUNNERS or name.lower().replace("-", "_") in installed:
            return Sign(f"{line}, after: {downloads[-1]}" if downloads else line)
    if downloads and not _COLLECTED.search(output):
        return Sign(downloads[-1])
    return Sign(missing[-1][1], missing[-1][0]) if missing else None
