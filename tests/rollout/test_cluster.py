"""How groups are handed out, with stand-ins for the actors. Real Ray is in tests/installed."""

import asyncio
from types import SimpleNamespace

import pytest

from rollgym import Task
from rollgym.rollout.ray import cluster


class Actor:
    def __init__(self, deaths=0):
        self.deaths = deaths
        self.play = SimpleNamespace(remote=self._play)
        self.open = SimpleNamespace(remote=lambda: asyncio.sleep(0))

    async def _play(self, task, samples, group_seed):
        await asyncio.sleep(0.001)
        if self.deaths:
            self.deaths -= 1
            raise cluster._Lost(RuntimeError("killed"), for_good=False)
        return [(task.id, sample) for sample in samples]


@pytest.mark.parametrize("deaths", [0, 5])
async def test_streams_at_once_each_get_every_episode_once(monkeypatch, deaths):
    monkeypatch.setattr(cluster, "_result", lambda call: call)
    engine = cluster.Cluster(None, "auto", 2, 0, 600)
    for actor in (Actor(), Actor(deaths)):
        engine._wake(actor)
    await engine._next_done({})
    tasks = [Task(id=f"{n:02}", prompt="q") for n in range(20)]

    async def play():
        groups = ((task, [0, 1], 0) for task in tasks)
        return sorted([episode async for episode in engine.play(groups, 2)])

    whole = [(task.id, sample) for task in tasks for sample in range(2)]
    assert await asyncio.gather(play(), play()) == [whole, whole]
