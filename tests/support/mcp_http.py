"""A counter for each session, behind MCP over HTTP. It answers as servers on the TypeScript SDK 1.32 do."""

import asyncio
import json
from uuid import uuid4

from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.mcp_server import answer

SESSION = "mcp-session-id"


class HttpCounter:
    """`lost` is the HTTP status and the code for an unknown session. Clearing `counts` is a restart."""

    def __init__(self, *, sessions=True, lost=(404, -32001)):
        self._sessions, self._lost = sessions, lost
        self.counts = {} if sessions else {None: 0}
        self.awake = asyncio.Event()
        self.awake.set()
        app = web.Application(client_max_size=100_000)
        app.add_routes([web.post("/mcp", self._post), web.delete("/mcp", self._delete)])
        self._server = TestServer(app, host="127.0.0.1")

    async def __aenter__(self):
        await self._server.start_server()
        self.url = str(self._server.make_url("/mcp"))
        return self

    async def __aexit__(self, *exception):
        self.awake.set()
        await self._server.close()

    async def _delete(self, request):
        await self.awake.wait()
        self.counts.pop(request.headers[SESSION], None)
        return web.Response()

    async def _post(self, request):
        message, session = await request.json(), request.headers.get(SESSION)
        await self.awake.wait()
        if self._sessions and message["method"] == "initialize":
            self.counts[session := uuid4().hex] = 0
        if session not in self.counts:
            return _error(self._lost[0], "application/json", self._lost[1])
        if "id" not in message:
            return web.Response(status=202)
        parameters = message.get("params") or {}
        if reply := (parameters.get("arguments") or {}).get("reply"):
            return _error(*reply)
        if parameters.get("name") == "count":
            self.counts[session] += 1
            body = {"result": {"content": [{"type": "text", "text": str(self.counts[session])}]}}
        else:
            body = answer(message["method"], parameters)
        event = f"event: message\ndata: {json.dumps({'jsonrpc': '2.0', 'id': message['id'], **body})}\n\n"
        headers = {SESSION: session} if session else {}
        return web.Response(text=event, content_type="text/event-stream", headers=headers)


def _error(status, content_type, code):
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": "no"}}
    return web.Response(status=status, text=json.dumps(body), content_type=content_type)
