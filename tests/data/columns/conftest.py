import pytest

from rollgym import ToolEnv, make_env


class Own(ToolEnv):
    async def grade(self, answer):
        return 0


@pytest.fixture(params=["math", "search-r1", Own], ids=["math", "search-r1", "own"])
def read(request):
    """Reads one row, in each kind of environment."""

    def task_of(columns=None, **row):
        [task] = make_env(request.param).read_tasks([{"question": "How many?"} | row], columns=columns)
        return task

    return task_of
