"""A tool, an environment that offers it, and a group of episodes.

python examples/03_tool_environment.py [POLICY]
"""

import asyncio
import sys

from rollgym import Engine, Limits, Task, ToolEnv, ToolError, tool

SKIES = {"corvane": "sunny", "skerrin": "foggy"}


@tool
async def weather(city: str) -> str:
    """Today's weather in a city."""
    if city.lower() not in SKIES:
        raise ToolError(f"no station in {city}")
    return SKIES[city.lower()]


class WeatherQA(ToolEnv):
    tools = (weather,)

    async def grade(self, answer: str) -> float:
        return float(answer.lower() == self.task.answer)


async def main(policy: str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    task = Task(id="1", prompt="In one word, how is the weather in Skerrin?", answer="foggy")
    async with Engine(policy, WeatherQA, limits=Limits(turns=4, tokens=256)) as engine:
        async for episode in engine.stream([task], n=2):
            print(f"reward {episode.reward}, {sum(episode.loss_mask)} sampled tokens: {episode.text!r}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
