"""The request parsing that all APIs share. It takes messages and tools in the format of chat completions."""

import json
from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from umbel.episodes.apis.base import ChatRequest, ImageReader, Json, RequestError
from umbel.episodes.grammars import Constraint
from umbel.episodes.tools import tool_schema
from umbel.transcript import Message

UNSUPPORTED_PART = (
    "A part must be text, or an image that is embedded in base64, as in a `data:` URL. Nothing is fetched."
)
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# These fields never affect a reply.
_LABEL_FIELDS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_MAX_STOPS = 16


@dataclass(frozen=True)
class ToolChoice:
    """The tool calls that a request asks for.

    Attributes:
        mode: "auto", "none" or "required".
        names: The names of the tools that may be called, or None for all.
    """

    mode: str = "auto"
    names: list[Any] | None = None
    is_parallel: bool = True


def build_request(
    messages: Any,
    tools: Any,
    *,
    choice: ToolChoice,
    schema: Json | None,
    max_tokens: int | None,
    stops: list[str],
    ignored: set[str],
    read_image: ImageReader,
) -> ChatRequest:
    """Validate the messages and tools, and combine the tool choice and the reply's schema into a constraint."""
    allowed = tools = _read_tools(tools)
    if choice.names is not None:
        offered = {tool["function"]["name"] for tool in tools}
        are_offered = is_list_of(choice.names, str) and offered.issuperset(choice.names)
        require(are_offered, "`tool_choice` names a tool that is not in `tools`.")
        names = set(choice.names)
        allowed = [tool for tool in tools if tool["function"]["name"] in names]
    may_call, constraint = choice.mode != "none", None
    if choice.mode == "required":
        require(bool(allowed), "`tool_choice` requires a tool call, but the request offers no tool.")
        constraint = Constraint(tuple(allowed), None, choice.is_parallel)
    elif schema is not None:
        constraint = Constraint(tuple(allowed) if may_call else (), schema, choice.is_parallel)
    else:
        tools = allowed  # no grammar restricts a free reply, so the policy is shown only what it may call
        if tools and may_call and not choice.is_parallel:
            ignored = ignored | {"parallel_tool_calls"}
    return ChatRequest(_read_messages(messages, read_image), tools, max_tokens, stops, may_call, constraint, ignored)


def ignored_fields(body: Json, used: Collection[str], supported: Mapping[str, tuple[Any, ...]]) -> set[str]:
    """Return the names of the fields that have no effect.

    Args:
        supported: The only values that some fields may have. Any other value is refused.
    """
    for name, values in supported.items():
        if name in body and body[name] not in values:
            remedy = f"can only be {' or '.join(map(json.dumps, values))}" if values else "is not supported"
            raise RequestError(f"`{name}` {remedy} in training.")
    return body.keys() - used - supported.keys() - _LABEL_FIELDS


def read_limit(body: Json, name: str) -> int | None:
    limit = body.get(name)
    require(limit is None or (type(limit) is int and limit > 0), f"`{name}` must be a whole number above 0.")
    return limit


def read_stops(body: Json, name: str) -> list[str]:
    stops = [body[name]] if isinstance(body.get(name), str) else body.get(name, [])
    are_stops = is_list_of(stops, str) and all(stops) and len(stops) <= _MAX_STOPS
    require(are_stops, f"`{name}` must be a string, or a list of at most {_MAX_STOPS}. None may be empty.")
    return stops


def read_object(body: Json, name: str) -> Json:
    """Return an optional field that holds an object, without its null fields."""
    require(isinstance(given := body.get(name, {}), dict), f"`{name}` must be an object.")
    return without_nulls(given)


def read_objects(given: Any, name: str) -> list[Json]:
    require(is_list_of(given, dict), f"`{name}` must be a list of objects.")
    return given


def read_schema(given: Any, name: str) -> Json | None:
    """Return the JSON schema of an output format, or None for plain text."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise RequestError(f'`{name}` must have the type "text", "json_object", or "json_schema" with a `schema`.')


def read_openai_choice(body: Json) -> ToolChoice:
    """Read `tool_choice` and `parallel_tool_calls`. OpenAI's two APIs differ only in how deeply they nest them."""
    is_parallel, given = body.get("parallel_tool_calls", True), body.get("tool_choice", "auto")
    require(isinstance(is_parallel, bool), "`parallel_tool_calls` must be true or false.")
    match _unnested(given):
        case "auto" | "none" | "required":
            return ToolChoice(given, None, is_parallel)
        case {"type": "function", "name": name}:
            return ToolChoice("required", [name], False)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": tools}:
            names = [_unnested(each).get("name") for each in read_objects(tools, "tool_choice.tools")]
            return ToolChoice(mode, names, is_parallel)
    raise RequestError('`tool_choice` must be "auto", "none", "required", a function, or a list of allowed tools.')


def _unnested(given: Any) -> Any:
    """Convert `{"type": "a", "a": {...}}` to `{"type": "a", ...}`."""
    match given:
        case {"type": str(kind)} if isinstance(given.get(kind), dict):
            return given[kind] | {"type": kind}
    return given


def function_tool(tool: Json, kind: str, schema_field: str) -> Json:
    """Convert a tool whose fields are not nested. Refuse one that the API's provider would have to run.

    Args:
        kind: The API's `type` for a tool that the client runs.
    """
    if (given := tool.get("type") or kind) != kind:
        raise RequestError(f"The built-in tool type {given!r:.80} is not supported. Give the tool a JSON schema.")
    require(isinstance(tool.get("name"), str), "Each of `tools` needs a `name`.")
    parameters = tool.get(schema_field) or {"type": "object", "properties": {}}
    strict = {"strict": True} if tool.get("strict") else {}
    return tool_schema(tool["name"], tool.get("description"), parameters, **strict)


def look_up(stored: dict[str, Any], name: Any, code: str) -> Any:
    """Return what was stored under an id from an earlier response."""
    if not isinstance(name, str) or name not in stored:
        raise RequestError(f"The id {name!r:.80} is unknown. Responses are kept only within their own episode.", code)
    return stored[name]


def without_nulls(given: Json) -> Json:
    return {name: value for name, value in given.items() if value is not None}


def _read_messages(given: Any, read_image: ImageReader) -> list[Message]:
    require(is_list_of(given, dict) and bool(given), "`messages` must be a list of at least one object.")
    messages: list[Message] = []
    called: dict[str, str] = {}
    order: dict[str, int] = {}
    results: list[int] = []  # the call index of each tool result at the end of `messages`
    for each in given:
        role = each.get("role")
        require(isinstance(role, str) and role in _ROLES, f"A message's `role` must be one of {list(_ROLES)}.")
        message = {"role": _ROLES[role], "content": _read_content(each.get("content"), read_image)}
        if isinstance(reasoning := each.get("reasoning") or each.get("reasoning_content"), str):
            message["reasoning_content"] = reasoning
        if calls := each.get("tool_calls"):
            require(is_list_of(calls, dict), "`tool_calls` must be a list of objects.")
            message["tool_calls"] = [{"type": "function", "function": _read_call(call)} for call in calls]
            called |= {str(call.get("id")): call["function"]["name"] for call in calls}
            order = {str(call["id"]): number for number, call in enumerate(calls) if call.get("id")}
        if role != "tool":
            messages.append(message | ({"name": each["name"]} if isinstance(each.get("name"), str) else {}))
            results = []
            continue
        call_id = str(each.get("tool_call_id"))
        message["name"] = called.get(call_id) or str(each.get("name") or "tool")
        # Most chat templates omit call ids, so the policy can match results to calls only by their order.
        index = bisect_right(results, number := order.get(call_id, len(order)))
        messages.insert(len(messages) - len(results) + index, message)
        results.insert(index, number)
    return messages


def _read_content(content: Any, read_image: ImageReader) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    require(is_list_of(content, dict), "A message's `content` must be a string, or a list of parts.")
    blocks = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                blocks.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
                blocks.append({"type": "image", "image": read_image(url)})
            case _:
                raise RequestError(UNSUPPORTED_PART)
    return blocks if any("image" in block for block in blocks) else "\n".join(block["text"] for block in blocks)


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str(text)}}:
            arguments = json.loads(text or "{}")
            require(isinstance(arguments, dict), "A call's `arguments` must hold a JSON object.")
            return {"name": name, "arguments": arguments}
    raise RequestError("A tool call needs a `function` with a `name`, and `arguments` as a string of JSON.")


def _read_tools(tools: Any) -> list[Json]:
    functions = [each.get("function") for each in tools] if is_list_of(tools, dict) else [None]
    are_named = all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions)
    require(are_named, "`tools` must be a list of objects, each with a `function` that has a `name`.")
    return tools


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def require(holds: bool, message: str) -> None:
    if not holds:
        raise RequestError(message)
