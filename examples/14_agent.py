"""An agent written for OpenAI's client, played as an environment. The agent does not change.

python examples/14_agent.py [POLICY [TOKENIZER]]
"""

import asyncio
import json
import sys

from openai import AsyncOpenAI

from rollgym import AgentEnv, Endpoint, Engine, Limits, Task

ORDERS = {"A17": "shipped", "B42": "delayed"}
LOOK_UP = {
    "name": "order_status",
    "description": "Looks up an order.",
    "parameters": {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
}


async def support_agent(client: AsyncOpenAI, question: str) -> str:
    """Knows nothing of rollgym."""
    messages = [
        {"role": "system", "content": "Look the order up. Then reply with its status, in one word."},
        {"role": "user", "content": question},
    ]
    while True:
        completion = await client.chat.completions.create(
            model="any", messages=messages, tools=[{"type": "function", "function": LOOK_UP}]
        )
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            order = str(json.loads(call.function.arguments).get("order"))
            status = ORDERS.get(order, "no such order")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": status})


class Support(AgentEnv):
    async def solve(self, task: Task, endpoint: Endpoint) -> float:
        async with AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key) as client:
            reply = await support_agent(client, task.prompt)
        return float(reply.strip(". ").lower() == task.answer)


async def main(policy: str = "hf:Qwen/Qwen2.5-0.5B-Instruct", tokenizer: str | None = None) -> None:
    task = Task(id="1", prompt="Where is my order B42?", answer="delayed")
    async with Engine(policy, Support, tokenizer=tokenizer, limits=Limits(turns=4, tokens=512)) as engine:
        episode = await engine.run(task)
    print(episode.text, "\nsequences:", len(episode.sequences), "reward:", episode.reward)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
