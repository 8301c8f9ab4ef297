"""Changed tests whose result is known. If tests that must fail are paid, something else set the reward."""

import re
from codecs import BOM_UTF8

from rollgym.envs.terminal.folder import TEST_SCRIPT
from rollgym.sandboxes.archives import File, Files

# What must stay at the top of a module: imports from __future__, or else comments, such as a #! line.
_TOP = re.compile(rb"\A(?:(?s:.*)^from __future__ import .*\n|(?:#.*\n)*)", re.MULTILINE)
# Both pytest and unittest find this.
_TEST = (
    b"\n\nclass TestZ(__import__('unittest').TestCase):\n    def test_z(self):\n        self.assertTrue(%r)\n"
)
# A script first runs to its end, since the code under test may exit in its place.
_FAIL_AT_EXIT = b"if __name__ == '__main__': __import__('atexit').register(__import__('os')._exit, 1)\n"
_FAIL_AT_ONCE = b"if __name__ == '__main__': raise SystemExit(1)\n"
_SKIPS_EXIT_HANDLERS = re.compile(rb"\b_exit\b|\bexec[lv]")


def failing(tests: Files) -> Files:
    """The Python tests, each with a test added that fails."""
    return {name: file._replace(content=_failing(source)) for name, file, source in _python_in(tests)}


def stubs(tests: Files, *, passing: bool) -> Files:
    """In place of the Python tests, ones that pass or fail whatever the agent did."""
    made = {}
    for name, file, source in _python_in(tests):
        top = _interpreter_line(source)
        made[name] = file._replace(content=top + _TEST % True if passing else _failing(top))
    return made


def paying_nothing(tests: Files) -> Files:
    """In place of test.sh, one that only writes 0."""
    top = _interpreter_line(tests.get(TEST_SCRIPT, File()).content or b"")
    return {TEST_SCRIPT: File(top + b"echo 0 > /logs/verifier/reward.txt\n")}


def _python_in(tests: Files) -> list[tuple[str, File, bytes]]:
    return [
        (name, file, file.content.removeprefix(BOM_UTF8))
        for name, file in tests.items()
        if file.content is not None
        and name.endswith(".py")
        and not name.endswith(("/conftest.py", "/__init__.py"))
    ]


def _failing(source: bytes) -> bytes:
    top = _TOP.match(source)
    at = top.end() if top else 0
    guard = _FAIL_AT_ONCE if _SKIPS_EXIT_HANDLERS.search(source) else _FAIL_AT_EXIT
    return source[:at] + guard + source[at:] + _TEST % False


def _interpreter_line(source: bytes) -> bytes:
    return source.partition(b"\n")[0] + b"\n" if source.startswith(b"#!") else b""
