import pytest

from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox


@pytest.fixture
async def sandbox():
    async with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def run(sandbox):
    async def run(source, stdin="", **caps):
        return await sandbox.run(Program(source), stdin.encode(), Caps(**caps))

    return run
