"""Asks a server, or the workers behind a router, to end a request early."""

import asyncio
import logging
import time

from yarl import URL

from rollgym.errors import RollgymError, ServerError
from rollgym.net import HttpClient, Transient, shown
from rollgym.policies.served.asking import route
from rollgym.policies.sglang.server import SGLangServer, workers

log = logging.getLogger(__name__)
_TIMEOUT = 5.0
_LISTING_SECONDS = 5.0
_SECONDS_BETWEEN_WARNINGS = 60.0


class Aborter:
    """Sends aborts in the background, and warns when one is not taken."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        #: The aborts that are on their way, by request id.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._listing = asyncio.Lock()
        #: Each router's workers, and when they were listed.
        self._workers: dict[URL, tuple[list[URL], float]] = {}
        self._warned_at = float("-inf")

    def send(self, server: SGLangServer, rid: str) -> None:
        """Does nothing while an abort of the same request is on its way."""
        if rid not in self._tasks:
            task = self._tasks[rid] = asyncio.create_task(self._abort(server, rid))
            task.add_done_callback(lambda _: self._tasks.pop(rid))

    async def aclose(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=2 * _TIMEOUT)
        for task in self._tasks.values():
            task.cancel()

    async def _abort(self, server: SGLangServer, rid: str) -> None:
        try:
            # A router has no such route, and does not say which worker took the request.
            targets = await self._workers_of(server.url) if server.is_router else [server.url]
        except RollgymError as error:
            self._warn(str(error))
        else:
            await asyncio.gather(*(self._post(route(url, "abort_request"), rid) for url in targets))

    async def _post(self, url: URL, rid: str) -> None:
        try:
            reply = await self._http.send(url, {"rid": rid}, timeout=_TIMEOUT)
        except (Transient, RollgymError) as error:
            self._warn(str(error))
            return
        if reply.status == 200:
            return
        refusal = self._http.explain(url, reply)
        if reply.status not in (401, 403):
            self._warn(refusal)
        elif url.origin() in self._http.strangers:
            self._warn(f"{refusal}. This worker is sent no key; name the workers in place of their router.")
        else:
            self._warn(f"{refusal}. Put the server's admin key in {self._http.key_name}.")

    async def _workers_of(self, router: URL) -> list[URL]:
        async with self._listing:
            listed, listed_at = self._workers.get(router, ([], float("-inf")))
            if time.monotonic() - listed_at > _LISTING_SECONDS:
                listed = await workers(self._http, router) or []
                self._workers[router] = listed, time.monotonic()
        if not listed:
            raise ServerError(f"the router {shown(router)} lists no workers")
        return listed

    def _warn(self, cause: str) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("an abort was not taken, so its generation may run to the end: %s", cause)
