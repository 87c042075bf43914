"""Tools: the schemas that the policy sees, and the results that tools may return."""

import inspect
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema


@dataclass(frozen=True)
class ToolResult:
    """A tool's result, with an optional reward. To give rewards, annotate the tool with `-> ToolResult`.

    Attributes:
        content: The result that the model sees.
        reward: The reward for the turn that made the call.
        done: Whether to end the episode once the turn's other calls have run.
    """

    content: Any = ""
    reward: float | None = None
    done: bool = False


@dataclass(frozen=True, eq=False)
class Tool:
    """A synchronous or async function that the model can call, with its schema.

    Attributes:
        schema: The description that chat templates take: `{"type": "function", "function": {"name", "description",
            "parameters"}}`.
        function: The function, which receives the call's arguments as keyword arguments.
    """

    schema: dict[str, Any]
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        described = self.schema.get("function") if isinstance(self.schema, dict) else None
        if not isinstance(described, dict) or not isinstance(described.get("name"), str):
            raise ValueError(
                f"A tool's schema is {self.schema!r:.80}. Give {{'type': 'function', 'function': {{'name': …, …}}}}."
            )

    @property
    def gives_rewards(self) -> bool:
        return returns(self.function, ToolResult)

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Tool":
        """Create a tool whose schema comes from the function's name, type hints and Google-style docstring."""
        # See through decorators such as `functools.cache`.
        described = function if inspect.ismethod(function) else inspect.unwrap(function)
        if not (inspect.isfunction(described) or inspect.ismethod(described)):
            raise TypeError(f"`tools` holds {function!r:.80}. Give a function, or a `Tool` with a schema of your own.")
        try:
            schema = get_json_schema(described)
        except Exception as error:  # transformers raises several unrelated exception types
            raise ValueError(
                f"The tool {function.__qualname__} cannot be described to the model: {error}. Give it type hints, and "
                "a docstring with a line for each argument under `Args:`. To hide a method, start its name with _."
            ) from error
        if returns(function, ToolResult):
            schema["function"].pop("return", None)  # the model sees only the content
        return cls(schema, function)


class ToolSource(ABC):
    """A provider of external tools, such as a server. It can be listed in `tools` along with functions."""

    @abstractmethod
    def tools(self) -> list[Tool]:
        """Return the tools. This is called once, when a trainer is built."""

    @abstractmethod
    def close(self) -> None:
        """Shut the source down when training or an evaluation ends. A later tool call must start it again."""


def tool_schema(name: str, description: str | None, parameters: Any, **fields: Any) -> dict[str, Any]:
    """Return a tool's schema in the format that chat templates take."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | fields}


def returns(function: Callable[..., Any], kind: type) -> bool:
    """Return whether the function's return annotation is `kind` or a union that includes it."""
    hint = inspect.signature(function).return_annotation
    with suppress(NameError, TypeError):  # the hint uses a local name, or the callable is not a function
        hint = typing.get_type_hints(function).get("return")
    if isinstance(hint, str):
        return kind.__name__ in hint
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, type(int | str)) else [hint]
    return any((typing.get_origin(each) or each) is kind for each in options)
