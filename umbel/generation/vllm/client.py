"""The HTTP client for one vLLM server. Every wait has a limit, and every error names the server and the remedy."""

import asyncio
import io
import ipaddress
import json
import os
import re
import socket
import time
import urllib.request
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import SplitResult, urlsplit

from umbel.generation.protocol import EngineError
from umbel.utils.calls import lasting_loop

T = TypeVar("T")

START_COMMAND = "`umbel serve MODEL`"
TOKENS_FLAG = "--enable-scale-out"  # enables the only route that takes token ids together with images

_POLL_SECONDS = 0.5


class UnavailableError(EngineError):
    """The error for status 503. The server did not run the request, so the request can be sent again."""


class _StatusError(OSError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"status {status}")
        self.status, self.text = status, text


def run_in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the event loop that all clients share. Cancelling the future cancels the coroutine."""
    return asyncio.run_coroutine_threadsafe(coroutine, lasting_loop("vllm"))


class ServerClient:
    """A client for one vLLM server. Its coroutines must be started with `run_in_background`.

    Args:
        timeout: How many seconds the server may go without making progress.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.timeout = timeout
        self._address = urlsplit(url)
        self._proxy = _proxy_for(self._address)
        self._poll: asyncio.Task[float | None] | None = None

    def error(self, problem: str, kind: type[EngineError] = EngineError) -> EngineError:
        return kind(f"The vLLM server at {self.url} {problem}")

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                seconds = max(deadline - time.monotonic(), _POLL_SECONDS)
                run_in_background(self._request("/health", None, seconds)).result()
                return
            except OSError as error:
                if time.monotonic() + _POLL_SECONDS > deadline:
                    raise self.error(
                        f"did not answer within {self.timeout:g} s ({str(error) or 'timed out'}). Start it with "
                        f"{START_COMMAND}, check the address, or raise `vllm_server_timeout`."
                    ) from error
                time.sleep(_POLL_SECONDS)

    def send(self, route: str, body: dict[str, Any] | None = None) -> str:
        """Send a GET request, or a POST request if there is a body, and return the text of the response."""
        return run_in_background(self._send(route, body, self.timeout)).result()

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request as `send` does, and parse the response as JSON."""
        return self._parse(route, self.send(route, body))

    async def call_async(self, route: str, body: dict[str, Any]) -> Any:
        """Send a request as `call` does, but with no time limit. Run it under `with_watchdog`.

        Cancelling it closes the connection, which makes vLLM abort the request.
        """
        return self._parse(route, await self._send(route, body, None))

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        """Await `work` for as long as the server generates a token, for any request, every `timeout` seconds."""
        task, count = asyncio.ensure_future(work), None
        try:
            while not (await asyncio.wait([task], timeout=self.timeout))[0]:
                if self._poll is None or self._poll.done():  # hundreds of requests may be due at once
                    self._poll = asyncio.create_task(self._count_tokens())
                previous, count = count, await asyncio.shield(self._poll)
                if count in (None, previous) and not task.done():
                    raise self.too_slow("sampling")
            return task.result()
        finally:
            task.cancel()

    def too_slow(self, task: str) -> EngineError:
        return self.error(
            f"made no progress with {task} for {self.timeout:g} s. Restart it if it hangs, or raise "
            "`vllm_server_timeout` if it is only slow."
        )

    def own_address(self) -> str:
        """Return the address at which the server can reach this machine."""
        port = self._address.port or socket.getservbyname(self._address.scheme)
        with socket.create_connection((self._address.hostname, port), self.timeout) as connection:
            return connection.getsockname()[0]

    async def _count_tokens(self) -> float | None:
        """Return the server's count of generated tokens, or None if its metrics cannot be read."""
        with suppress(OSError):
            text = await self._request("/metrics", None, self.timeout)
            return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", text, re.MULTILINE)))
        return None

    def _parse(self, route: str, text: str) -> Any:
        try:
            return json.loads(text or "null")
        except ValueError as error:
            raise self.error(f"answered {route} with {text!r:.80}, so it is not vLLM. Check the address.") from error

    async def _send(self, route: str, body: dict[str, Any] | None, timeout: float | None) -> str:
        try:
            return await self._request(route, body, timeout)
        except _StatusError as error:
            kind = UnavailableError if error.status == 503 else EngineError
            raise self.error(f"answered {route} with {error}{_advice(error)}", kind) from error
        except TimeoutError as error:
            raise self.too_slow(route) from error
        except OSError as error:
            raise self.error(
                f"went away during {route} ({error}). See its log, start it again, and resume from a checkpoint."
            ) from error

    async def _request(self, route: str, body: dict[str, Any] | None, timeout: float | None) -> str:
        """Send one request on a new connection, so that no pool limits how many are open. Failures are `OSError`s."""
        import aiohttp  # slow to import, and most runs use no server

        method, data = ("GET", None) if body is None else ("POST", io.BytesIO(json.dumps(body).encode()))
        headers, limit = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(total=timeout)
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = aiohttp.request(
            method, self.url + route, data=data, headers=headers, proxy=self._proxy, timeout=limit
        )
        try:
            async with request as response:
                text = await response.text("utf-8", errors="replace")
        except aiohttp.ClientError as error:  # the full text of a proxy's error includes the proxy's password
            raise ConnectionError(getattr(error, "message", error)) from None
        if response.status >= 300:
            raise _StatusError(response.status, text)
        return text


def _advice(error: _StatusError) -> str:
    if error.status == 404:
        return (
            f". It lacks the routes for training: start it with {START_COMMAND}, "
            "or with VLLM_SERVER_DEV_MODE=1 and, for adapters, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        )
    if error.status == 401:
        return ". Set VLLM_API_KEY to the key that it was started with."
    if TOKENS_FLAG in error.text:
        return f". Images need this route: restart it with {START_COMMAND}, or with `{TOKENS_FLAG}`."
    remedy = (
        "Fix that in the config or in the server's flags." if error.status < 500 else "See its log, and restart it."
    )
    return f": {error.text!r:.500}. {remedy}"


def _proxy_for(address: SplitResult) -> str | None:
    """Return the proxy that the environment sets. aiohttp's `trust_env` would also send passwords from `.netrc`."""
    if _is_loopback(address.hostname or "") or urllib.request.proxy_bypass(address.netloc):
        return None
    proxy = urllib.request.getproxies().get(address.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
