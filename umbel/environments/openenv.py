"""An OpenEnv server as an environment: its actions as tools or as plain text, and its observations as messages."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from umbel.config.options import hint
from umbel.environments.openenv_server import Server
from umbel.episodes.environments import RemoteEnvironment
from umbel.episodes.tools import Tool, ToolResult, tool_schema
from umbel.rewards.faults import EnvironmentCrashError
from umbel.utils.calls import on_users_loop

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # A server with one of these accepts tool calls.
_HIDDEN_FIELDS = ("metadata", "reward", "done")


class OpenEnv:
    """A running OpenEnv server, to pass as `environment_factory`. Each episode gets its own session.

    The model calls the server's MCP tools if it has any, and otherwise one tool, `step`, whose arguments are the fields
    of the server's action. Episodes wait in a queue while the server is full or is restarting.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        text_field: A string field of the action. If it is set, there are no tools, and the field gets each whole reply.
        observation_fields: The fields of an observation that the model sees. By default, it sees all but `metadata`.
        headers: HTTP headers to send, for example for authorization.
        max_wait: How many seconds to wait while the server serves none of this rank's episodes. After that, the
            waiting episodes crash.
    """

    def __init__(
        self,
        url: str,
        text_field: str | None = None,
        observation_fields: list[str] | None = None,
        headers: dict[str, str] | None = None,
        max_wait: float = 600.0,
    ) -> None:
        self._server = Server(url, headers, max_wait)
        self._text_field, self._shown = text_field, observation_fields
        schemas = self._server.schemas()
        action, fields = schemas["action"], _fields(schemas["action"])
        self._calls_tools = action.get("title") in _MCP_ACTIONS
        if observation_fields is not None:
            _check_observation_fields(observation_fields, schemas)
        if text_field is not None:
            _check_text_field(text_field, {} if self._calls_tools else fields, action.get("required", ()))
            self._tools = []
        elif self._calls_tools:
            self._tools = self._listed_tools()
        else:
            parameters = {name: action[name] for name in ("required", "$defs") if name in action}
            description = action.get("description") or "Take an action in the environment."
            self._tools = [tool_schema("step", description, {"type": "object", "properties": fields, **parameters})]

    def __call__(self) -> "OpenEnvSession":
        return (OpenEnvSession if self._text_field is None else OpenEnvTextSession)(self)

    def _listed_tools(self) -> list[dict[str, Any]]:
        async def listed() -> Any:
            client = await self._server.connect()
            try:
                return (await client.step({"type": "list_tools"})).observation.get("tools")
            finally:
                await client.close()

        tools, error, *_ = on_users_loop(listed()).result()
        if not tools:
            cause = f" It failed with {error!r:.300}." if error else ""
            raise ValueError(f"The OpenEnv server at {self._server.url} lists no tools.{cause} Check its log.")
        return [tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]

    def _text(self, observation: Mapping[str, Any]) -> str:
        """Return the value of the only field that the model sees, or else all those fields as JSON."""
        names = self._shown or [name for name in observation if name not in _HIDDEN_FIELDS]
        shown = {name: observation[name] for name in names if observation.get(name) is not None}
        value = shown.get(names[0], "") if len(names) == 1 else shown or ""
        return _as_text(value)


class OpenEnvSession(RemoteEnvironment):
    """An environment that holds a server session for one episode at a time.

    Attributes:
        results: The client's `StepResult` of the episode's reset and of each step, for reward functions to read.
    """

    def __init__(self, source: OpenEnv) -> None:
        self._source, self._server = source, source._server
        self._client: Any = None
        self._failure: BaseException | None = None
        self._in_order, self._is_over = asyncio.Lock(), False
        self.results: list[Any] = []

    def tools(self) -> list[Tool]:
        return [self._tool(schema) for schema in self._source._tools]

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        self._client, self._failure, *_ = await asyncio.wrap_future(on_users_loop(self._server.connect()))
        try:
            yield
        finally:
            if self._client:
                await asyncio.shield(asyncio.wrap_future(on_users_loop(self._close(self._client))))

    async def reset(self, seed: int, **row: Any) -> str | None:
        if self._failure:
            raise self._failure
        prompt = row.pop("prompt", None)
        self.results, self._is_over = [await self._server.ask(self._client.reset(seed=seed, **row))], False
        text = self._source._text(self.results[0].observation)
        return "\n\n" * bool(prompt and prompt[-1].get("content")) + text if text else None

    async def _act(self, action: dict[str, Any]) -> ToolResult:
        async with self._in_order:  # The calls of one turn share a socket, whose responses carry no request id.
            if self._is_over:
                return ToolResult("The episode is over.", done=True)
            try:
                result = await self._server.ask(self._client.step(action))
            except (asyncio.CancelledError, EnvironmentCrashError):
                self._is_over = True  # The client drops its session when a call times out.
                raise
            self.results.append(result)
            self._is_over = result.done
        if result.done and all(each.reward is None for each in self.results[1:]):
            self._server.warn_once(
                "ended an episode without giving any reward, which counts as 0. If it never gives one, add a reward "
                "function."
            )
        is_call = self._source._calls_tools and "tool_name" in result.observation and not self._source._shown
        text = _tool_text(result.observation) if is_call else self._source._text(result.observation)
        return ToolResult(text, result.reward, result.done)

    def _tool(self, schema: dict[str, Any]) -> Tool:
        async def call(**arguments: Any) -> ToolResult:
            as_call = {"type": "call_tool", "tool_name": schema["function"]["name"], "arguments": arguments}
            return await self._act(as_call if self._source._calls_tools else arguments)

        return Tool(schema, call)

    @staticmethod
    async def _close(client: Any) -> None:
        await client.close()  # The client must be called on the event loop that it connected on.


class OpenEnvTextSession(OpenEnvSession):
    async def step(self, reply: str) -> tuple[str, float | None, bool, bool, dict[str, Any]]:
        result = await self._act({str(self._source._text_field): reply})
        return result.content, result.reward, result.done, False, {}


def _tool_text(observation: Mapping[str, Any]) -> str:
    if error := observation.get("error"):
        return str({"error": error.get("message") if isinstance(error, Mapping) else error})
    result = observation.get("result")
    if isinstance(result, Mapping) and isinstance(blocks := result.get("content"), list):
        return "\n".join(block.get("text", f"[{block.get('mimeType') or block.get('type')}]") for block in blocks)
    return _as_text(result)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fields(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}


def _check_text_field(name: str, fields: Mapping[str, Any], required: Any) -> None:
    strings = [
        each
        for each, field in fields.items()
        if any(kind.get("type") == "string" for kind in field.get("anyOf", [field]))
    ]
    if name not in strings:
        raise ValueError(
            f"`text_field` is {name!r:.80}, but the string fields of the server's action are {strings}."
            f"{hint(name, strings) or ' Name one of them, or remove it to use tools.'}"
        )
    if others := [each for each in required if each != name]:
        raise ValueError(f"The server's action also needs {others}, which a plain reply lacks. Remove `text_field`.")


def _check_observation_fields(names: Any, schemas: Mapping[str, Any]) -> None:
    if not isinstance(names, list | tuple) or not names:
        raise ValueError(f"`observation_fields` is {names!r:.80}. Give a list of at least one name.")
    kinds = (schemas.get(kind) or {} for kind in ("observation", "reset_observation"))
    known = [*dict.fromkeys(name for kind in kinds for name in kind.get("properties", ()))]
    known = [name for name in known if name not in ("reward", "done")]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"The server's observations have no field {unknown[0]!r}, only {known}.{hint(unknown[0], known)}"
        )
