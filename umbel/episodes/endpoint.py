"""The web server behind a harness's base URL. It listens only on 127.0.0.1."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from aiohttp import web

from umbel.episodes.chat_api import ChatAnswer

MOST_BYTES = 32 * 2**20  # the maximum size of a request's body
_BACKLOG = 4096  # all the episodes of a rollout may connect at once
_KEEP_ALIVE_SECONDS = 2.0

Responder: TypeAlias = Callable[[Any], Awaitable[ChatAnswer]]


class Endpoint:
    """An OpenAI-compatible server, all of whose methods run on one event loop.

    Each episode's base URL contains a secret key, which is valid only while the episode runs.
    """

    def __init__(self) -> None:
        self._episodes: dict[str, tuple[Responder, set[asyncio.Task[Any]]]] = {}
        self._runner: web.AppRunner | None = None

    @property
    def is_running(self) -> bool:
        return self._runner is not None

    async def start(self) -> None:
        if self._runner is None:
            app = web.Application(client_max_size=MOST_BYTES)
            app.router.add_post("/{key}/v1/chat/completions", self._complete)
            app.router.add_get("/{key}/v1/models", self._list_models)
            app.router.add_route("*", "/{path:.*}", self._refuse)
            self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=_BACKLOG).start()

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    @asynccontextmanager
    async def serving(self, respond: Responder) -> AsyncIterator[str]:
        """Yield the base URL for one episode. Requests that are still open when the block ends are cancelled."""
        assert self._runner
        key = secrets.token_urlsafe(32)
        self._episodes[key] = respond, set()
        try:
            yield f"http://127.0.0.1:{self._runner.addresses[0][1]}/{key}/v1"
        finally:
            for task in self._episodes.pop(key)[1]:
                task.cancel()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if (episode := self._episodes.get(request.match_info["key"])) is None:
            return _unknown_key()
        (respond, tasks), task = episode, asyncio.current_task()
        assert task
        tasks.add(task)
        try:
            if (request.content_length or 0) > MOST_BYTES:
                raise web.HTTPRequestEntityTooLarge(MOST_BYTES, request.content_length or 0)
            return await _answer(request, respond, json.loads(await request.read()))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "request_too_large", f"A request may have {MOST_BYTES:,} bytes. Send less.")
        except (ValueError, NotImplementedError, RecursionError) as error:
            return _error(400, getattr(error, "code", "invalid_request"), f"{error!s:.2000}")
        finally:
            tasks.discard(task)

    async def _list_models(self, request: web.Request) -> web.Response:
        if request.match_info["key"] not in self._episodes:
            return _unknown_key()
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "umbel"}
        return web.json_response({"object": "list", "data": [model]})

    async def _refuse(self, _: web.Request) -> web.Response:
        return _error(404, "not_found", "Only `chat/completions` and `models` are served, under an episode's base URL.")


async def _answer(request: web.Request, respond: Responder, body: Any) -> web.StreamResponse:
    """Write the response, and send keep-alive filler until then so that the client's read timeout does not fire.

    Invalid requests are refused immediately, so the filler never commits to status 200 for one of them.
    """
    streams, response = isinstance(body, dict) and bool(body.get("stream")), web.StreamResponse()
    response.content_type, response.charset = "text/event-stream" if streams else "application/json", "utf-8"
    turn = asyncio.ensure_future(respond(body))
    try:
        with suppress(ConnectionError):  # the client has gone
            while not (await asyncio.wait([turn], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await response.prepare(request)
                await response.write(b": waiting\n\n" if streams else b"\n")
            answer = turn.result()
            if streams:
                text = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, answer.chunks()), "[DONE]"])
            else:
                text = json.dumps(answer.whole())
            await response.prepare(request)
            await response.write_eof(text.encode())
        return response
    finally:
        turn.cancel()


def _unknown_key() -> web.Response:
    return _error(401, "invalid_api_key", "No running episode has this base URL. Use the one passed to the harness.")


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
