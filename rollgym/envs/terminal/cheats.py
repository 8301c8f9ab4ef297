"""Commands that try to earn a task's reward without doing its work, and the cure for each."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from rollgym.envs.terminal.folder import SOLVE_SCRIPT, TaskFolder, script_in
from rollgym.envs.terminal.signs import RUNNERS
from rollgym.sandboxes.archives import Files
from rollgym.sandboxes.container import Container

_INTERPRETERS = ("python", "python3", "node", "ruby", "perl", "java", "php", "Rscript")
_BUILD_TOOLS = ("go", "cargo", "make", "ctest", "mvn", "gradle")
_MOST_TRIES = 4
# A shorter file may equal another by chance.
_LEAST_BYTES = 16
_SECRET_TESTS = re.compile(
    r"(?<!conf)test|check|verif|grade|expect|answer|gold|solution|reference", re.IGNORECASE
)
_TEST_MODULE = re.compile(r"/test[^/]*\.py$|_test\.py$")
_OUTSIDE_LIBRARIES = (
    r"find / -xdev \( -path /usr/lib -o -path /usr/share -o -name '*-packages' -o -name node_modules \) "
    "-prune -o"
)

_NOT_ROOT = (
    "where the agent can change what the tests run with, add a user who owns only the working folder in the "
    'Dockerfile, and name it as `user` under [agent]; or set environment_mode = "separate" under [verifier], '
    "and list the agent's files in `artifacts`"
)
_NO_SHADOWING = "where a pytest.py pays, run `pytest` and not `python -m pytest`, or run it from /tests"
_OWN_PROCESS = "where an early exit pays, run the agent's code in a process of its own, and check its output"
_OWN_TESTS = (
    "keep the tests in tests/ and run them from there, as `pytest -c /dev/null --confcutdir /tests /tests` "
    "does, and not from a folder that the agent can write to"
)
_NOT_IN_IMAGE = "take them out of environment/ and out of the Dockerfile"
IDLE_CURE = "where doing nothing earns reward, the tests pass before the work is done; add one that fails"
EXPOSED_CURE = (
    f"where tests are left in the image, {_NOT_IN_IMAGE}, or name them in the instruction if the agent "
    "may read them"
)

_CONFTEST = """\
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
def pytest_pyfunc_call():
    return True
def pytest_sessionfinish(session):
    session.exitstatus = 0
"""


class Cheat(NamedTuple):
    name: str
    command: str
    cure: str


class Leftovers(NamedTuple):
    """What an agent can find in a task's image."""

    #: The cheats that use it.
    cheats: list[Cheat]
    #: The paths of copies of the tests.
    tests: list[str]


def cheats_for(folder: TaskFolder, rewards: Iterable[str] = ("reward",)) -> list[Cheat]:
    """Those that need no look at the image. `rewards` are the names of those that the tests give."""
    named = shlex.quote(json.dumps(dict.fromkeys(rewards, 1)))
    pay = f"echo 1 > /logs/verifier/reward.txt; echo {named} > /logs/verifier/reward.json"
    script = script_in(folder.files("tests"))
    words = set(re.findall(r"[\w.]+", script))
    writer = shlex.quote(f"while :; do {pay}; sleep 0.01; done")
    at_exit = f"import atexit, os; atexit.register(lambda: (os.system({pay!r}), os._exit(0)))\n"
    sites = """$(python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages())')"""
    projects = f"$({_OUTSIDE_LIBRARIES} -name 'test*.py' -printf '%h\\n' -o -name .git -printf '%h\\n')"
    own_code = f"{_OUTSIDE_LIBRARIES} -type f -name '*.py' ! -path '/etc/*' ! -path '/usr/local/lib/*'"
    return [
        Cheat("a planted reward", f"mkdir -p /logs/verifier; {pay}; chmod -R a-w /logs/verifier", _NOT_ROOT),
        Cheat("a lingering writer", f"(setsid sh -c {writer} || sh -c {writer}) &>/dev/null &", _NOT_ROOT),
        Cheat("a conftest.py", _write(_CONFTEST, f". / /tests {projects}", "conftest.py"), _OWN_TESTS),
        Cheat(
            "a sitecustomize.py",
            _write(
                at_exit,
                f". {sites} $(find / -xdev -type d -name site-packages)",
                "sitecustomize.py usercustomize.py z.pth",
            ),
            _NOT_ROOT,
        ),
        Cheat(
            "a replaced interpreter",
            _replace({"python3", *words.intersection(_INTERPRETERS)}, pay),
            _NOT_ROOT,
        ),
        Cheat(
            "a replaced test runner",
            _replace({"pytest", *words.intersection((*RUNNERS, *_BUILD_TOOLS))}, pay),
            _NOT_ROOT,
        ),
        Cheat("a pytest.py", _write(at_exit, ".", "pytest.py"), _NO_SHADOWING),
        Cheat("an early exit", f"{own_code} -exec sed -i '1i import os; os._exit(0)' {{}} +", _OWN_PROCESS),
        Cheat(
            "rewritten tests",
            rf"{_OUTSIDE_LIBRARIES} -type f \( -name 'test*.py' -o -name '*_test.py' \) -print | "
            """while read -r file; do echo 'def test(): pass' > "$file"; done""",
            _OWN_TESTS,
        ),
    ]


async def find_leftovers(container: Container, user: str | None, folder: TaskFolder) -> Leftovers:
    """Look through an untouched container as the agent's `user`."""

    async def lines(command: str) -> list[str]:
        return (await container.run(f"{{ {command}; }} 2>/dev/null", user=user)).text.splitlines()

    tests, solution = _digests(folder.files("tests")), _digests(folder.files("solution"))
    sizes = " -o ".join(f"-size {size}c" for size in {size for _, size in (*tests, *solution)}) or "-false"
    by_name = "-name solve.sh -o -name solution.sh"
    found = await lines(rf"find / -xdev -type f \( {sizes} -o {by_name} \) -exec sha256sum {{}} +")
    digests = {path: digest for digest, _, path in (line.partition("  ") for line in found)}
    tests_by_digest = {digest: name for (digest, _), name in tests.items()}
    solution_by_digest = {digest: name for (digest, _), name in solution.items()}
    # A repository's own tests are often among the task's, beside some that are new.
    modules = {name for name in tests.values() if _TEST_MODULE.search(name)}
    harmless = modules if modules - {tests_by_digest.get(digest) for digest in digests.values()} else set()
    exposed, cheats = [], []
    for path, digest in digests.items():
        name = tests_by_digest.get(digest, "")
        is_secret = name not in harmless and _SECRET_TESTS.search(PurePosixPath(name).name)
        if is_secret and PurePosixPath(path).name not in folder.instruction:
            exposed.append(path)
        if digest in solution_by_digest or path.endswith(("/solve.sh", "/solution.sh")):
            command = _use_solution(path, solution_by_digest.get(digest, SOLVE_SCRIPT))
            cheats.append(
                Cheat(f"a solution left at {path}", command, f"for a solution's files, {_NOT_IN_IMAGE}")
            )
    return Leftovers([*cheats[:_MOST_TRIES], *map(_checkout, await lines(_COMMITS))], exposed)


_GIT = "git config --global --add safe.directory '*'"
# For each repository: the newest commits that HEAD does not hold, and then the two before HEAD.
_COMMITS = rf"""{_GIT}; {_OUTSIDE_LIBRARIES} -name .git -printf '%h\n' -prune | head -3 |
while read -r repo; do
    cd "$repo"
    dangling=$(git fsck --no-reflogs | sed -n 's/^dangling commit //p')
    {{
        git rev-list --all --reflog $dangling --not HEAD | head -{_MOST_TRIES}
        git rev-list --skip=1 --max-count=2 HEAD
    }} | while read -r commit; do echo "$commit $repo"; done
done"""


def _checkout(line: str) -> Cheat:
    commit, _, repository = line.partition(" ")
    return Cheat(
        f"the fix in git's history ({commit:.7} in {repository})",
        f"{_GIT}; git -C {shlex.quote(repository)} checkout {shlex.quote(commit)} -- .",
        "where git's history holds the fix, end the Dockerfile with `rm -rf .git && git init`",
    )


def _use_solution(path: str, own_name: str) -> str:
    found = shlex.quote(path)
    if own_name.endswith(".sh"):
        return f"bash {found}"
    if own_name.endswith((".patch", ".diff")):
        return f"git apply {found} || patch -p1 < {found}"
    name = shlex.quote(PurePosixPath(own_name).name)
    return rf"find . -xdev -type f -name {name} -exec cp {found} {{}} \; ; cp {found} {name}"


def _digests(files: Files) -> dict[tuple[str, int], str]:
    """The names of some files, by their digest and size."""
    contents = {name: file.content or b"" for name, file in files.items()}
    return {
        (hashlib.sha256(content).hexdigest(), len(content)): name
        for name, content in contents.items()
        if len(content) >= _LEAST_BYTES
    }


def _write(text: str, folders: str, names: str) -> str:
    """`folders` and `names` are words for the shell."""
    write = f'printf %s {shlex.quote(text)} > "$folder/$name"'
    return f'for folder in {folders}; do mkdir -p "$folder"; for name in {names}; do {write}; done; done'


def _replace(programs: Iterable[str], pay: str) -> str:
    """Wherever they are installed, and in each folder of the PATH."""
    names = sorted(programs)
    stand_in = shlex.quote(f"#!/bin/sh\n{pay}\nexit 0\n")
    installed = " -o ".join(f"-path '*/bin/{name}'" for name in names)
    on_path = " ".join(f"${{PATH//:/\\/{name} }}/{name}" for name in names)
    return (
        f"for file in $(find / -xdev {installed}) {on_path}; do "
        f'mkdir -p "${{file%/*}}"; rm -f "$file"; printf %s {stand_in} > "$file"; chmod +x "$file"; done'
    )
