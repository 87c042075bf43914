"""The connections to one OpenEnv server, through the official client: waiting for a session, and attributing errors."""

import asyncio
import functools
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Awaitable
from typing import Any
from urllib.parse import urlsplit

from umbel.report.text import visible
from umbel.rewards.faults import EnvironmentCrashError, message_of
from umbel.utils.secrets import mask_secrets, remember_headers, remember_secrets

logger = logging.getLogger(__name__)

_CONNECTING_AT_ONCE = 8
_FIRST_DELAY, _MAX_DELAY = 0.02, 0.2
_SECONDS_TO_ANSWER = 30.0
_POLICY_ERROR_CODES = ("VALIDATION_ERROR", "EXECUTION_ERROR")
_MORE_SESSIONS = (
    "To run more episodes at once, pass `max_concurrent_envs` to the server's `create_app`, and set "
    "`SUPPORTS_CONCURRENT_SESSIONS = True` on its environment."
)


class Server:
    """The address of a server, and the queue of episodes that wait for one of its sessions.

    Its coroutines run on the event loop for user code.
    """

    def __init__(self, url: str, headers: dict[str, str] | None, max_wait: float) -> None:
        if not isinstance(headers, dict | None):
            raise TypeError("`headers` must be a dict of names and values.")
        remember_secrets({"url": url})
        remember_headers(headers)
        self.url = mask_secrets(url)
        if not isinstance(url, str) or not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", url):
            raise ValueError(
                f"{self.url!r:.200} is not the address of an OpenEnv server. Start the server yourself, and give its "
                "URL, such as http://127.0.0.1:8000."
            )
        if not isinstance(max_wait, int | float) or not max_wait > 0:
            raise ValueError(f"`max_wait` is {max_wait!r:.80}, but must be a number of seconds above 0.")
        self._client_class = _client_class()
        self._address, self._headers, self._max_wait = url.rstrip("/"), headers, max_wait
        # There is a queue for each event loop, because a loop that user code has blocked is replaced.
        self._queues = defaultdict[Any, asyncio.Semaphore](lambda: asyncio.Semaphore(_CONNECTING_AT_ONCE))
        self._refusing_since: float | None = None
        self._warnings: set[str] = set()

    def schemas(self) -> dict[str, Any]:
        """Return the JSON schemas of the server's actions and observations."""
        import httpx

        is_local = urlsplit(self._address).hostname in ("127.0.0.1", "localhost", "::1")  # No proxy applies to these.
        try:
            response = httpx.get(
                f"{self._address}/schema", headers=self._headers, timeout=_SECONDS_TO_ANSWER, trust_env=not is_local
            )
            schemas = response.raise_for_status().json()
            return {**schemas, "action": dict(schemas["action"])}
        except (httpx.HTTPError, httpx.InvalidURL, KeyError, TypeError, ValueError) as error:
            raise ConnectionError(
                f"No OpenEnv server answers at {self.url}/schema ({type(error).__name__}: {message_of(error):.300}). "
                "Start the server first, and check the URL and any `headers`."
            ) from None

    async def connect(self) -> Any:
        """Return a client that holds a session. While the server is full or down, keep trying for `max_wait`."""
        async with self._queues[asyncio.get_running_loop()]:
            delay = _FIRST_DELAY
            while True:
                try:
                    return await self._try_to_connect()
                except EnvironmentCrashError as error:
                    self._note_refusal(error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_DELAY)

    async def ask(self, request: Awaitable[Any]) -> Any:
        """Await a client's request. Only an error that the environment itself reports may be the policy's fault."""
        try:
            result = await request
        except Exception as error:
            if _code_of(error) in _POLICY_ERROR_CODES:
                raise
            what = f"The OpenEnv server at {self.url} failed with {type(error).__name__}: {message_of(error):.500}"
            raise EnvironmentCrashError(what) from error
        self._refusing_since = None
        return result

    def warn_once(self, what: str) -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            logger.warning("%s", visible(f"The OpenEnv server at {self.url} {what}"))

    async def _try_to_connect(self) -> Any:
        # `tool_timeout` limits each request.
        client = self._client_class(self._address, message_timeout_s=None, headers=self._headers, mode="simulation")
        try:
            await self.ask(asyncio.wait_for(_open_session(client), self._max_wait + _SECONDS_TO_ANSWER))
        except BaseException:
            await client.close()
            raise
        return client

    def _note_refusal(self, error: EnvironmentCrashError) -> None:
        """Warn that episodes are waiting, or raise if waiting longer cannot help."""
        code = _code_of(error.__cause__)
        if not (is_full := code == "CAPACITY_REACHED") and code is not None:
            raise error
        self._refusing_since = self._refusing_since or time.monotonic()
        if time.monotonic() - self._refusing_since > self._max_wait:
            remedy = f"Close its other clients, or raise `max_wait`. {_MORE_SESSIONS}" if is_full else "Restart it."
            raise EnvironmentCrashError(f"{error}. It has served no episode for {self._max_wait:g} s. {remedy}")
        if is_full:
            self.warn_once(f"has no free session, so episodes wait for their turn. {_MORE_SESSIONS}")
        else:
            self.warn_once(f"cannot be reached. New episodes wait for it for up to {self._max_wait:g} s.")


async def _open_session(client: Any) -> None:
    """Connect, and send a first request, because a full server accepts the socket and refuses only afterward."""
    await client.connect()
    try:
        await client.state()
    except RuntimeError as error:
        if _code_of(error) not in _POLICY_ERROR_CODES:  # An environment may have no state before its reset.
            raise


def _code_of(error: BaseException | None) -> str | None:
    """Return the code of the server's error response, which the client reports only in the exception's text."""
    found = re.search(r"\(code: (\w+)\)\Z", str(error)) if isinstance(error, RuntimeError) else None
    return found[1] if found else None


@functools.cache
def _client_class() -> Any:
    # The client imports gradio and fastmcp, which would otherwise send telemetry and check for updates.
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")
    try:
        from openenv.core import GenericEnvClient
    except ImportError as error:
        raise ImportError(
            """`OpenEnv` needs openenv. Add the `openenv` extra: in Umbel's folder, run `pip install ".[openenv]"`."""
        ) from error

    class Client(GenericEnvClient):
        async def _ensure_connected(self) -> None:
            """Never reconnect. After a restart, the episode would continue unnoticed in a session without a reset."""

    return Client
