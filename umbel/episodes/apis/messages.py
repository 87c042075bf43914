"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from umbel.episodes.apis.base import Api, ChatAnswer, ChatRequest, ImageReader, Json, RequestError, named_event, new_id
from umbel.episodes.apis.reading import (
    UNSUPPORTED_PART,
    ToolChoice,
    build_request,
    function_tool,
    ignored_fields,
    look_up,
    read_limit,
    read_object,
    read_objects,
    read_schema,
    read_stops,
    require,
)

_USED_FIELDS = {
    *("messages", "system", "tools", "tool_choice", "output_config", "output_format"),
    *("max_tokens", "stop_sequences", "thinking", "thread", "stream"),
}
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "container": (), "compaction": ()}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class Messages(Api):
    """The Messages API. It stores each `thread` until the episode ends, so a request may send only new messages."""

    def __init__(self) -> None:
        self._threads: dict[str, Json] = {}

    def read(self, body: Json, read_image: ImageReader) -> ChatRequest:
        body = self._with_thread(body)
        given, output = read_objects(body.get("messages"), "messages"), read_object(body, "output_config")
        require(bool(given), "`messages` must be a list of at least one object.")
        require(given[-1].get("role") != "assistant", "A reply cannot be prefilled. End with a user message.")
        ignored = ignored_fields(body, _USED_FIELDS, _SUPPORTED_VALUES)
        ignored |= {f"output_config.{name}" for name in output.keys() - {"format"}}
        ignored |= {"thinking.budget_tokens"} if "budget_tokens" in read_object(body, "thinking") else set()
        system = [{"role": "system", "content": _as_content(body["system"])}] if body.get("system") else []
        return build_request(
            system + [message for each in given for message in _as_messages(each)],
            [function_tool(each, "custom", "input_schema") for each in read_objects(body.get("tools", []), "tools")],
            choice=_read_choice(read_object(body, "tool_choice")),
            schema=read_schema(output.get("format", body.get("output_format")), "output_config.format"),
            max_tokens=read_limit(body, "max_tokens"),
            stops=read_stops(body, "stop_sequences"),
            ignored=ignored,
            read_image=read_image,
        )

    def write(self, body: Json, answer: ChatAnswer) -> Json:
        blocks: list[Json] = []
        # A client that has not asked for thinking expects the text in the first block.
        wants_thinking = read_object(body, "thinking").get("type", "disabled") != "disabled"
        if wants_thinking and (reasoning := answer.message.get("reasoning_content")):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
        if (text := answer.message["content"]) or not answer.calls:
            blocks.append({"type": "text", "text": text})
        for call in answer.calls:
            blocks.append(
                {"type": "tool_use", "id": new_id("toolu_"), "name": call["name"], "input": call["arguments"]}
            )
        reason = "tool_use" if answer.calls else "stop_sequence" if answer.stop else "end_turn"
        name = new_id("msg_")
        if "thread" in body:
            whole = self._with_thread(body)
            messages = [*whole["messages"], {"role": "assistant", "content": blocks}]
            self._threads[name] = {"messages": messages, "system": whole.get("system"), "tools": whole.get("tools", [])}
        return {
            "id": name,
            "type": "message",
            "role": "assistant",
            "model": str(body.get("model", "policy")),
            "content": blocks,
            "stop_reason": reason if answer.is_finished else "max_tokens",
            "stop_sequence": answer.stop if reason == "stop_sequence" else None,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
        }

    def stream(self, body: Json, response: Json) -> Iterator[str]:
        ending, usage = {name: response[name] for name in ("stop_reason", "stop_sequence")}, response["usage"]
        begun: Json = response | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
        yield named_event({"type": "message_start", "message": begun})
        for index, block in enumerate(response["content"]):
            empty, deltas = _deltas(block)
            yield named_event({"type": "content_block_start", "index": index, "content_block": block | empty})
            yield from (named_event({"type": "content_block_delta", "index": index, "delta": each}) for each in deltas)
            yield named_event({"type": "content_block_stop", "index": index})
        yield named_event({"type": "message_delta", "delta": ending, "usage": usage})
        yield named_event({"type": "message_stop"})

    def _with_thread(self, body: Json) -> Json:
        """Return the request with the history, system prompt and tools of the thread that it continues, if any."""
        if (thread := read_object(body, "thread")).get("type", "create") == "create":
            return body
        earlier = look_up(self._threads, thread.get("previous_message_id"), "thread_not_found")
        return earlier | body | {"messages": earlier["messages"] + read_objects(body.get("messages"), "messages")}


def anthropic_error(status: int, message: str) -> Json:
    """Return the body of an error response."""
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def _read_choice(given: Json) -> ToolChoice:
    is_parallel = not given.get("disable_parallel_tool_use")
    match given or {"type": "auto"}:
        case {"type": "auto" | "none" as mode}:
            return ToolChoice(mode, None, is_parallel)
        case {"type": "any"}:
            return ToolChoice("required", None, is_parallel)
        case {"type": "tool", "name": name}:
            return ToolChoice("required", [name], False)
    raise RequestError('`tool_choice` must have the type "auto", "none", "any", or "tool" with a `name`.')


def _as_messages(given: Json) -> Iterator[Json]:
    """Convert a message to chat messages. Each tool result becomes one, and comes before the rest of the content."""
    role, content = given.get("role"), given.get("content")
    message: Json = {"role": role, "content": content}
    if isinstance(content, list):
        message["content"] = []
        for block in content:
            match role, block:
                case "assistant", {"type": "thinking", "thinking": reasoning}:
                    message["reasoning"] = reasoning
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # only Anthropic's models can read it
                case "assistant", {"type": "tool_use", "name": str(name), "input": arguments}:
                    function = {"name": name, "arguments": json.dumps(arguments)}
                    message.setdefault("tool_calls", []).append({"id": block.get("id"), "function": function})
                case "user", {"type": "tool_result", "tool_use_id": call_id}:
                    yield {"role": "tool", "tool_call_id": call_id, "content": _as_content(block.get("content"))}
                case _:
                    message["content"].append(_as_part(block))
    if message["content"] or not content or role != "user":
        yield message


def _as_content(content: Any) -> Any:
    return list(map(_as_part, content)) if isinstance(content, list) else content


def _as_part(block: Any) -> Json:
    match block:
        case {"type": "text"}:
            return block
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}}
    raise RequestError(UNSUPPORTED_PART)


def _deltas(block: Json) -> tuple[Json, list[Json]]:
    """Return the fields of a block that are empty when it starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
