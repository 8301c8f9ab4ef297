import pytest

from rollgym.core.text import fenced
from rollgym.envs.code.env import Code


@pytest.fixture(scope="session")
def open_env():
    """An open environment for each set of options, since each starts a sandbox."""
    opened = {}

    def get(**options):
        if (key := repr(options)) not in opened:
            opened[key] = Code(**options)
        return opened[key]

    yield get
    for env in opened.values():
        env.close()


@pytest.fixture
def verdict(open_env):
    """Grades a program on a row, and checks that reward and metrics agree."""

    def grade(row, code, **options):
        env = open_env(**options)
        env.reset(options={"task": Code.task_from_row({"problem": "Solve it.", **row}, 0)})
        _, reward, _, _, info = env.step(fenced(code))
        [name] = [name for name, value in info["metrics"].items() if value and not name.startswith("tests")]
        assert reward == (name == "accepted")
        return name

    return grade
