"""A counter behind MCP over stdio. It needs no SDK, so it starts in milliseconds, and it can misbehave."""

import json
import os
import sys
import time

TEXT = {"type": "object", "properties": {"what": {"type": "string"}}}
PAGES = {
    None: {"tools": [{"name": "count", "inputSchema": {"type": "object"}}], "nextCursor": "2"},
    "2": {
        "tools": [{"name": name, "inputSchema": TEXT} for name in ("act", "answer", "9 files/read")],
        "nextCursor": os.environ.get("LAST_CURSOR"),
    },
}
for listed in (*PAGES[None]["tools"], *PAGES["2"]["tools"]):
    listed["annotations"] = {"readOnlyHint": listed["name"] in os.environ.get("READ_ONLY", "").split()}
count = 0


def call(name, arguments):
    global count
    what = arguments.get("what")
    if what == "die":
        sys.exit("out of memory")
    if what == "hang":
        time.sleep(3600)
    if what == "dawdle":
        time.sleep(0.2)
    if what == "raise":
        return {"error": {"code": arguments.get("code", -32603), "message": "no such row"}}
    if what == "give":
        content = [{"type": "text", "text": text} for text in arguments["texts"]]
        return {"result": {"content": content, "structuredContent": arguments["structured"]}}
    if what == "picture":
        return {"result": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}}
    count += name == "count"
    text = {"count": count, "act": json.dumps(dict(os.environ))}.get(name, name)
    return {"result": {"content": [{"type": "text", "text": str(text)}]}}


def answer(method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "counter", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        return {"result": PAGES[parameters.get("cursor")]}
    if method == "tools/call":
        return call(parameters["name"], parameters.get("arguments") or {})
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
