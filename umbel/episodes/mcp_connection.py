"""The connection to an MCP server, which has its own event loop and restarts a server that fails."""

import asyncio
import json
import logging
import math
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TextIO, TypeAlias

from umbel.report.text import visible
from umbel.rewards.faults import EnvironmentCrashError

Transport: TypeAlias = Callable[[deque[str]], AbstractAsyncContextManager[Any]]  # its argument collects stderr
Request: TypeAlias = Callable[[Any], Awaitable[Any]]  # its argument is an `mcp.Client`

_CHECK_SECONDS = 5.0
_RETRY_SECONDS = (0.5, 1.0, 2.0)
_BUSY_STATUSES = {429, 503}  # the server has not run the call, so it is safe to send it again
_ARGUMENT_STATUSES = {400, 413, 422}  # the only HTTP errors that a call's arguments can cause
_logger = logging.getLogger(__name__)


class Worker:
    """A thread with an event loop for the MCP client, which works only on the loop that opened it."""

    def __init__(self, connect: Callable[[], "Connection"]) -> None:
        self._connect = connect
        self._connection: Connection | None = None
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="umbel-mcp", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._send(request), self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _send(self, request: Request) -> Any:
        if self._connection is not None:
            await self._connection.settled()
        if self._is_closed:
            raise EnvironmentCrashError("The MCP server was closed during the call.")
        if self._connection is None or self._connection.task.done():
            self._connection = self._connect()
        return await self._connection.send(request)

    async def _end(self) -> None:
        self._is_closed = True
        if self._connection is not None:
            self._connection.end("was closed during the call")
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # these tasks end with the connection
            await asyncio.wait(others)
        await self._loop.shutdown_asyncgens()


class Connection:
    """One session with a server, from its start until it exits, fails or is closed."""

    def __init__(self, name: str, transport: Transport, start_timeout: float) -> None:
        import anyio

        self._name, self._stderr = name, deque[str](maxlen=10)
        self._reason: str | None = None
        # Unlike canceling the task, canceling this scope lets the transport finish shutting the process down.
        self._scope = anyio.CancelScope()
        self._client: asyncio.Future[Any] = asyncio.Future()
        self._check: asyncio.Task[None] | None = None
        self._answers, self._answers_when_cancelled = 0, -1
        self.task = asyncio.create_task(self._run_session(transport, start_timeout))

    def end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._scope.cancel()

    async def settled(self) -> None:
        """Wait for any health check to finish. If the connection is ending, also wait until it has ended."""
        if self._check is not None:
            await asyncio.wait([self._check])
        if self._reason is not None:
            await asyncio.wait([self.task])

    async def send(self, request: Request) -> Any:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED, PARSE_ERROR
        from pydantic import ValidationError

        client = await self._unless_ended(asyncio.shield(self._client))
        answers = self._answers
        follows_silence = answers == self._answers_when_cancelled
        try:
            result = await self._unless_ended(request(client))
        except asyncio.CancelledError:
            # A server whose threads are all stuck in tools would still pass the health check.
            if follows_silence and answers == self._answers:
                self.end("let two calls in a row time out")
            self._answers_when_cancelled = self._answers
            self._start_check()
            raise
        except MCPError as error:  # the error may concern this request or the whole connection
            self._start_check()
            await self.settled()
            if self.task.done():
                raise self._crash() from None
            # The policy chooses only a call's arguments, so it cannot have caused these errors.
            if error.code in (CONNECTION_CLOSED, PARSE_ERROR):
                raise self._crash(f"failed with {_described(error)}") from None
            raise
        except ValidationError as error:
            raise self._crash(f"sent a result that is not valid: {_described(error)}") from None
        self._answers += 1
        return result

    async def _run_session(self, transport: Transport, start_timeout: float) -> None:
        from mcp import Client

        late = f"did not answer within `start_timeout`, {start_timeout:g} s"
        timer = asyncio.get_running_loop().call_later(start_timeout, self.end, late)
        watched = _watched(transport(self._stderr), partial(self.end, "exited, or its connection broke"))
        try:
            with self._scope:
                async with Client(watched, cache=None, validate_tool_results=False) as client:
                    timer.cancel()
                    self._client.set_result(client)
                    await asyncio.sleep(math.inf)
        except Exception as error:
            self._reason = f"failed with {_described(error)}"
        timer.cancel()

    async def _unless_ended(self, work: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.task], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise self._crash()
            return task.result()
        finally:
            task.cancel()

    def _start_check(self) -> None:
        if self._reason is None and (self._check is None or self._check.done()):
            self._check = asyncio.create_task(self._end_unless_it_answers())

    async def _end_unless_it_answers(self) -> None:
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._unless_ended(self._client.result().list_tools())  # newer protocol versions have no ping
        except TimeoutError:
            self.end(f"was stuck for {_CHECK_SECONDS:g} s")
        except Exception as error:
            self.end(f"failed with {_described(error)}")

    def _crash(self, reason: str | None = None) -> EnvironmentCrashError:
        output = ["Its last output was:", *(f"  {line}" for line in self._stderr)] if self._stderr else []
        return EnvironmentCrashError(
            visible("\n".join([f"The MCP server `{self._name}` {reason or self._reason}.", *output]))
        )


@asynccontextmanager
async def over_stdio(
    command: list[str], env: Mapping[str, str] | None, cwd: str | os.PathLike[str] | None, stderr: deque[str]
) -> AsyncIterator[Any]:
    from mcp import StdioServerParameters, stdio_client

    variables = {name: str(value) for name, value in (env or {}).items()}
    folder = None if cwd is None else os.fspath(cwd)
    server = StdioServerParameters(command=command[0], args=command[1:], env=variables, cwd=folder)
    with _pipe_into(stderr) as pipe:
        async with stdio_client(server, pipe) as streams:
            yield streams


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str] | None, _: deque[str]) -> AsyncIterator[Any]:
    import httpx2
    from mcp.client.streamable_http import streamable_http_client
    from mcp.types import CONNECTION_CLOSED

    class Client(httpx2.AsyncClient):
        """An HTTP client that retries tool calls while the server is busy, and reports outages as connection errors.

        The MCP client discards a response's status, so an outage would otherwise look like an error from the tool.
        """

        async def send(self, request: Any, **options: Any) -> Any:
            response = await super().send(request, **options)
            if _is_answer(response) or not _is_tool_call(request):
                return response
            for seconds in _RETRY_SECONDS:
                if response.status_code in _BUSY_STATUSES:
                    await response.aclose()
                    await asyncio.sleep(seconds)
                    response = await super().send(request, **options)
            if _is_answer(response):
                return response
            await response.aclose()
            status = response.status_code if response.is_error else 502
            error = {"code": CONNECTION_CLOSED, "message": f"HTTP status {response.status_code} without a result"}
            return httpx2.Response(status, json={"jsonrpc": "2.0", "id": None, "error": error}, request=request)

    # There are no limits here on a call's duration or its result's size, because the caller enforces both.
    async with (
        Client(headers=headers, timeout=httpx2.Timeout(30, read=None, pool=None)) as http,
        streamable_http_client(url, http_client=http, max_sse_event_size=None) as streams,
    ):
        yield streams


def _is_answer(response: Any) -> bool:
    """Return whether the MCP server handled the request. A gateway may send its own error page with status 200."""
    kind = response.headers.get("content-type", "").lower()
    has_result = response.status_code == 200 and kind.startswith(("application/json", "text/event-stream"))
    return has_result or response.is_redirect or response.status_code in _ARGUMENT_STATUSES


def _is_tool_call(request: Any) -> bool:
    with suppress(ValueError, AttributeError):
        return json.loads(request.content).get("method") == "tools/call"
    return False


@asynccontextmanager
async def _watched(transport: AbstractAsyncContextManager[Any], on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """Wrap a transport so that `on_end` is called when it closes.

    The MCP client does not report that an idle server has exited, so the next episode would otherwise fail on it.
    """
    import anyio

    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def relay(incoming: Any) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in incoming:
                await sender.send(message)
        on_end()

    async with sender, receiver, transport as (incoming, outgoing), anyio.create_task_group() as tasks:
        tasks.start_soon(relay, incoming)
        yield receiver, outgoing
        tasks.cancel_scope.cancel()


@contextmanager
def _pipe_into(lines: deque[str]) -> Iterator[TextIO]:
    """Yield a file that collects the server's stderr in `lines`, so that its logs do not bury the run's output."""
    reading, writing = os.pipe()

    def read() -> None:
        with open(reading, encoding="utf-8", errors="replace") as file:
            while line := file.readline(500):
                lines.append(line.rstrip())
                _logger.debug("%s", visible(line.rstrip()))

    (reader := threading.Thread(target=read, name="umbel-mcp-stderr", daemon=True)).start()
    try:
        with open(writing, "w", encoding="utf-8") as file:
            yield file
    finally:
        reader.join(0.5)  # a child process of the server may keep the pipe open


async def list_tools(client: Any, seconds: float) -> dict[str, Any]:
    tools: dict[str, Any] = {}
    cursor = None
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                page = await client.list_tools(cursor=cursor)
                tools |= {tool.name: tool for tool in page.tools}
                if not (cursor := page.next_cursor):
                    return tools
    raise TimeoutError(f"The MCP server did not list its tools within `start_timeout`, {seconds:g} s.")


def _described(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".rstrip(".: ")
