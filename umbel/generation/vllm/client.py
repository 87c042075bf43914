"""HTTP to one vLLM server. No wait is endless, and every failure names the server and the remedy."""

import http.client
import ipaddress
import json
import os
import re
import socket
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from umbel.generation.protocol import EngineError
from umbel.generation.vllm.line import Line, LineHandler, LineRequest

START_COMMAND = "`umbel serve MODEL`"
TOKENS_FLAG = "--enable-scale-out"  # it opens the one route that takes ids together with images

_POLL_SECONDS = 0.5


class UnavailableError(EngineError):
    """The server answered with status 503. It did not run the request, so the request can be sent again."""


class ServerClient:
    """`timeout` is the longest that the server may stay silent, in seconds."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.timeout = timeout
        self._address = urlsplit(url)
        proxies: dict[str, str] | None = {} if _is_loopback(self._address.hostname or "") else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), LineHandler())

    def error(self, problem: str, kind: type[EngineError] = EngineError) -> EngineError:
        return kind(f"The vLLM server at {self.url} {problem}")

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                self._request("/health", None, max(deadline - time.monotonic(), _POLL_SECONDS))
                return
            except (OSError, http.client.HTTPException) as error:
                if time.monotonic() + _POLL_SECONDS > deadline:
                    raise self.error(
                        f"did not answer within {self.timeout:g} s ({error}). Start it with {START_COMMAND}, check "
                        "the address, or raise `vllm_server_timeout`."
                    ) from error
                time.sleep(_POLL_SECONDS)

    def call(self, route: str, body: dict[str, Any] | None = None, line: Line | None = None) -> Any:
        """`send`, for a route that answers in JSON."""
        text = self.send(route, body, line)
        try:
            return json.loads(text or "null")
        except ValueError as error:
            raise self.error(f"answered {route} with {text!r:.80}, so it is not vLLM. Check the address.") from error

    def send(self, route: str, body: dict[str, Any] | None = None, line: Line | None = None) -> str:
        """GET, or POST if there is a body. A call over a `line` has no timeout, so its caller must keep watch."""
        try:
            return self._request(route, body, None if line else self.timeout, line)
        except urllib.error.HTTPError as error:
            kind = UnavailableError if error.code == http.HTTPStatus.SERVICE_UNAVAILABLE else EngineError
            raise self.error(f"answered {route} with status {error.code}{_advice(error)}", kind) from error
        except (OSError, http.client.HTTPException) as error:
            if isinstance(getattr(error, "reason", error), TimeoutError):
                raise self.too_slow(route) from error
            raise self.error(
                f"went away during {route} ({error}). See its log, start it again, and resume from a checkpoint."
            ) from error

    def too_slow(self, task: str) -> EngineError:
        return self.error(
            f"made no progress with {task} for {self.timeout:g} s. Restart it if it hangs, or raise "
            "`vllm_server_timeout` if it is only slow."
        )

    def tokens_generated(self) -> float | None:
        """The server's own count, or None if it keeps none or does not answer."""
        try:
            text = self._request("/metrics", None, self.timeout)
        except (OSError, http.client.HTTPException):
            return None
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", text, re.MULTILINE)))

    def own_address(self) -> str:
        """This machine's address as the server sees it."""
        port = self._address.port or socket.getservbyname(self._address.scheme)
        with socket.create_connection((self._address.hostname, port), self.timeout) as connection:
            return connection.getsockname()[0]

    def _request(self, route: str, body: dict[str, Any] | None, timeout: float | None, line: Line | None = None) -> str:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = LineRequest(self.url + route, None if body is None else json.dumps(body).encode(), headers)
        request.line = line
        with self._opener.open(request, timeout=timeout) as response:
            return response.read().decode(errors="replace")


def _advice(error: urllib.error.HTTPError) -> str:
    if error.code == 404:
        return (
            f". It lacks the routes for training: start it with {START_COMMAND}, "
            "or with VLLM_SERVER_DEV_MODE=1 and, for adapters, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        )
    if error.code == 401:
        return ". Set VLLM_API_KEY to the key that it was started with."
    text = error.read().decode(errors="replace")
    if TOKENS_FLAG in text:
        return f". Images need this route: restart it with {START_COMMAND}, or with `{TOKENS_FLAG}`."
    remedy = "Mend that, in the config or in its flags." if error.code < 500 else "See its log, and restart it."
    return f": {text!r:.500}. {remedy}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
