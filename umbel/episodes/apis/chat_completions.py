"""OpenAI's chat completions API."""

import json
import time
from collections.abc import Iterator

from umbel.episodes.apis.base import Api, ChatAnswer, ChatRequest, ImageReader, Json, new_id
from umbel.episodes.apis.reading import (
    build_request,
    ignored_fields,
    read_limit,
    read_openai_choice,
    read_schema,
    read_stops,
)

_USED_FIELDS = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "stop", "stream", "stream_options"),
}
_SUPPORTED_VALUES = {"n": (1,), "logprobs": (False,), "functions": ([],)}


class ChatCompletions(Api):
    def read(self, body: Json, read_image: ImageReader) -> ChatRequest:
        return build_request(
            body.get("messages"),
            body.get("tools", []),
            choice=read_openai_choice(body),
            schema=read_schema(body.get("response_format"), "response_format"),
            max_tokens=read_limit(body, "max_completion_tokens") or read_limit(body, "max_tokens"),
            stops=read_stops(body, "stop"),
            ignored=ignored_fields(body, _USED_FIELDS, _SUPPORTED_VALUES),
            read_image=read_image,
        )

    def write(self, body: Json, answer: ChatAnswer) -> Json:
        message = dict(answer.message)
        if "reasoning_content" in message:  # clients differ in which name they read
            message["reasoning"] = message["reasoning_content"]
        if answer.calls:
            functions = ({"name": each["name"], "arguments": json.dumps(each["arguments"])} for each in answer.calls)
            message["tool_calls"] = [{"id": new_id("call_"), "type": "function", "function": f} for f in functions]
        reason = "length" if not answer.is_finished else "tool_calls" if answer.calls else "stop"
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": str(body.get("model", "policy")),
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def stream(self, body: Json, response: Json) -> Iterator[str]:
        head = {name: response[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        (choice,) = response["choices"]
        message = dict(choice["message"])
        calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", ()))]
        deltas = [*((each, None) for each in (message, *calls)), ({}, choice["finish_reason"])]
        chunks: list[Json] = [{"choices": [{"index": 0, "delta": d, "finish_reason": reason}]} for d, reason in deltas]
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            chunks.append({"choices": [], "usage": response["usage"]})
        yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"


def openai_error(code: str, message: str) -> Json:
    """Return the body of an error response, which is the same in both of OpenAI's APIs."""
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
