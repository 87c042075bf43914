"""Asking an OpenAI-compatible server for verdicts, with retries, a concurrency limit and a cache."""

import asyncio
import json
import math
import os
import random
import re
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import KW_ONLY, InitVar, dataclass, field
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from umbel.report.text import visible
from umbel.rewards.faults import VerdictError
from umbel.rewards.judge_text import Question
from umbel.utils.secrets import MASK, mask_secrets, remember_secrets

if TYPE_CHECKING:
    import aiohttp

_MAX_REPLY_BYTES = 2**22
_VERDICT_RETRIES = 2  # More would rarely help, and each one is paid for.
_MIN_KEY_LENGTH = 8  # Masking a placeholder such as "1" would change the verdict.
_FIXED_FIELDS = {"model", "messages", "stream", "n"}
_SETUP_HINTS = {
    **dict.fromkeys(range(300, 400), "Redirects are not followed, so give the final address as `base_url`."),
    401: "Check the API key, which comes from `api_key_env` or `api_key`.",
    402: "Check the account's balance.",
    **dict.fromkeys((404, 405), "Check `model`, and `base_url`, which usually ends with /v1."),
}
# A judge holds only a handle into this table, so its key is in none of its copies, pickles or descriptions.
_keys: dict[str, str] = {}
_jitter = random.Random()


class JudgeUnavailableError(ConnectionError):
    """The error for a missing verdict that the completion did not cause. It counts as an infrastructure failure."""

    retry_after: float | None = None  # the minimum delay before a retry, or None if no retry can help


def _temporary(message: str, retry_after: float = 0.0) -> JudgeUnavailableError:
    error = JudgeUnavailableError(message)
    error.retry_after = retry_after
    return error


@dataclass(eq=False)
class JudgeServer:
    """The settings of a judge's server, and the state that all calls of the judge share."""

    base_url: str
    model: str
    _: KW_ONLY
    api_key_env: str | None = None
    api_key: InitVar[str | None] = None
    request_options: Mapping[str, Any] | None = None
    timeout: float = 120.0
    retries: int = 5
    retry_delay: float = 1.0
    max_retry_delay: float = 60.0
    concurrency: int = 16
    cache_size: int = 10_000
    usage: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def __post_init__(self, api_key: str | None) -> None:
        remember_secrets([self.base_url, {"api_key": api_key}])
        if not _is_plain_url(self.base_url):
            raise ValueError(
                "A judge's `base_url` must be an address such as http://127.0.0.1:8000/v1, without a password or a "
                "query. Give a key through `api_key_env`."
            )
        if not isinstance(self.model, str) or not self.model:
            raise ValueError("A judge's `model` must be the name under which the server offers the model.")
        for name, least in (("retries", 0), ("concurrency", 1), ("cache_size", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"A judge's `{name}` is {value!r}, but must be a whole number of at least {least}.")
        for name in ("timeout", "retry_delay", "max_retry_delay"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 < value < math.inf:
                raise ValueError(f"A judge's `{name}` is {value!r}, but must be a positive number of seconds.")
        if fixed := sorted(_FIXED_FIELDS & json.loads(json.dumps(dict(self.request_options or {}))).keys()):
            raise ValueError(f"A judge sets {fixed[0]!r} itself. Remove it from `request_options`.")
        if api_key is not None and self.api_key_env is not None:
            raise ValueError("Give a judge either `api_key_env` or `api_key`, and not both.")
        self._handle = None
        if api_key is not None:
            self._handle = uuid.uuid4().hex
            _keys[self._handle] = api_key
        self._read_key()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_slots", "_cache")}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._slots, self._cache = asyncio.Semaphore(self.concurrency), OrderedDict[str, list[Any]]()

    @asynccontextmanager
    async def _connect(self, awaits_server: bool = True) -> AsyncIterator["JudgeSession"]:
        import aiohttp  # The import is deferred because worker processes load this package.

        key, timeout = self._read_key(), aiohttp.ClientTimeout(total=self.timeout)
        headers, connector = {"Authorization": f"Bearer {key}"} if key else {}, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as http:
            session = JudgeSession(self, http, awaits_server)
            try:
                yield session
            finally:
                self.usage.update(session.usage)

    def _read_key(self) -> str | None:
        if self._handle is None and self.api_key_env is None:
            return None
        if self._handle and self._handle not in _keys:
            raise ValueError("A pickled judge does not carry its `api_key` to another process. Use `api_key_env`.")
        key = _keys[self._handle] if self._handle else os.environ.get(str(self.api_key_env))
        if not key and not self._handle:
            # The key itself may have been given in place of the variable's name.
            name = self.api_key_env if re.fullmatch(r"[A-Z][A-Z_]*\d?", str(self.api_key_env)) else "of that name"
            raise ValueError(f"A judge has an `api_key_env`, but the environment variable {name} is not set. Set it.")
        if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise ValueError("A judge's API key must be printable ASCII text without spaces. Copy it again.")
        remember_secrets({"api_key": key})
        return key


@dataclass(eq=False)
class JudgeSession:
    """The requests of one call of a judge, which share connections.

    Attributes:
        awaits_server: Whether to retry when nothing answers at the address.
        usage: The numbers of requests, failures and tokens so far.
    """

    server: JudgeServer
    http: "aiohttp.ClientSession"
    awaits_server: bool
    usage: Counter[str] = field(default_factory=Counter)
    _asked: dict[tuple[str, bool], asyncio.Task[list[Any]]] = field(default_factory=dict)

    async def ask(self, question: Question, is_fresh: bool = False) -> list[Any]:
        """Return the verdict's values. Equal questions share one request, and `is_fresh` bypasses the cache."""
        cache, label = self.server._cache, question.label
        if label in cache and not is_fresh:
            self.usage["cache_hits"] += 1
            cache.move_to_end(label)
            return cache[label]
        if (label, is_fresh) in self._asked:
            self.usage["cache_hits"] += 1
        else:
            self._asked[label, is_fresh] = asyncio.create_task(self._with_retries(question))
        cache[label] = values = await self._asked[label, is_fresh]
        while len(cache) > self.server.cache_size:
            cache.popitem(last=False)
        return values

    async def _with_retries(self, question: Question) -> list[Any]:
        server, outages, malformed = self.server, 0, 0
        async with server._slots:  # A request keeps its slot while it backs off, which relieves the server.
            while True:
                try:
                    reply = await self._reply(question)
                except VerdictError:
                    self.usage["rejections"] += 1
                    raise
                except JudgeUnavailableError as error:
                    self.usage["outages"] += 1
                    if error.retry_after is None or (outages := outages + 1) > server.retries:
                        raise
                    backoff = server.retry_delay * 2 ** min(outages - 1, 32) * _jitter.uniform(1, 1.5)
                    await asyncio.sleep(min(max(backoff, error.retry_after), server.max_retry_delay))
                    continue
                try:
                    return question.read(reply)
                except VerdictError:
                    self.usage["malformed_verdicts"] += 1
                    if (malformed := malformed + 1) > min(server.retries, _VERDICT_RETRIES):
                        raise

    async def _reply(self, question: Question) -> str:
        """Send one request, and return the judge's text. No error is chained, because aiohttp's hold the headers."""
        import aiohttp

        server, body = self.server, bytearray()
        url, who = f"{server.base_url.rstrip('/')}/chat/completions", f"The judge at {server.base_url}"
        request = {**(server.request_options or {}), "model": server.model, "messages": question.messages}
        self.usage["requests"] += 1
        try:
            async with self.http.post(url, json=request, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise JudgeUnavailableError(f"{who} sent a reply of over {_MAX_REPLY_BYTES:,} bytes.")
        except TimeoutError:
            raise _temporary(f"{who} did not reply within its `timeout` of {server.timeout:g} s.") from None
        except aiohttp.ClientError as error:
            is_final = isinstance(error, aiohttp.ClientConnectorError) and not self.awaits_server
            message = f"{who} cannot be reached: {self._shown(str(error))}. Check `base_url`, and that the server runs."
            raise (JudgeUnavailableError if is_final else _temporary)(message) from None

        status, text = response.status, body.decode(errors="replace")
        with suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
            if status == 200:
                return self._content(json.loads(text))
        message = f"{who} answered with HTTP {status}{' but no chat completion' * (status == 200)}: {self._shown(text)}"
        if status in _SETUP_HINTS:
            raise JudgeUnavailableError(f"{message} {_SETUP_HINTS[status]}")
        if 400 <= status < 500 and status not in (407, 408, 409, 429):  # such as a text that is too long, or filtered
            raise VerdictError(message)
        raise _temporary(message, _seconds_until(response.headers.get("Retry-After", "")))

    def _content(self, reply: Any) -> str:
        for name in ("prompt_tokens", "completion_tokens"):
            if type(count := (reply.get("usage") or {}).get(name)) is int:
                self.usage[name] += count
        choice = reply["choices"][0]
        if choice.get("finish_reason") == "length":  # Any verdict in it may be a draft.
            return "(The reply was cut off. Raise its token limit in `request_options`.)"
        content = choice["message"].get("content") or ""
        return self._without_key(content if isinstance(content, str) else "".join(p.get("text", "") for p in content))

    def _without_key(self, text: str) -> str:
        key = self.http.headers.get("Authorization", "").removeprefix("Bearer ")
        return text.replace(key, MASK) if len(key) >= _MIN_KEY_LENGTH else text

    def _shown(self, text: str) -> str:
        return visible(mask_secrets(" ".join(self._without_key(text)[:4000].split()))[:300])


def _is_plain_url(url: Any) -> bool:
    with suppress(ValueError):
        if isinstance(url, str) and not re.search(r"[\s@?#]", url):
            parts = urlsplit(url)
            return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _seconds_until(retry_after: str) -> float:
    """Return the delay in a `Retry-After` header, which holds seconds or a date, or 0 if it holds neither."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
