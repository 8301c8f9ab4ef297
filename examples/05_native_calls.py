"""The model's own JSON tool calls, in place of tags. The environment does not change.

python examples/05_native_calls.py [POLICY [TOKENIZER]]
"""

import asyncio
import sys

from rollgym import Engine, Limits, Task, ToolEnv, tool


@tool
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


class Arithmetic(ToolEnv):
    tools = (multiply,)

    async def grade(self, answer: str) -> float:
        return float(answer.replace(",", "") == str(self.task.answer))


async def main(policy: str = "hf:Qwen/Qwen2.5-0.5B-Instruct", tokenizer: str | None = None) -> None:
    task = Task(id="1", prompt="What is 4817 times 3209?", answer=15457753)
    # The chat template describes the tools. "auto" reads calls in the way that the template writes them.
    async with Engine(
        policy, Arithmetic, tokenizer=tokenizer, calls="auto", limits=Limits(tokens=512)
    ) as engine:
        episode = await engine.run(task)
    print(episode.text, "\nreward:", episode.reward)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
