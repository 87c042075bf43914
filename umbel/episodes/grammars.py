"""Grammars for a turn that must call a tool or match a JSON schema, in the syntax of the model's chat template."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Constraint:
    """The forms that a reply may take after any reasoning: calls to the given tools, or JSON that matches a schema.

    Attributes:
        tools: The tools that the reply may call, in the format of OpenAI's chat completions API.
        schema: The JSON schema of a reply without calls. If it is None, the reply must call a tool.
        is_parallel: Whether the reply may have several calls.
    """

    tools: tuple[dict[str, Any], ...] = ()
    schema: dict[str, Any] | None = None
    is_parallel: bool = True
