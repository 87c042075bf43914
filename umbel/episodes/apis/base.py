"""The internal request and answer, and the interface of an API that translates to and from them."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from umbel.episodes.grammars import Constraint
from umbel.transcript import Message

Json: TypeAlias = dict[str, Any]
ImageReader: TypeAlias = Callable[[str], Any]


class RequestError(ValueError):
    """An error that the client receives as an HTTP response."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True)
class ChatRequest:
    """A validated request, with its messages and tools in the format that chat templates take.

    Attributes:
        may_call: Whether to parse tool calls. It is False under `tool_choice="none"`, but the tools stay in the prompt.
        constraint: The forms that the reply may take, or None if it is free.
        ignored: The fields that the request set but that have no effect, such as `temperature`.
    """

    messages: list[Message]
    tools: list[Json]
    max_tokens: int | None
    stops: list[str]
    may_call: bool
    constraint: Constraint | None
    ignored: set[str]


@dataclass(frozen=True)
class ChatAnswer:
    """The policy's reply to a request.

    Attributes:
        stop: The stop string that ended the reply, if any.
    """

    message: Message
    is_finished: bool
    prompt_tokens: int
    completion_tokens: int
    stop: str | None = None

    @property
    def calls(self) -> list[Json]:
        """The `name` and `arguments` of each tool call."""
        return [each["function"] for each in self.message.get("tool_calls", ())]


class Api(ABC):
    """A wire format. Each episode has its own instance. A `body` is a request's JSON object without its null fields."""

    @abstractmethod
    def read(self, body: Json, read_image: ImageReader) -> ChatRequest:
        """Translate a request, or raise a `RequestError`."""

    @abstractmethod
    def write(self, body: Json, answer: ChatAnswer) -> Json:
        """Return the response to a request."""

    @abstractmethod
    def stream(self, body: Json, response: Json) -> Iterator[str]:
        """Yield the server-sent events from which a client rebuilds `response`."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(event: Json) -> str:
    """Return a server-sent event that is named after its `type`."""
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
