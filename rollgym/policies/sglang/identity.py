"""Notices when an address starts to serve another model. A reply does not name the model that wrote it."""

import asyncio
import logging
import time

from rollgym.errors import InputError, ServerError
from rollgym.net import HttpClient, Transient, shown
from rollgym.policies.served.asking import ask, json_object
from rollgym.policies.sglang.server import SERVER_INFO, SGLangServer, launch_of

log = logging.getLogger(__name__)
#: No server restarts in less time than this.
_TRUSTED_SECONDS = 1.0
_TIMEOUT = 20.0


class ModelCheck:
    """Asks a server for its model's name, once for all the replies that arrive within a second.

    It also asks after a new connection was opened, since that may lead to another server at once.
    """

    def __init__(self, http: HttpClient, server: SGLangServer) -> None:
        self._http, self._server = http, server
        self._accepted = {server.model}
        self._asked_at = float("-inf")
        self._connections = 0
        self._asking: asyncio.Task[Exception | None] | None = None

    async def confirm(self, connections: int, *, afresh: bool = False) -> None:
        """Raises `ServerError` if the model has changed. `connections` counts those opened so far."""
        if self._server.model is None:
            return
        since = time.monotonic() - (0 if afresh else _TRUSTED_SECONDS)
        while self._asked_at < since or self._connections < connections:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask(connections))
            if error := await asyncio.shield(self._asking):
                raise type(error)(*error.args)  # each waiter gets a traceback of its own

    def cancel(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _ask(self, connections: int) -> Exception | None:
        """Returns its error, since every waiter may have gone by then."""
        started = time.monotonic()
        try:
            reply = await self._http.send(self._server.model_url, timeout=_TIMEOUT)
            if not (model := json_object(reply).get("model_path")):
                raise Transient(f"{shown(self._server.model_url)} no longer names its model ({reply.status})")
            if model not in self._accepted:
                await self._accept_weight_update(model)
        except (Transient, ServerError) as error:
            return error
        self._asked_at, self._connections = started, max(self._connections, connections)
        return None

    async def _accept_weight_update(self, model: str) -> None:
        """A trainer that loads weights from disk changes the name too, but does not launch another model."""
        server = self._server
        try:
            info = await ask(self._http, server.described_by, *SERVER_INFO)
        except InputError as error:
            raise Transient(str(error)) from None
        same_process = server.launch is not None and launch_of(info) == server.launch
        if not same_process and info.get("model_path") not in self._accepted:
            raise ServerError(
                f"{shown(server.url)} now serves {model}, but it served {server.model} at the start; "
                "no reply from the new model was kept"
            )
        log.info("%s has loaded the weights of %s", shown(server.url), model)
        self._accepted.add(model)
