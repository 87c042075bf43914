"""Tools from an MCP server, called through the official MCP client."""

import asyncio
import atexit
import base64
import io
import json
import os
import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from umbel.episodes.mcp_connection import Connection, Request, Transport, Worker, list_tools, over_http, over_stdio
from umbel.episodes.tools import Tool, ToolSource, tool_schema
from umbel.report.text import visible
from umbel.rewards.faults import caused_by
from umbel.utils.secrets import mask_secrets, remember_headers, remember_secrets


class MCPTools(ToolSource):
    """The tools of an MCP server, which is either a command to run or the `url` of a streamable HTTP server.

    All the episodes in a process share one server. If the server exits or gets stuck, Umbel restarts it or reconnects.

    Args:
        command: The program and its arguments, as in `MCPTools("python", "server.py")`.
        env: The environment variables for the command. It inherits only a few others, such as `PATH` and `HOME`.
        cwd: The working directory for the command.
        headers: The HTTP headers to send with each request to `url`.
        only: The names of the tools to offer. By default, all of the server's tools are offered.
        start_timeout: How many seconds the server may take to start and respond.
    """

    def __init__(
        self,
        *command: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        start_timeout: float = 60.0,
    ) -> None:
        if find_spec("mcp") is None:
            raise ImportError(
                """`MCPTools` needs mcp. Add the `mcp` extra: in Umbel's folder, run `pip install ".[mcp]"`."""
            )
        if (found := version("mcp")).startswith("1."):
            raise ImportError(
                f"`MCPTools` needs mcp 2.4 or later, but {found} is installed. The `openenv` extra holds mcp below 2, "
                "so install the `mcp` extra in a virtual environment without it."
            )
        remember_secrets([*map(str, command), env, url])
        remember_headers(headers)
        self._transport: Transport
        if command and url is None and headers is None:
            words = [os.fspath(word) for word in command]
            self._name, self._transport = shlex.join(mask_secrets(words)), partial(over_stdio, words, env, cwd)
            self._remedy = "Give the program and each argument as a string of its own, and any variables in `env`."
        elif url and not command and env is None and cwd is None:
            parts = urlsplit(url)  # errors are logged, so the name omits any password and query
            self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._transport = partial(over_http, url, headers)
            self._remedy = "Start it, and give its whole address, as in http://127.0.0.1:8000/mcp."
        else:
            raise ValueError(
                "`MCPTools` takes either a command, with `env` and `cwd`, or a `url`, with `headers`. Write "
                '`MCPTools("python", "server.py")` or `MCPTools(url="http://127.0.0.1:8000/mcp")`.'
            )
        self._only = [only] if isinstance(only, str) else only
        self._start_timeout = start_timeout
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    def tools(self) -> list[Tool]:
        try:
            return [Tool(_schema(tool), self._function(tool.name)) for tool in self._chosen(self._listed())]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
            if worker is not None:
                atexit.unregister(self.close)
                worker.close()

    def _listed(self) -> dict[str, Any]:
        try:
            return self._submit(partial(list_tools, seconds=self._start_timeout)).result()
        except Exception as error:
            failure = caused_by(error, ConnectionError(visible(f"{error}\n{self._remedy}")))
        raise failure

    def _chosen(self, listed: dict[str, Any]) -> list[Any]:
        if not listed:
            raise ValueError(f"The MCP server `{self._name}` has no tools. Give it some, or remove it from `tools`.")
        if unknown := [name for name in self._only or () if name not in listed]:
            raise ValueError(
                f"The MCP server `{self._name}` has no tool {unknown[0]!r}. Choose `only` from {', '.join(listed)}."
            )
        return [listed[name] for name in (listed if self._only is None else self._only)]

    def _function(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> Any:
            # Fail early on arguments that cannot be encoded, such as a lone surrogate, which would break the shared
            # connection.
            json.dumps(arguments, ensure_ascii=False).encode()
            return _content(await asyncio.wrap_future(self._submit(lambda client: client.call_tool(name, arguments))))

        return call

    def _submit(self, request: Request) -> Future[Any]:
        with self._lock:
            if self._worker is None:
                self._worker = Worker(partial(Connection, self._name, self._transport, self._start_timeout))
                atexit.register(self.close)
            return self._worker.submit(request)


def _schema(tool: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema  # chat templates assume both keys
    return tool_schema(tool.name, tool.description, parameters)


def _content(result: Any) -> str | list[dict[str, Any]]:
    blocks = list(map(_block, result.content))
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    if result.is_error:
        raise RuntimeError(text or "The tool failed.")
    if not blocks and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return blocks if any(block["type"] == "image" for block in blocks) else text


def _block(content: Any) -> dict[str, Any]:
    if content.type == "image":
        return _image_block(content.data, content.mime_type)
    source = getattr(content, "resource", content)
    text = getattr(source, "text", None)
    return {"type": "text", "text": f"[{getattr(source, 'uri', content.type)}]" if text is None else text}


def _image_block(data: str, mime_type: str) -> dict[str, Any]:
    """Decode an image result. An SVG becomes its source text, and an unreadable image becomes a placeholder."""
    try:
        if "svg" in mime_type:
            return {"type": "text", "text": base64.b64decode(data).decode(errors="replace")}
        image = Image.open(io.BytesIO(base64.b64decode(data)))
        image.load()
    except Exception:  # Pillow's decoders raise errors of many kinds
        return {"type": "text", "text": f"[{mime_type}]"}
    return {"type": "image", "image": image}
