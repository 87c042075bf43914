"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator
from typing import Any

from umbel.episodes.apis.base import Api, ChatAnswer, ChatRequest, ImageReader, Json, RequestError, named_event, new_id
from umbel.episodes.apis.reading import (
    UNSUPPORTED_PART,
    build_request,
    function_tool,
    ignored_fields,
    look_up,
    read_limit,
    read_object,
    read_objects,
    read_openai_choice,
    read_schema,
    require,
)

_USED_FIELDS = {
    *("input", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("max_output_tokens", "include", "stream", "stream_options"),
}
_SUPPORTED_VALUES = {"background": (False,), "top_logprobs": (0,), "conversation": (), "prompt": ()}
# A response repeats these fields of its request, or their defaults.
_REPEATED_FIELDS: Json = {
    "model": "policy",
    "instructions": None,
    "previous_response_id": None,
    "max_output_tokens": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "metadata": {},
}


class Responses(Api):
    """The Responses API. It stores responses until the episode ends, so a request can refer to them or their items."""

    def __init__(self) -> None:
        self._histories: dict[str, list[Json]] = {}
        self._outputs: dict[str, Json] = {}

    def read(self, body: Json, read_image: ImageReader) -> ChatRequest:
        text, included = read_object(body, "text"), body.get("include", [])
        is_supported = isinstance(included, list) and "message.output_text.logprobs" not in included
        require(is_supported, "`include` must be a list, and cannot ask for log-probabilities in training.")
        ignored = ignored_fields(body, _USED_FIELDS, _SUPPORTED_VALUES)
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        require(bool(items := self._items(body)), "`input` must be a string, or a list of at least one item.")
        return build_request(
            system + _as_messages(items),
            [function_tool(each, "function", "parameters") for each in read_objects(body.get("tools", []), "tools")],
            choice=read_openai_choice(body),
            schema=read_schema(text.get("format"), "text.format"),
            max_tokens=read_limit(body, "max_output_tokens"),
            stops=[],
            ignored=ignored | {f"text.{name}" for name in text.keys() - {"format"}},
            read_image=read_image,
        )

    def write(self, body: Json, answer: ChatAnswer) -> Json:
        name, status = new_id("resp_"), "completed" if answer.is_finished else "incomplete"
        output = list(_output_items(answer, status))
        self._store(name, self._items(body), output)
        return {field: body.get(field, default) for field, default in _REPEATED_FIELDS.items()} | {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "error": None,
            "incomplete_details": None if answer.is_finished else {"reason": "max_output_tokens"},
            "output": output,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def stream(self, body: Json, response: Json) -> Iterator[str]:
        begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += [(kind, {"output_index": index} | fields) for kind, fields in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, fields) in enumerate(events):
            yield named_event({"type": f"response.{kind}", "sequence_number": number} | fields)

    def _items(self, body: Json) -> list[Json]:
        """Return the whole conversation. As in OpenAI's API, earlier `instructions` are not part of it."""
        given = body.get("input", [])
        items = [{"role": "user", "content": given}] if isinstance(given, str) else read_objects(given, "input")
        previous = body.get("previous_response_id")
        earlier = [] if previous is None else look_up(self._histories, previous, "previous_response_not_found")
        return earlier + [
            look_up(self._outputs, item.get("id"), "item_not_found") if item.get("type") == "item_reference" else item
            for item in items
        ]

    def _store(self, name: str, items: list[Json], output: list[Json]) -> None:
        # Most clients send the whole history each time. Keeping every copy of it would take quadratic memory.
        latest: list[Json] = next(reversed(self._histories.values()), [])
        shared = [old if old == new else new for old, new in zip(latest, items, strict=False)]
        self._histories[name] = shared + items[len(shared) :] + output
        self._outputs |= {item["id"]: item for item in output}


def _as_messages(items: list[Json]) -> list[Json]:
    """Convert items to chat messages. The reasoning, text and calls of one turn become a single message."""
    messages: list[Json] = []

    def turn_without(*fields: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(each) for each in fields):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn_without("content")["content"] = _as_content(item.get("content"))
            case "message":
                messages.append({"role": item.get("role"), "content": _as_content(item.get("content"))})
            case "reasoning":
                parts = read_objects(item.get("content") or item.get("summary") or [], "summary")
                turn_without("content", "tool_calls")["reasoning"] = "\n".join(str(p.get("text", "")) for p in parts)
            case "function_call":
                turn_without().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                content = _as_content(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case kind:
                raise RequestError(
                    f"The item type {kind!r:.80} is not supported. Send messages, reasoning, function calls and their "
                    "outputs."
                )
    return messages


def _as_content(content: Any) -> Any:
    return list(map(_as_part, content)) if isinstance(content, list) else content


def _as_part(part: Any) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url}}
    raise RequestError(UNSUPPORTED_PART)


def _output_items(answer: ChatAnswer, status: str) -> Iterator[Json]:
    if reasoning := answer.message.get("reasoning_content"):
        thought = {"type": "reasoning_text", "text": reasoning}
        yield {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [thought]}
    # Even an empty reply needs an item, or the history that the client sends back would lack the turn.
    if (text := answer.message["content"]) or not answer.calls:
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status, "content": [part]}
    for call in answer.calls:
        function = {"call_id": new_id("call_"), "name": call["name"], "arguments": json.dumps(call["arguments"])}
        yield {"type": "function_call", "id": new_id("fc_"), "status": "completed"} | function


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place, begun = {"item_id": item["id"]}, item | ({"status": "in_progress"} if "status" in item else {})
    if item["type"] == "function_call":
        yield "output_item.added", {"item": begun | {"arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
        yield "output_item.added", {"item": begun | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | logprobs | {"delta": part["text"]}
        yield f"{part['type']}.done", place | logprobs | {"text": part["text"]}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
