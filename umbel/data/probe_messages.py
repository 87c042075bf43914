"""Synthetic messages for probing a chat template. The positions of their texts in the output reveal its format."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from umbel.transcript import Message

Renderer = Callable[..., str]

# Random markers that no real message contains.
QUESTION, ANSWER, THOUGHT, ARGUMENT, RESULT, DESCRIPTION = (f"t{secrets.token_hex(8)}" for _ in range(6))
TOOL_NAME = "look_up"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {
                    "count": {"type": "integer", "description": "How many."},
                    "key": {"type": "string", "description": "Of what."},
                },
                "required": ["count", "key"],
            },
        },
    }
]


def call(name: str = TOOL_NAME) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": {"count": 2, "key": ARGUMENT}}}


ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [call()]}
RETURNING: Message = {"role": "tool", "name": TOOL_NAME, "content": RESULT}


def without_errors(render: Callable[..., str]) -> Renderer:
    """Wrap `render` so that it returns an empty string for messages that the template rejects."""

    def try_render(messages: list[Message], **more: Any) -> str:
        for tools in ({}, {"tools": TOOLS}):  # some templates refuse to render without tools
            with suppress(Exception):  # a template is a program, and may raise anything
                return render(messages, **{"add_generation_prompt": False, **tools, **more})
        return ""

    return try_render


def text_after(text: str, mark: str) -> str:
    """Return the text after the last occurrence of `mark`, or an empty string if there is none."""
    _, found, rest = text.rpartition(mark)
    return rest if found else ""
