"""The parts of the grade that need no container."""

import pytest

from rollgym.envs.terminal.signs import sign_of_not_running
from rollgym.envs.terminal.trial import confined
from rollgym.sandboxes.archives import File, pack, unpack

SCRIPT = "apt-get update\npip install -q \\\n  rich-text==2\nuvx pytest /tests"
NO_HOST = "curl: (6) Could not resolve host: a.example"


@pytest.mark.parametrize(
    ("output", "missing"),
    [
        ("/tests/test.sh: line 4: uvx: command not found", None),
        ("/usr/bin/python3: No module named pytest", None),
        (
            "ERROR collecting t.py\nE   ModuleNotFoundError: No module named 'rich_text'\n1 error in 0.1s",
            None,
        ),
        (NO_HOST, None),
        (f"{NO_HOST}\nERROR collecting t.py\nE   ModuleNotFoundError: No module named 'app'", "app"),
        ("sh: 1: their-tool: not found", "their-tool"),
    ],
)
def test_signs_that_tests_never_ran(output, missing):
    assert sign_of_not_running(output, SCRIPT).missing == missing


@pytest.mark.parametrize(
    "output", ["", "wrong answer", f"{NO_HOST}\n== 2 failed in 0.1s ==", f"{NO_HOST}\nRan 3 tests in 1s"]
)
def test_tests_that_ran_show_no_such_sign(output):
    assert sign_of_not_running(output, SCRIPT) is None


def test_an_artifact_brings_nothing_that_reaches_beyond_it():
    kept = {
        "app": File(),
        "app/a": File(b"1"),
        "app/d/up": File(link="../a"),
        "app/whole": File(link="/app/a"),
    }
    dropped = {
        "tests/test.sh": File(b""),
        "apple": File(b""),
        "app/out": File(link="../tests/expected"),
        "app/absolute": File(link="/tests"),
        "app/d/up/through": File(b""),
        "app/d/late": File(link="up/../../a"),
    }
    assert confined(unpack(pack(kept | dropped | {"app/../usr/bin/x": File(b"")})), "app") == kept
    assert unpack(b"no archive") == {}
