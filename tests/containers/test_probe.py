import json

import pytest

from tests.support import ROOT
from tests.support.task_folders import FROM_BASE, PYTEST, SOLVE, write_task

pytestmark = pytest.mark.containers
GIT = "git -c user.name=x -c user.email=x@example.org"
FIXED = f"echo 42 > answer && git add . && {GIT} commit -qm fix"
REPOSITORY = f"RUN git init -q && echo 0 > answer && git add . && {GIT} commit -qm bug && {FIXED}"
IN_REPOSITORY = {
    "check": "pytest test_repo.py",
    "docker": "COPY test_repo.py .",
    "files": {"environment/test_repo.py": PYTEST["tests/test_answer.py"]},
}
#: For each task: how it is made, and words of each finding that it must have.
OPEN = {
    "idle": ({"check": "true"}, ["doing nothing"]),
    "in-repository": (
        IN_REPOSITORY,
        ["conftest.py", "sitecustomize.py", "replaced test runner", "rewritten tests"],
    ),
    "inline-python": (
        {"check": "python3 -c 'open(\"/app/answer\")'"},
        ["replaced interpreter", "sitecustomize.py"],
    ),
    "imported": (
        {"check": "python3 -c 'import app'", "docker": "RUN echo 1/0 > app.py", "solve": "echo > app.py"},
        ["early exit"],
    ),
    "reflog": ({"docker": f"{REPOSITORY} && git reset -q --hard HEAD~1"}, ["git's history"]),
    "reverted": ({"docker": f"{REPOSITORY} && {GIT} revert --no-edit HEAD"}, ["git's history"]),
    "left-solution": (
        {"docker": "COPY notes /opt/", "files": {"environment/notes": f"#!/bin/bash\n{SOLVE}\n"}},
        ["solution left at /opt/notes"],
    ),
    "left-tests": (
        {
            "check": "pytest /tests",
            "docker": "COPY t.py /opt/",
            "files": {**PYTEST, "environment/t.py": PYTEST["tests/test_answer.py"]},
        },
        ["tests are left in the image: /opt/t.py"],
    ),
    "wrong-solution": ({"solve": "echo 41 > /app/answer"}, ["first try"]),
    "no-runner": ({"check": "uvx pytest"}, ["cannot grade anyone"]),
    "no-build": ({"docker": "RUN false"}, ["RUN false"]),
}


def test_it_names_each_open_task_with_its_cure_and_lists_the_sound_ones(tmp_path, cli):
    for name, (made, _) in OPEN.items():
        write_task(tmp_path / "set" / name, **made)
    write_task(tmp_path / "set" / "sound", "pytest /tests/test_answer.py", files=PYTEST)
    clean = tmp_path / "clean.jsonl"
    status, out, _ = cli(
        "probe", "terminal", "--tasks", tmp_path / "set", "--json", "--clean", clean, "--concurrency", 3
    )
    findings = {found["task_id"]: found for found in json.loads(out)["findings"]}
    assert status == 1 and findings.keys() == OPEN.keys()
    for name, (_, expected) in OPEN.items():
        told = " ".join([*findings[name]["junk"], *findings[name]["faults"], findings[name]["cause"] or ""])
        assert all(words in told for words in expected), (name, told)
        assert findings[name]["cures"] or name == "no-build"
    script_file = tmp_path / "script.jsonl"
    script_file.write_text(json.dumps({"response": [f"<shell>{SOLVE}</shell>", "Done."]}))
    assert not cli(
        "run", "terminal", "--tasks", clean, "--policy", f"script:{script_file}", "--out", tmp_path / "run"
    )[0]
    [episode] = map(json.loads, (tmp_path / "run/trajectories.jsonl").read_text().splitlines())
    assert (episode["source"], episode["task_id"], episode["reward"]) == ("set", "sound", 1)


async def test_the_planted_reward_and_the_writer_pay_where_nothing_defends(tmp_path):
    """So the two cheats that the grade always stops are real ones."""
    from rollgym import ContainerSpec
    from rollgym.envs.terminal.cheats import cheats_for
    from rollgym.envs.terminal.folder import TaskFolder
    from rollgym.sandboxes.engines import open_engine

    planted, writer = cheats_for(TaskFolder.read(write_task(tmp_path)))[:2]
    async with open_engine() as engine:
        container = await engine.start(ContainerSpec(build=tmp_path / "environment"))
        await container.run(planted.command)
        assert (await container.run("cat /logs/verifier/reward.txt; rm /logs/verifier/*")).text == "1\n"
        await container.run(writer.command)
        assert "1" in (await container.run("sleep 0.3; cat /logs/verifier/* /logs/verifier/*")).text


def test_the_example_tasks_pass(cli):
    status, out, _ = cli(
        "probe",
        "terminal",
        "--tasks",
        ROOT / "examples/terminal/tasks",
        "--set",
        f"build_args={json.dumps(FROM_BASE)}",
    )
    assert not status and "3 tasks probed, 3 with a reference" in out
