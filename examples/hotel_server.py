"""The MCP server of example 9. `book` is not marked read-only, so each episode gets its own."""

import json

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("hotel")
guests = {1: "Ines", 2: None, 3: "Omar"}


@server.tool()
def book(room: int, guest: str) -> str:
    """Books a free room."""
    if guests.get(room, "no such room") is not None:
        raise ToolError(f"room {room} is not free")
    guests[room] = guest
    return "booked"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def bookings() -> str:
    """Each room with its guest, or null if it is free."""
    return json.dumps(guests)


if __name__ == "__main__":
    server.run()
