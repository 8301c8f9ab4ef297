"""A help desk: the policy talks to a simulated customer and calls tools, and a judge grades the talk.

rollgym run examples/13_simulated_user.py:HelpDesk --tasks TASKS --policy POLICY --out DIR --set chat=URL
A task: {"prompt": "Where is my kettle?", "goal": "Your order is A7. If it is lost, you want a refund."}
If the chat API needs a key, put it in CUSTOMER_API_KEY.
"""

import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rollgym import ChatModel, Judge, Message, Observation, ToolEnv, ToolError, tool

ORDERS = {"A7": "lost in the post", "B2": "delivered"}
CUSTOMER = "You are a shop's customer. {} Write one short message. Once you have no more to ask, write DONE."
RUBRIC = {"The assistant was polite.": 1, "It refunded the order if it was lost, and otherwise did not.": 3}


@dataclass
class Options:
    chat: str
    model: str | None = None


class HelpDesk(ToolEnv[Options]):
    @tool
    def look_up(self, order: str) -> str:
        """Gives an order's status."""
        return ORDERS.get(order, "no such order")

    @tool
    def refund(self, order: str) -> str:
        """Refunds an order."""
        if order not in ORDERS:
            raise ToolError("no such order")
        self.refunded.append(order)
        return "refunded"

    tools = (look_up, refund)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        customer = ChatModel(options.chat, options.model, api_key=os.environ.get("CUSTOMER_API_KEY"))
        async with customer, Judge(customer, RUBRIC) as judge:
            yield customer, judge

    async def areset(self, task, *, seed=None):
        prompt = await super().areset(task, seed=seed)
        self.talk, self.refunded, self.turn = [Message("user", task.prompt)], [], prompt.turn
        return prompt

    async def astep(self, action):
        if results := await super().astep(action):
            return results
        self.talk.append(Message("assistant", action.reply.removesuffix("</answer>").split("<answer>")[-1]))
        # To the customer's model, the policy is the user.
        seen = [Message("user" if m.role == "assistant" else "assistant", m.content) for m in self.talk]
        customer, _ = self.resources
        said = await customer.reply([Message("system", CUSTOMER.format(self.task.extra["goal"])), *seen])
        if said.strip(".") == "DONE":
            return None
        self.talk.append(Message("user", said))
        return Observation([self.talk[-1]], self.turn)

    async def grade(self, answer):
        _, judge = self.resources
        return await judge.grade(self.talk, reference={"orders": ORDERS, "refunded": self.refunded})
