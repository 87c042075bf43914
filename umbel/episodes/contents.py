"""Conversion of what a tool or an environment returns to the content of a message."""

from typing import Any, TypeAlias

from PIL import Image

from umbel.data.images import read_image
from umbel.data.messages import are_blocks
from umbel.rewards.faults import message_of
from umbel.transcript import Message

Content: TypeAlias = str | list[dict[str, Any]]


def as_content(value: Any, index: int, max_pixels: int) -> Content:
    """Return a list of content blocks with its images decoded, or any other value as text.

    An image on its own is treated as a list of one block.
    """
    value = [{"type": "image", "image": value}] if isinstance(value, Image.Image) else value
    if not are_blocks(value):
        return str(value)
    return [
        {"type": "image", "image": read_image(block["image"], index, max_pixels)}
        if block["type"] == "image"
        else {"type": "text", "text": str(block["text"])}
        for block in value
    ]


def error_content(error: BaseException) -> str:
    message = f"The tool exited with status {error.code}." if isinstance(error, SystemExit) else message_of(error)
    return str({"error": message})


def with_addition(messages: list[Message], addition: Content) -> list[Message]:
    """Return the messages with `addition` appended to the last one's content, without a separator."""
    content = messages[-1].get("content") or ""
    if not (isinstance(content, str) and isinstance(addition, str)):
        content, addition = _as_blocks(content), _as_blocks(addition)
    return [*messages[:-1], {**messages[-1], "content": content + addition}]  # type: ignore[operator]


def _as_blocks(content: Content) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content
