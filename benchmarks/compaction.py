"""How the CPU time of an episode under `when_full` grows with its turns.

python -m benchmarks.compaction
"""

import asyncio
import gc
import time
import zlib

from benchmarks.figures import report
from benchmarks.stand_in import MODEL
from rollgym import Engine, Generation, Limits, Policy, Task, ToolEnv, tool
from rollgym.policies.tokenizer import Tokenizer

FEW, MANY = 400, 1200
#: The context's tokens for each turn. The turns and their stubs fill most of it in the end.
ROOM = 24


@tool
def look(thing: str) -> str:
    """Describe a thing."""
    return f"{thing} is " + "very " * 100 + "plain."


class Looking(ToolEnv):
    tools = (look,)

    async def grade(self, answer):
        return 1.0


class Looker(Policy):
    borrows_ids = True

    async def start(self, tokenizer):
        self.look, self.summary = map(tokenizer.encode_text, ("<look>oak</look>", "All is plain.</summary>"))
        return tokenizer

    async def generate(self, request):
        ids = self.summary if "</summary>" in request.stop else self.look
        return Generation(list(ids), [-0.5] * len(ids), "stop")


async def cpu_seconds(tokenizer, when_full, turns, context):
    limits = Limits(turns=turns, context=context, when_full=when_full)
    async with Engine(Looker(), Looking, tokenizer=tokenizer, limits=limits) as engine:
        started = time.process_time()
        episode = await engine.run(Task(id=0, prompt="Look around."))
        seconds = time.process_time() - started
    assert episode.reason == "turns", episode.reason
    checksum = zlib.crc32(repr([(one.prompt, one.response_ids) for one in episode.sequences]).encode())
    print(f"  {turns} turns, {len(episode.sequences)} sequences: {seconds:.2f} s, checksum {checksum:08x}")
    return seconds


if __name__ == "__main__":
    tokenizer = Tokenizer.load(MODEL)
    gc.disable()
    for when_full, contexts in (
        ("drop_results", (ROOM * FEW, ROOM * MANY)),
        ("summarize", (100 * FEW, 100 * MANY)),
        ("summarize", (1000, 1000)),
    ):
        few, many = (
            asyncio.run(cpu_seconds(tokenizer, when_full, turns, context))
            for turns, context in zip((FEW, MANY), contexts, strict=True)
        )
        report(f"{when_full}, contexts of {contexts}: CPU for 3 times the turns", many / few, at_most=4)
