"""The wire format of OpenAI's chat completions API: parsing a request, and writing a plain or streamed response."""

import json
import secrets
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from umbel.transcript import Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_USED_FIELDS = {
    "messages",
    "tools",
    "tool_choice",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "stream",
    "stream_options",
}
_LABEL_FIELDS = {"model", "user", "metadata", "store"}  # fields that never affect a reply
_MAX_STOPS = 16
# Fields that training supports only in part, with their supported values.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "functions": ([],),
}


class RequestError(ValueError):
    """An error that the client receives as a response with status 400."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class ChatRequest:
    """A validated request, with its messages in the format that chat templates take.

    Attributes:
        may_call: Whether to parse tool calls. It is False under `tool_choice="none"`, but the tools stay in the prompt.
        ignored: The fields that the request set but that have no effect, such as `temperature`.
    """

    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None
    stops: list[str]
    may_call: bool
    streams: bool
    wants_usage: bool
    model: str
    ignored: set[str]

    @classmethod
    def read(cls, body: Any, read_image: Callable[[str], Any]) -> "ChatRequest":
        _require(isinstance(body, dict), "The body must be a JSON object.")
        given = {name: value for name, value in body.items() if value is not None}
        for name, allowed in _SUPPORTED_VALUES.items():
            words = " or ".join(map(json.dumps, allowed))
            _require(given.get(name, allowed[0]) in allowed, f"`{name}` can only be {words} in training.")
        limit = given.get("max_completion_tokens", given.get("max_tokens"))
        _require(limit is None or (type(limit) is int and limit > 0), "`max_tokens` must be a whole number above 0.")
        stops = [given["stop"]] if isinstance(given.get("stop"), str) else given.get("stop", [])
        are_stops = _is_list_of(stops, str) and all(stops) and len(stops) <= _MAX_STOPS
        _require(are_stops, f"`stop` must be a string, or a list of at most {_MAX_STOPS}. None may be empty.")
        options = given.get("stream_options", {})
        return cls(
            _read_messages(given.get("messages"), read_image),
            _read_tools(given.get("tools", [])),
            limit,
            stops,
            may_call=given.get("tool_choice") != "none",
            streams=bool(given.get("stream")),
            wants_usage=isinstance(options, dict) and bool(options.get("include_usage")),
            model=str(given.get("model", "policy")),
            ignored=given.keys() - _USED_FIELDS - _LABEL_FIELDS - _SUPPORTED_VALUES.keys(),
        )


@dataclass(frozen=True)
class ChatAnswer:
    """The response to a request.

    Attributes:
        read: The number of prompt tokens.
        written: The number of completion tokens.
    """

    request: ChatRequest
    message: Message
    is_finished: bool
    read: int
    written: int

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "finish_reason": self._reason()}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def chunks(self) -> Iterator[dict[str, Any]]:
        head, message = self._head("chat.completion.chunk"), self._message()
        calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", ()))]
        for delta in (message, *calls):
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._reason()}]}
        if self.request.wants_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _head(self, kind: str) -> dict[str, Any]:
        name = f"chatcmpl-{secrets.token_hex(12)}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.request.model}

    def _message(self) -> Message:
        message = dict(self.message)
        if "reasoning_content" in message:  # clients differ in which name they read
            message["reasoning"] = message["reasoning_content"]
        if calls := message.pop("tool_calls", None):
            functions = (each["function"] for each in calls)
            written = ({"name": each["name"], "arguments": json.dumps(each["arguments"])} for each in functions)
            message["tool_calls"] = [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": each} for each in written
            ]
        return message

    def _reason(self) -> str:
        return "length" if not self.is_finished else "tool_calls" if self.message.get("tool_calls") else "stop"

    def _usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.read, "completion_tokens": self.written, "total_tokens": self.read + self.written}


def _read_messages(given: Any, read_image: Callable[[str], Any]) -> list[Message]:
    _require(_is_list_of(given, dict) and bool(given), "`messages` must be a list of at least one object.")
    messages: list[Message] = []
    called: dict[str, str] = {}
    order: dict[str, int] = {}
    results: list[int] = []  # the call index of each tool result at the end of `messages`
    for each in given:
        role = each.get("role")
        _require(isinstance(role, str) and role in _ROLES, f"A message's `role` must be one of {list(_ROLES)}.")
        message = {"role": _ROLES[role], "content": _read_content(each.get("content"), read_image)}
        if isinstance(reasoning := each.get("reasoning") or each.get("reasoning_content"), str):
            message["reasoning_content"] = reasoning
        if calls := each.get("tool_calls"):
            _require(_is_list_of(calls, dict), "`tool_calls` must be a list of objects.")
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


def _read_content(content: Any, read_image: Callable[[str], Any]) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    _require(_is_list_of(content, dict), "A message's `content` must be a string, or a list of parts.")
    blocks = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                blocks.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
                blocks.append({"type": "image", "image": read_image(url)})
            case _:
                raise RequestError("A part must be text, or an image as a `data:` URL. Nothing is fetched.")
    return blocks if any("image" in block for block in blocks) else "\n".join(block["text"] for block in blocks)


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": str(text)}}:
            arguments = json.loads(text or "{}")
            _require(isinstance(arguments, dict), "A call's `arguments` must hold a JSON object.")
            return {"name": name, "arguments": arguments}
    raise RequestError("A tool call needs a `function` with a `name`, and `arguments` as a string of JSON.")


def _read_tools(tools: Any) -> list[dict[str, Any]]:
    functions = [each.get("function") for each in tools] if _is_list_of(tools, dict) else [None]
    are_named = all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions)
    _require(are_named, "`tools` must be a list of objects, each with a `function` that has a `name`.")
    return tools


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RequestError(message)
