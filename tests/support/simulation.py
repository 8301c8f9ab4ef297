"""Model servers with a prefix cache and a speed, and an event loop on which waiting takes no time.

`python -m benchmarks.scheduling model` holds the cache to real SGLang's, request by request.
"""

import asyncio
import heapq
import itertools
import selectors
import time
import zlib
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from rollgym import Generation, Policy
from rollgym.concurrency import deadlines, stopwatch
from rollgym.policies.policy import WeightSpan
from rollgym.policies.served.caches import pooled
from rollgym.policies.served.fleet import Fleet


class _Skipping(selectors.DefaultSelector):
    now = 0.0
    threads = 0

    def select(self, timeout=None):
        if self.threads:
            return super().select(timeout and 0.01)
        # The first file is the loop's own. Any other is a socket, whose data may still be on its way.
        if not (ready := super().select(0.001 if timeout and len(self.get_map()) > 1 else 0)):
            assert timeout is not None, "everything waits, and no timer is left"
            self.now += timeout
        return ready


class _SkippingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.skipping = _Skipping()
        super().__init__(self.skipping)

    def time(self):
        return self.skipping.now

    def run_in_executor(self, *arguments):
        def done(_):
            self.skipping.threads -= 1

        self.skipping.threads += 1
        future = super().run_in_executor(*arguments)
        future.add_done_callback(done)
        return future


def simulate(coroutine):
    """Run it on a clock that jumps to the next timer. Episodes' stopwatches and limits follow that clock."""
    loop = _SkippingLoop()
    clock = SimpleNamespace(monotonic=loop.time, perf_counter=time.perf_counter)
    with patch.object(stopwatch, "time", clock), patch.object(deadlines, "time", clock):
        try:
            return loop.run_until_complete(coroutine)
        finally:
            loop.close()


@dataclass(eq=False)
class _Node:
    ids: list
    parent: "_Node | None"
    children: dict = field(default_factory=dict)
    used: int = 0
    locks: int = 0


class RadixCache:
    """A tree of prefixes. It evicts whole leaves, the longest unused first, and none of a running request."""

    def __init__(self, capacity):
        self.capacity, self.size, self.locked = capacity, 0, 0
        self._root, self._leaves, self._ticks = _Node([], None), {}, itertools.count()

    def match(self, ids):
        """The node at the end of the longest cached prefix, and that prefix's length."""
        node, at, tick = self._root, 0, next(self._ticks)
        while at < len(ids) and (child := node.children.get(ids[at])):
            child.used = tick
            own = ids[at : at + len(child.ids)]
            if own != child.ids:
                same = next((n for n, token in enumerate(own) if token != child.ids[n]), len(own))
                child = self._split(child, same)
            node, at = child, at + len(child.ids)
        return node, at

    def insert(self, ids):
        node, at = self.match(ids)
        if at == len(ids):
            return node
        leaf = node.children[ids[at]] = _Node(ids[at:], node, used=next(self._ticks))
        self._leaves.pop(node, None)
        self._leaves[leaf] = None
        self.size += len(leaf.ids)
        return leaf

    def lock(self, node, change):
        while node.parent:
            self.locked += len(node.ids) * (bool(node.locks + change) - bool(node.locks))
            node.locks += change
            node = node.parent

    def shrink_to(self, size):
        if self.size <= size:
            return
        leaves = [(leaf.used, id(leaf), leaf) for leaf in self._leaves if not leaf.locks]
        heapq.heapify(leaves)
        while leaves and self.size > size:
            *_, leaf = heapq.heappop(leaves)
            parent = leaf.parent
            del parent.children[leaf.ids[0]], self._leaves[leaf]
            self.size -= len(leaf.ids)
            if parent.parent and not parent.children:
                self._leaves[parent] = None
                if not parent.locks:
                    heapq.heappush(leaves, (parent.used, id(parent), parent))

    def _split(self, node, at):
        upper = _Node(node.ids[:at], node.parent, {node.ids[at]: node}, node.used, node.locks)
        node.parent.children[node.ids[0]] = upper
        node.ids, node.parent = node.ids[at:], upper
        return upper


class Speed(NamedTuple):
    """In seconds. A step of decoding gives each running request a token."""

    prefill_token: float
    step: float
    step_per_request: float = 0.0
    step_per_token: float = 0.0


@dataclass(eq=False)
class _Job:
    ids: list
    reply: list
    done: asyncio.Future
    cached: int = 0
    sampled: int = 0
    node: _Node | None = None


class SimulatedServer:
    """Takes requests in order while they fit, prefills before it decodes, and decodes all in one batch."""

    def __init__(self, capacity, speed):
        self.cache, self.speed, self.version = RadixCache(capacity), speed, "0"
        self._waiting, self._running, self._working = deque(), [], None
        self.prefilled, self.busy_seconds = 0, 0.0

    async def generate(self, ids, reply):
        """Returns how many of the ids were cached."""
        assert len(ids) + len(reply) <= self.cache.capacity
        job = _Job(ids, reply, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        await asyncio.shield(job.done)
        return job.cached

    async def _work(self):
        while self._waiting or self._running:
            if begun := list(iter(self._begin_next, None)):
                tokens = sum(len(job.ids) - job.cached for job in begun)
                self.prefilled += tokens
                seconds, stepped = tokens * self.speed.prefill_token, begun
            else:
                stepped = self._running
                context = sum(len(job.ids) + job.sampled for job in stepped)
                seconds = len(stepped) * self.speed.step_per_request + context * self.speed.step_per_token
            self.busy_seconds += seconds + self.speed.step
            await asyncio.sleep(seconds + self.speed.step)
            for job in list(stepped):
                job.sampled += 1
                if job.sampled == len(job.reply):
                    self._end(job)
            self.cache.shrink_to(self.cache.capacity - sum(job.sampled for job in self._running))

    def _begin_next(self):
        if not self._waiting:
            return None
        job, cache = self._waiting[0], self.cache
        node, job.cached = cache.match(job.ids[:-1])  # the last token is always computed
        cache.lock(node, +1)
        new = len(job.ids) - job.cached
        fits = cache.locked + new + sum(len(one.reply) for one in (job, *self._running)) <= cache.capacity
        if fits:
            cache.shrink_to(cache.capacity - new - sum(one.sampled for one in self._running))
            job.node = cache.insert(job.ids)
            cache.lock(job.node, +1)
            self._running.append(self._waiting.popleft())
        cache.lock(node, -1)
        return job if fits else None

    def _end(self, job):
        self._running.remove(job)
        self.cache.insert(job.ids + job.reply[:-1])  # the last token was never fed back
        self.cache.lock(job.node, -1)
        job.done.set_result(None)


class SimulatedPolicy(Policy):
    """Writes words that its request's ids and seed decide, up to its cap. Several may share servers.

    With `route`, it is behind a router, which gives a server for each routing key.
    """

    def __init__(self, servers, tells=("size", "cached"), route=None):
        self.model, self.concurrency = "simulated", 512 * len(servers)
        self.servers, self.tells, self.route = servers, tells, route
        self.moves = Counter()
        self._fleet = Fleet(patience=0)
        self._fleet.use(servers)

    async def start(self, tokenizer):
        self._words = tokenizer.encode_text(" one two three four five six seven eight nine ten")
        return tokenizer

    async def cache_sizes(self):
        sizes = [server.cache.capacity for server in self.servers]
        return [size if "size" in self.tells else None for size in ([pooled(sizes)] if self.route else sizes)]

    def place(self, key, server):
        if not self.route:
            self._fleet.place(key, server)

    def reroute(self, key):
        self.moves[key] += 1
        return bool(self.route)

    def release(self, key):
        self._fleet.release(key)

    def reply_to(self, request):
        seed = zlib.crc32(array("q", request.ids[-64:]), request.seed + len(request.ids))
        return [self._words[zlib.crc32(b"%d" % n, seed) % 10] for n in range(request.max_tokens)]

    async def generate(self, request):
        async def attempt(server, pending):
            server = self.route((request.key, self.moves[request.key])) if self.route else server
            reply = self.reply_to(request)
            cached = await server.generate(request.ids, reply)
            return Generation(
                reply,
                [-token / 1000 for token in reply],
                "length",
                weight_versions=(WeightSpan(server.version, 0, len(reply)),),
                cached_tokens=cached if "cached" in self.tells else None,
            )

        return await self._fleet.generate(request.key, attempt)
