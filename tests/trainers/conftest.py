import asyncio

import pytest

from rollgym.trainers import player


@pytest.fixture
async def close_players():
    """A trainer's process keeps its engines to the end, but a test's must not."""
    yield
    for slot in [slot for slot in player._opened if slot[0] is asyncio.get_running_loop()]:
        if isinstance(opened := await player._opened.pop(slot), player.Player):
            await opened.close()
