"""How many episodes end while one request to an agent's endpoint waits. docs/agents.md has the method.

python -m benchmarks.waiting
"""

import asyncio
import time

import aiohttp

from benchmarks.figures import report
from rollgym import AgentEnv, Engine, ScriptPolicy, Task
from rollgym.runs.runner import run_on_fast_loop

EPISODES, AGENTS = 4000, 512


async def most_overtaken():
    ended = most = 0

    class Asking(AgentEnv):
        async def solve(self, task, endpoint):
            nonlocal ended, most
            before = ended
            body = {"messages": [{"role": "user", "content": task.prompt}]}
            headers = {"Authorization": f"Bearer {endpoint.key}"}
            async with http.post(f"{endpoint.url}/chat/completions", json=body, headers=headers) as response:
                assert response.status == 200, await response.text()
                await response.read()
            most = max(most, ended - before)
            ended += 1
            return 1.0

    async with (
        Engine(ScriptPolicy(["Hello."]), Asking, concurrency=AGENTS) as engine,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        started = time.process_time()
        async for episode in engine.stream([Task(id=n, prompt="Hello?") for n in range(EPISODES)]):
            assert episode.reward == 1, episode
        return most, 1000 * (time.process_time() - started) / EPISODES


if __name__ == "__main__":
    for loop, run in (("asyncio", asyncio.run), ("uvloop", run_on_fast_loop)):
        most, cpu = run(most_overtaken())
        print(f"  {loop}: {most} episodes ended during one request, {cpu:.2f} ms of CPU an episode")
        report(f"Those episodes over the number of agents, on {loop}", most / AGENTS, at_most=2)
