"""Tools: what the policy is told of each, and what each may give back."""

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
    """What a tool may return in place of its content. Name it in the tool's return annotation.

    Attributes:
        reward: For the turn that made the call.
        done: Ends the episode, once the turn's other calls have run.
    """

    content: Any = ""
    reward: float | None = None
    done: bool = False


@dataclass(frozen=True, eq=False)
class Tool:
    """A function, plain or async, that takes the call's arguments as keywords.

    Attributes:
        schema: As chat templates take it: `{"type": "function", "function": {"name", "description", "parameters"}}`.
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
        """Described by its name, its type hints and its Google-style docstring."""
        described = function if inspect.ismethod(function) else inspect.unwrap(function)  # as from under a cache
        if not (inspect.isfunction(described) or inspect.ismethod(described)):
            raise TypeError(f"`tools` holds {function!r:.80}. Give a function, or a `Tool` with a schema of your own.")
        try:
            schema = get_json_schema(described)
        except Exception as error:  # of several kinds that share no base
            raise ValueError(
                f"The tool {function.__qualname__} cannot be described to the model: {error}. Give it type hints, and "
                "a docstring with a line for each argument under `Args:`. A method whose name begins with _ is no tool."
            ) from error
        if returns(function, ToolResult):
            schema["function"].pop("return", None)  # the model sees only the content
        return cls(schema, function)


class ToolSource(ABC):
    """Tools that live elsewhere, such as in a server. It may stand in `tools` beside functions."""

    @abstractmethod
    def tools(self) -> list[Tool]:
        """Called once, when a trainer is built."""

    @abstractmethod
    def close(self) -> None:
        """Called when training or an evaluation ends. A later call of a tool must start the source again."""


def returns(function: Callable[..., Any], kind: type) -> bool:
    """Whether its return annotation is `kind`, or a union with that."""
    hint = inspect.signature(function).return_annotation
    with suppress(NameError, TypeError):  # a name that is local, or a callable that is no function
        hint = typing.get_type_hints(function).get("return")
    if isinstance(hint, str):
        return kind.__name__ in hint
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, type(int | str)) else [hint]
    return any((typing.get_origin(each) or each) is kind for each in options)
