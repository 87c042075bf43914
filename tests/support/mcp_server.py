"""An MCP server with good tools and bad ones. It speaks on stdio, or with the argument `http`, on a port it prints."""

import asyncio
import io
import os
import socket
import sys
import time

import PIL.Image
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ListToolsResult


class InPages(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        return ListToolsResult(
            tools=tools[start : start + 4], next_cursor=str(start + 4) if tools[start + 4 :] else None
        )


server = InPages("tests")
tool = server.tool(structured_output=False)


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def peek(n: int) -> str:
    """A."""
    return f"v{n}"


@tool
def pid() -> int:
    return os.getpid()


@tool
def place(name: str) -> list[str]:
    return [os.getcwd(), os.environ.get(name, "unset")]


@tool
def picture() -> list:
    PIL.Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "PNG")
    return ["see", Image(data=file.getvalue(), format="png")]


@tool
def fail() -> str:
    raise ToolError("no such owl")


@tool
def huge() -> str:
    return "x" * 10**8


@tool
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


@tool
async def block_the_server() -> None:
    time.sleep(60)


@tool
def block_a_thread() -> None:
    time.sleep(60)


@server.tool(name="quit")
async def leave(after: float = 0) -> None:
    print("goodbye", file=sys.stderr, flush=True)
    if not after:
        os._exit(1)
    asyncio.get_running_loop().call_later(after, os._exit, 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["http"]:
        listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
    else:
        server.run()
