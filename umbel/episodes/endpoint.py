"""The web server behind a harness's base URL. It listens only on 127.0.0.1."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aiohttp import web

from umbel.episodes.apis.base import Api, ChatAnswer, ChatRequest, ImageReader, Json, RequestError
from umbel.episodes.apis.chat_completions import ChatCompletions, openai_error
from umbel.episodes.apis.messages import Messages, anthropic_error
from umbel.episodes.apis.reading import require, without_nulls
from umbel.episodes.apis.responses import Responses

MAX_BODY_BYTES = 32 * 2**20
_BACKLOG = 4096  # all the episodes of a rollout may connect at once
_KEEP_ALIVE_SECONDS = 2.0

_APIS: dict[str, Callable[[], Api]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}
_NO_ROUTE = (
    f"The endpoint serves only POST to {', '.join(f'`{each}`' for each in _APIS)} and GET to `models`, under an "
    "episode's base URL. For token counts, read the `usage` of a response."
)
# The model list has the fields of both OpenAI's and Anthropic's APIs.
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "umbel"}
_MODEL |= {"type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z"}
_MODELS = {"object": "list", "data": [_MODEL], "has_more": False, "first_id": "policy", "last_id": "policy"}

Responder: TypeAlias = Callable[[Callable[[ImageReader], ChatRequest]], Awaitable[ChatAnswer]]


@dataclass
class _Served:
    """A running episode's responder, its state in each API, and its open requests."""

    respond: Responder
    apis: dict[str, Api] = field(default_factory=lambda: {route: make() for route, make in _APIS.items()})
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)


class Endpoint:
    """A server of OpenAI's and Anthropic's APIs, all of whose methods run on one event loop.

    Each episode's base URL contains a secret key, which is valid only while the episode runs.

    Attributes:
        keeps_connections: Whether a connection stays open after a response.
    """

    def __init__(self) -> None:
        self._episodes: dict[str, _Served] = {}
        self._runner: web.AppRunner | None = None
        self.keeps_connections = True

    @property
    def is_running(self) -> bool:
        return self._runner is not None

    async def start(self) -> None:
        if self._runner is None:
            app = web.Application(client_max_size=MAX_BODY_BYTES)
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=_BACKLOG).start()

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    @asynccontextmanager
    async def serving(self, respond: Responder) -> AsyncIterator[str]:
        """Yield the base URL for one episode. Requests that are still open when the block ends are canceled."""
        assert self._runner
        key = secrets.token_urlsafe(32)
        self._episodes[key] = _Served(respond)
        try:
            yield f"http://127.0.0.1:{self._runner.addresses[0][1]}/{key}/v1"
        finally:
            for task in self._episodes.pop(key).tasks:
                task.cancel()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        key, _, route = request.match_info["path"].partition("/v1/")
        route = route.removeprefix("v1/")  # Anthropic's client adds its own "/v1" to the base URL
        response = web.StreamResponse()
        response.content_type, response.charset = "application/json", "utf-8"
        if not self.keeps_connections:
            response.force_close()
        with suppress(ConnectionError):  # the client has gone
            try:
                text = await self._route(request, response, key, route)
            except (ValueError, NotImplementedError, RecursionError) as error:
                refusal = error if isinstance(error, RequestError) else RequestError(str(error))
                is_anthropic = route.startswith("messages") or "anthropic-version" in request.headers
                message, status = f"{refusal!s:.2000}", refusal.status
                text = json.dumps(
                    anthropic_error(status, message) if is_anthropic else openai_error(refusal.code, message)
                )
                if not response.prepared:
                    response.set_status(status)
                    response.content_type = "application/json"
            await response.prepare(request)
            await response.write_eof(text.encode())
        return response

    async def _route(self, request: web.Request, response: web.StreamResponse, key: str, route: str) -> str:
        """Return the text of the response."""
        if not route:
            raise RequestError(_NO_ROUTE, "not_found", 404)
        if (served := self._episodes.get(key)) is None:
            message = "No running episode has this base URL. Use the one passed to the harness."
            raise RequestError(message, "invalid_api_key", 401)
        if (request.method, route) == ("GET", "models"):
            return json.dumps(_MODELS)
        task = asyncio.current_task()
        assert task
        served.tasks.add(task)
        try:
            if request.method != "POST" or route not in served.apis:
                await served.respond(_no_route)  # the episode must know that the resulting error is not the policy's
            return await _answer(request, response, served.apis[route], served.respond)
        finally:
            served.tasks.discard(task)


async def _answer(request: web.Request, response: web.StreamResponse, api: Api, respond: Responder) -> str:
    """Return the text of the answer. Until then, send keep-alive bytes so that the client does not time out.

    Invalid requests are refused immediately, before those bytes commit the response to status 200.
    """
    body = await _read_body(request)
    if streams := bool(body.get("stream")):
        response.content_type = "text/event-stream"
    turn = asyncio.ensure_future(respond(lambda read_image: api.read(body, read_image)))
    try:
        while not (await asyncio.wait([turn], timeout=_KEEP_ALIVE_SECONDS))[0]:
            await response.prepare(request)
            await response.write(b": waiting\n\n" if streams else b"\n")
    finally:
        turn.cancel()
    whole = api.write(body, turn.result())
    return "".join(api.stream(body, whole)) if streams else json.dumps(whole)


async def _read_body(request: web.Request) -> Json:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            require(isinstance(body := json.loads(await request.read()), dict), "The body must be a JSON object.")
            return without_nulls(body)
    raise RequestError(f"A request may have at most {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413)


def _no_route(_: ImageReader) -> ChatRequest:
    raise RequestError(_NO_ROUTE, "not_found", 404)
