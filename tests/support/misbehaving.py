"""An environment that misbehaves in the way that its task's question names."""

import asyncio
import sys
import threading
import time
from collections import Counter

from rollgym import Generation, Policy, Reward, ToolEnv, Unavailable, tool

counts = Counter()
#: What a policy must write to meet each of them.
TURNS = ["<act>go</act>", "<answer>done</answer>"]


class Steady(Policy):
    async def start(self, tokenizer):
        self.turns = [tokenizer.encode_text(turn) for turn in TURNS]
        return tokenizer

    async def generate(self, request):
        ids = self.turns[request.turn]
        return Generation(ids, [-1.0] * len(ids), "stop")


class Misbehaving(ToolEnv):
    @tool(timeout=0.25)
    async def act(self, text: str) -> str:
        await self.misbehave("tool")
        await asyncio.sleep(0.01)
        return "x " * 200_000 if self.task.prompt == "huge" else "fine"

    tools = (act,)

    async def areset(self, task, *, seed=None):
        counts["began"] += 1
        await self.misbehave("areset")
        return await super().areset(task, seed=seed)

    async def astep(self, action):
        await self.misbehave("astep")
        return await super().astep(action)

    async def grade(self, answer):
        await self.misbehave("grade")
        return Reward(self.call_counts[1] == 0, {}, 0)

    async def aend(self):
        counts["ended"] += 1

    async def misbehave(self, here):
        how, _, where = self.task.prompt.partition(" in ")
        if where != here:
            return
        if how == "raise":
            raise KeyError("\x1b[2J")
        if how == "exit":
            sys.exit(0)
        if how == "outage":
            raise Unavailable("the service is out")
        if how == "cancelled":
            raise asyncio.CancelledError
        if how == "hang":
            await asyncio.Event().wait()
        if how == "hang a thread":
            await asyncio.to_thread(threading.Event().wait)
        if how == "block":
            print("blocking", file=sys.stderr, flush=True)
            time.sleep(3600)
        if how == "nap":
            time.sleep(0.6)
