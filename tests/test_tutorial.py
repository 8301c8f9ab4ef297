"""Steps 1 to 3 of the tutorial, from its own code blocks."""

import io
import re
import shlex
from pathlib import Path

import pytest

from tests.support import ROOT

TEXT = (ROOT / "docs/tutorial.md").read_text("utf-8")


def blocks(step):
    return re.findall(r"```\w+\n(.*?)```", TEXT.split(f"\n## {step}. ")[1].split("\n## ")[0], re.DOTALL)


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in zip(re.findall(r"this as `(.+)`", TEXT), blocks(1), strict=False):
        Path(name).write_text(text)


def test_the_shop_is_played_by_hand(cli, monkeypatch):
    command, typed = blocks(2)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status, out, _ = cli(*shlex.split(command)[1:])
    assert status == 0
    assert re.search("Error: the shop sells.*<result>240</result>.*reward 1.0", out, re.DOTALL)


def test_the_checks_pass(cli):
    (*_, check), (_, *probe) = map(shlex.split, blocks(3)[0].splitlines())
    exec(check, {})
    assert cli(*probe)[0] == 0


def test_the_checks_catch_the_lenient_grade(cli):
    (*_, check), (_, *probe) = map(shlex.split, blocks(3)[0].splitlines())
    [edit] = re.findall(r"change `(.+?)` to `(.+?)`", TEXT)
    Path("shop.py").write_text(Path("shop.py").read_text().replace(*edit))
    with pytest.raises(AssertionError, match="many answers at once"):
        exec(check, {})
    assert cli(*probe)[0] == 1
