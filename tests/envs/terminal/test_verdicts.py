"""The parts of the grade that need no container."""

import io
import tarfile

import pytest

from rollgym.envs.terminal.signs import trouble_in
from rollgym.envs.terminal.trial import confined
from rollgym.envs.terminal.verifier import VerifierRun
from rollgym.sandboxes.archives import File, pack, unpack
from rollgym.sandboxes.container import ContainerBroken

SCRIPT = "apt-get update\npip install -q \\\n  rich-text==2\nuvx pytest /tests"
NO_HOST = "curl: (6) Could not resolve host: a.example"


NO_MODULE = "E   ModuleNotFoundError: No module named '{}'\n1 error in 0.1s".format
NO_PACKAGE = "ERROR: No matching distribution found for pyyaml"


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("/tests/test.sh: line 4: uvx: command not found", "unfetched"),
        ("/usr/bin/python3: No module named pytest", "unfetched"),
        (NO_MODULE("rich_text"), "unfetched"),
        (f"{NO_PACKAGE}\n{NO_MODULE('yaml')}", "unfetched"),
        (NO_HOST, "unfetched"),
        (f"{NO_HOST}\n{NO_MODULE('app')}", "doubtful"),
        ("sh: 1: their-tool: not found", "doubtful"),
        ("URLError: <urlopen error [Errno 111] Connection refused>", "doubtful"),
        ("", None),
        ("wrong answer", None),
        ("  Temporary failure resolving 'a.example'\nW: Failed to fetch http://a.example/x\nwrong", None),
        (f"{NO_HOST}\n== 2 failed in 0.1s ==", None),
        (f"{NO_HOST}\nRan 3 tests in 1s", None),
    ],
)
def test_signs_that_tests_which_wrote_0_never_ran(output, kind):
    trouble = trouble_in(VerifierRun({"reward": 0}, 0, output), SCRIPT)
    assert (trouble and trouble.kind) == kind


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


def test_hard_links_cannot_multiply_an_artifact():
    data = io.BytesIO(pack({"app/a": File(bytes(1 << 20))}))
    with tarfile.open(fileobj=data, mode="a") as archive:
        for number in range(300):
            link = tarfile.TarInfo(f"app/{number}")
            link.type, link.linkname = tarfile.LNKTYPE, "app/a"
            archive.addfile(link)
    with pytest.raises(ContainerBroken, match="over 256 MB"):
        unpack(data.getvalue())
