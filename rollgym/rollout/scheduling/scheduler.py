"""Gives episodes room in the servers' caches, oldest group first, and makes the others wait between turns.

An episode that has room is *active* on one server. Nothing that has been sent is ever taken back.
"""

import asyncio
import logging
import math
from bisect import insort
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from rollgym.concurrency.cancelling import cancel_all
from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.policies.policy import Generation, Policy, Request
from rollgym.rollout.scheduling.demand import Demand, tokens_ahead
from rollgym.rollout.scheduling.forecast import HORIZON, Forecast
from rollgym.rollout.scheduling.traffic import Traffic

log = logging.getLogger(__name__)

#: An episode is admitted if the forecast then fills at most the first part of the share, and is paused only
#: beyond the second. The gap keeps a small error of the forecast from costing a context.
_ADMIT, _PAUSE = 0.9, 1.0
#: What the first agents are taken to need, before any has made a request.
_UNKNOWN_AGENT = 16_384
#: While episodes wait, the servers are asked for their sizes this often, since a router may gain workers.
_ASK_AGAIN_SECONDS = 60.0
#: How often the holds are checked, in the time that a server needs to refill its cache.
_TICKS = 32
_RANK = attrgetter("rank")


@dataclass(eq=False)
class _ServerPlan:
    number: int
    traffic: Traffic
    active: dict["Ticket", None] = field(default_factory=dict)
    #: What the last plan left over, less what newcomers have taken.
    free: float = 0.0
    #: A plan is made again after so many requests and endings, or when the share or a forecast has changed.
    events_until_plan: float = 0.0
    planned_for: tuple[float, int] | None = None

    @property
    def budget(self) -> float:
        return self.traffic.budget

    @property
    def unknown_agent(self) -> float:
        return min(_UNKNOWN_AGENT, self.budget / 5)

    def long_away(self, now: float) -> list["Ticket"]:
        """The active episodes that have asked nothing for longer than their room is worth holding."""
        pace = self.traffic.pace
        since = now - pace.refill_seconds
        return [
            ticket
            for ticket in self.active
            if not ticket.requests
            and ticket.idle_since < (since if ticket.demand.contexts else since - pace.start_seconds)
        ]


@dataclass(eq=False)
class _RankedGroup:
    key: Hashable
    rank: int
    #: Where its prompt is.
    server: _ServerPlan | None = None


class Ticket:
    """One episode's place with the scheduler. Call `wait` before each request, and `answered` after it."""

    def __init__(
        self,
        scheduler: "Scheduler",
        group: _RankedGroup,
        number: int,
        forecast: Forecast,
        stopwatch: Stopwatch,
    ) -> None:
        self._scheduler, self._stopwatch = scheduler, stopwatch
        self.group, self.rank, self.demand = group, (group.rank, number), Demand(forecast)
        #: Where it is active, or last was.
        self.server: _ServerPlan | None = None
        self.is_active = False
        #: Whether the last plan had no room for it, so that it is to pause before its next turn.
        self.is_surplus = False
        self.may_pause = True
        #: Set while it is in the queue.
        self.admitted: asyncio.Event | None = None
        self.requests, self.idle_since = 0, 0.0
        self._placed: dict[str, _ServerPlan] = {}

    async def wait_to_begin(self) -> None:
        """Wait for room before there is any request. An agent has no client yet that could time out."""
        await self._wait_for_room(math.inf)
        self.may_pause = False

    async def wait(self, request: Request, role: str, sequence: object, longest_pause: float) -> None:
        """Wait until the request may be sent, but for no more than `longest_pause` seconds."""
        scheduler, self.may_pause = self._scheduler, longest_pause > 0
        if self.server and not self.requests:
            pace = self.server.traffic.pace
            if self.demand.contexts:
                pace.note_tool_wait(scheduler.now() - self.idle_since)
            else:
                pace.note_start(scheduler.now() - self.idle_since)
        context = self.demand.note_request((request.key, role), sequence, request.ids, request.turn)
        scheduler.review(self)
        if not self.is_active:
            await self._wait_for_room(longest_pause)
        assert self.server is not None
        if self._placed.get(request.key) is not self.server:
            self._placed[request.key] = self.server
            scheduler.policy.place(request.key, self.server.number)
        self.requests += 1
        self.server.traffic.note_request(context, scheduler.now())

    def answered(self, key: str, role: str, reply: Generation | None) -> None:
        """`reply` is None if the request failed."""
        assert self.server is not None
        self.requests, self.idle_since = self.requests - 1, self._scheduler.now()
        context = self.demand.contexts[key, role]
        was_evicted = self.server.traffic.note_reply(
            context, reply, self.idle_since, is_full=self._scheduler.has_queue
        )
        # A router's worker that is too full is also slow, so it would keep its episodes and gain more.
        if was_evicted and self._scheduler.policy.reroute(key):
            context.expected = 0

    def wake(self) -> None:
        """End any pause, as for an abort."""
        if self.admitted:
            self._scheduler.activate(self)

    def finish(self) -> None:
        """The episode has taken its last turn, and needs no room while it is graded."""
        if self.demand.contexts:
            self.demand.forecast.note_end(self.demand.turn)
        self.close()

    def close(self) -> None:
        self._scheduler.remove(self)

    async def _wait_for_room(self, seconds: float) -> None:
        give_up_at = self._scheduler.now() + seconds
        while not self.is_active:
            self._scheduler.request_room(self)
            if self.admitted and seconds > 0:
                with self._stopwatch.during("paused"), suppress(TimeoutError):
                    async with asyncio.timeout_at(give_up_at if seconds < math.inf else None):
                        await self.admitted.wait()
                        continue
            self.wake()


class Scheduler:
    """`clients` is how many engines are known to share the servers. Each starts with an equal part."""

    def __init__(self, policy: Policy, sizes: Sequence[int | None], clients: int) -> None:
        self.policy, self.now = policy, asyncio.get_running_loop().time
        self._servers = [_ServerPlan(number, Traffic(size, clients)) for number, size in enumerate(sizes)]
        #: Each server's part of all the episodes, while they all fit.
        weights = [size or 1 for size in sizes] if all(sizes) else [1] * len(sizes)
        self._parts = {
            server: weight / sum(weights) for server, weight in zip(self._servers, weights, strict=True)
        }
        self._forecasts: set[Forecast] = set()
        self._numbers = count()
        #: The groups that take new members. One that has lost a member does not, or it could stay first.
        self._groups: dict[Hashable, _RankedGroup] = {}
        self._tickets: set[Ticket] = set()
        #: By rank.
        self._queue: list[Ticket] = []
        self._tending: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._ask_at = self.now() + _ASK_AGAIN_SECONDS

    @classmethod
    async def of(cls, policy: Policy, clients: int) -> "Scheduler | None":
        """None if the started policy keeps no contexts."""
        sizes = await policy.cache_sizes()
        if None in sizes:
            log.warning(
                "the server does not tell the size of its KV cache, so episodes start without regard to it, "
                "and are paused only if its replies show that cached tokens were lost"
            )
        return cls(policy, sizes, clients) if sizes else None

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def ticket(self, group_key: Hashable, forecast: Forecast, stopwatch: Stopwatch) -> Ticket:
        number = next(self._numbers)
        group = self._groups.setdefault(group_key, _RankedGroup(group_key, number))
        ticket = Ticket(self, group, number, forecast, stopwatch)
        self._tickets.add(ticket)
        self._forecasts.add(forecast)
        return ticket

    async def aclose(self) -> None:
        await cancel_all([task for task in (self._tending, self._asking) if task])

    def review(self, ticket: Ticket) -> None:
        """Before an episode's turn: take its room away if the others need it."""
        if ticket.is_active and ticket.server:
            self._note_event(ticket.server)
            if ticket.is_surplus and ticket.may_pause and not ticket.requests:
                self._deactivate(ticket)

    def request_room(self, ticket: Ticket) -> None:
        """Make the episode active, or else queue it."""
        if ticket.admitted:
            return
        server, demand = ticket.server or self._server_for(ticket), ticket.demand
        need = demand.size(server.unknown_agent) + demand.forecast.most_gained
        if not self._queue and need <= server.free and self._is_planned(server):
            server.free -= need
            self.activate(ticket, server)
            return
        ticket.admitted = asyncio.Event()
        insort(self._queue, ticket, key=_RANK)
        if self._queue[0] is ticket:
            self._plan(server)
        if self._queue == [ticket]:
            self._plan_all()
        if self._queue and (self._tending is None or self._tending.done()):
            self._tending = asyncio.create_task(self._tend())

    def activate(self, ticket: Ticket, server: _ServerPlan | None = None) -> None:
        server = server or ticket.server or self._server_for(ticket)
        self._leave_queue(ticket)
        ticket.server, ticket.is_active, ticket.is_surplus = server, True, False
        ticket.idle_since, server.active[ticket] = self.now(), None
        ticket.group.server = server

    def remove(self, ticket: Ticket) -> None:
        if ticket not in self._tickets:
            return
        self._tickets.remove(ticket)
        if self._groups.get(ticket.group.key) is ticket.group:
            del self._groups[ticket.group.key]
        self._leave_queue(ticket)
        if ticket.is_active and ticket.server:
            self._deactivate(ticket)
            self._note_event(ticket.server)

    def _deactivate(self, ticket: Ticket) -> None:
        assert ticket.server is not None
        del ticket.server.active[ticket]
        ticket.is_active = False
        ticket.demand.forget_cache()

    def _leave_queue(self, ticket: Ticket) -> None:
        if ticket.admitted:
            self._queue.remove(ticket)
            ticket.admitted.set()
            ticket.admitted = None

    def _server_for(self, ticket: Ticket) -> _ServerPlan:
        """Its group's, unless that has its part of all episodes. Otherwise the least loaded for its size."""
        own = ticket.group.server
        if own and len(own.active) < len(self._tickets) * self._parts[own]:
            return own
        return min(self._servers, key=lambda server: len(server.active) / self._parts[server])

    def _basis(self, server: _ServerPlan) -> tuple[float, int]:
        return server.budget, sum(forecast.revision for forecast in self._forecasts)

    def _is_planned(self, server: _ServerPlan) -> bool:
        return server.events_until_plan >= 1 and server.planned_for == self._basis(server)

    def _note_event(self, server: _ServerPlan) -> None:
        server.events_until_plan -= 1
        if not self._is_planned(server):
            self._plan(server)

    def _plan_all(self) -> None:
        for server in self._servers:
            self._plan(server)

    def _plan(self, server: _ServerPlan) -> None:
        """Mark the active episodes that will not fit, and admit the waiting ones that will."""
        budget = server.budget
        horizon = 1 + round(min(server.traffic.pace.horizon, HORIZON))
        while True:
            active = sorted(server.active, key=attrgetter("may_pause", "rank"))
            waiting = list(islice(self._next_for(server), max(16, len(active))))
            demands = [ticket.demand for ticket in (*active, *waiting)]
            tokens = tokens_ahead(demands, server.unknown_agent)
            peaks = tokens[:, :horizon].max(axis=1)
            # The first always runs, however large it is.
            kept, admitted = (max(1, int((peaks <= part * budget).sum())) for part in (_PAUSE, _ADMIT))
            for place, ticket in enumerate(active):
                ticket.is_surplus = place >= kept
            for ticket in waiting[: max(0, admitted - len(active))]:
                self.activate(ticket, server)
            if not waiting or admitted < len(demands):
                break
        last = len(server.active) - 1
        server.traffic.held, peak = (float(tokens[last, 0]), float(peaks[last])) if last >= 0 else (0.0, 0.0)
        server.free, server.planned_for = _ADMIT * budget - peak, self._basis(server)
        # A plan costs as much as there are episodes, so it is put off for as long as there is room.
        room = 0.0 if self._queue else _ADMIT - peak / budget
        server.events_until_plan = len(server.active) * max(1 / 16, room)

    def _next_for(self, server: _ServerPlan) -> Iterator[Ticket]:
        """The queue, with those last whose contexts or groups are on another server."""
        elsewhere = []
        for ticket in self._queue:
            if (ticket.server or ticket.group.server or server) is server:
                yield ticket
            else:
                elsewhere.append(ticket)
        yield from elsewhere

    async def _tend(self) -> None:
        """Runs while episodes wait, for what no request or reply would set off."""
        while self._queue:
            tick = min(server.traffic.pace.refill_seconds for server in self._servers) / _TICKS
            await asyncio.sleep(tick)
            for server in self._servers:
                self._keep_busy(server, tick)
            if self.now() > self._ask_at:
                self._ask_at, self._asking = math.inf, asyncio.create_task(self._ask_sizes())

    def _keep_busy(self, server: _ServerPlan, tick: float) -> None:
        """Hand on the room of episodes that have been long in a tool. An idle server gets one in any case."""
        away = server.long_away(self.now())
        for ticket in away:
            self._deactivate(ticket)
        if away or not server.traffic.requests:
            self._plan(server)
        is_idle = all(
            one.demand.contexts and not one.requests and one.idle_since < self.now() - tick
            for one in server.active
        )
        if is_idle and self._queue:
            self.activate(next(self._next_for(server)), server)

    async def _ask_sizes(self) -> None:
        for server, size in zip(self._servers, await self.policy.cache_sizes(), strict=False):
            if size:
                server.traffic.share.resize(size)

        self._ask_at = self.now() + _ASK_AGAIN_SECONDS
