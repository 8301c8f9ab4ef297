import asyncio
import threading
from contextlib import aclosing
from itertools import islice

import pytest

from rollgym.concurrency.batching import Batcher
from tests.support.serving import until


class Doubler:
    """Records its batches of two, and holds them while `go` is clear."""

    def __init__(self):
        self.batches, self.go = [], threading.Event()
        self.go.set()
        self.batcher = Batcher("doubler", lambda waiting: list(islice(waiting, 2)), self.run)

    def run(self, batch):
        self.batches.append(batch)
        assert self.go.wait(30)
        if "crash" in batch:
            raise RuntimeError("a bug")
        return [self.outcome(job) for job in batch]

    def outcome(self, job):
        if job == "slow" and len(self.batches) < 3:
            return None
        return ValueError("refused") if job == "bad" else job * 2


async def test_an_unfinished_job_stays_while_others_come_and_go():
    doubler = Doubler()
    async with aclosing(doubler.batcher) as batcher:
        assert await asyncio.gather(*map(batcher.submit, ["slow", 0, 1, 1])) == ["slowslow", 0, 2, 2]
    assert doubler.batches == [["slow", 0], ["slow", 1], ["slow"]]


async def test_an_error_reaches_its_own_job_or_batch_and_no_other():
    async with aclosing(Doubler().batcher) as batcher:
        outcomes = await asyncio.gather(
            *map(batcher.submit, ["bad", 1, "crash", 2, 3]), return_exceptions=True
        )
    assert list(map(str, outcomes)) == ["refused", "2", "a bug", "a bug", "6"]


async def test_a_cancelled_job_is_withdrawn_whether_it_waits_or_runs():
    doubler = Doubler()
    doubler.go.clear()
    async with aclosing(doubler.batcher) as batcher:
        running, kept, waiting, last = map(batcher.submit, [1, 2, 3, 4])
        await until(lambda: doubler.batches)
        running.cancel()
        waiting.cancel()
        await until(lambda: list(batcher) == [2, 4])
        doubler.go.set()
        assert (await kept, await last, len(batcher)) == (4, 8, 0)
    assert doubler.batches == [[1, 2], [4]]


async def test_closing_leaves_no_caller_waiting_and_no_thread():
    doubler = Doubler()
    doubler.go.clear()
    future = doubler.batcher.submit(1)
    await until(lambda: doubler.batches)
    closing = asyncio.create_task(doubler.batcher.aclose())
    with pytest.raises(asyncio.CancelledError):
        await future
    doubler.go.set()
    await closing
    assert not [thread for thread in threading.enumerate() if "doubler" in thread.name]
    async with aclosing(doubler.batcher) as batcher:
        assert await batcher.submit(5) == 10
