"""The built wheel, installed without extras into a new environment, and run from outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support import CORPUS, QUESTIONS, ROOT, SMOL, write_rows

pytestmark = pytest.mark.real
PIP = [sys.executable, "-m", "pip", "--quiet"]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("rollgym-*.whl")
    return wheel


@pytest.fixture(scope="module")
def core(wheel):
    venv.create(home := wheel.parent / "venv", symlinks=True)
    install = ["install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel]
    subprocess.run([*PIP, "--python", home / "bin/python", *install], check=True, env=CLEAN)
    assert not list(home.glob("lib/*/site-packages/torch"))

    def run(*arguments):
        command = [home / "bin/rollgym", *map(str, arguments)]
        return subprocess.run(command, cwd=wheel.parent, env=CLEAN, capture_output=True, text=True)

    return run


def test_the_core_install_plays_sandboxes_and_reports(core, tmp_path):
    tasks = write_rows(
        tmp_path / "t.jsonl", [{"question": "Echo.", "tests": [{"input": "1", "output": "1"}]}]
    )
    script = write_rows(tmp_path / "s.jsonl", [{"response": "```python\nprint(input())\n```"}])
    assert (
        core("run", "code", "--tasks", tasks, "--policy", f"script:{script}", "--out", "run").returncode == 0
    )
    assert "1.000" in core("report", "run", "--html", tmp_path / "page.html").stdout
    assert "showSegment" in (tmp_path / "page.html").read_text()


def test_the_core_install_grades_math(core, tmp_path):
    tasks = write_rows(tmp_path / "t.jsonl", [{"question": "Simplify $\\sqrt8$.", "answer": "2\\sqrt2"}])
    done = core("probe", "math", "--tasks", tasks)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("local", ["demo"]),
        ("local", ["index", CORPUS, "--out", "index", "--method", "dense"]),
        ("local", ["add-sids", SMOL, "--out", "model"]),
        ("local", ["best-of", "run", "--scorer", "hf:some/model"]),
        ("plot", ["best-of", "run", "--plot", "plot.png"]),
        (
            "ray",
            ["run", "math", "--tasks", QUESTIONS, "--policy", "script:s", "--out", "other", "--ray", "local"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_command_that_needs_an_extra_says_which(core, extra, command):
    done = core(*command)
    assert done.returncode == 2 and f'pip install ".[{extra}]"' in done.stderr, done.stderr


def test_the_demo_searches_and_audits_with_a_real_model(wheel, tmp_path):
    """The wheel's files, with this environment's PyTorch."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    program = "import rollgym.cli; print(rollgym.__file__); rollgym.cli.main(['demo'])"
    out = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert (
        out.startswith(str(tmp_path)) and "mask 0 | <information>Doc 1" in out and "mask 1 | <search>" in out
    )
    assert "audit passed: 8 episodes" in out and "recomputed" in out and "unchecked" not in out
