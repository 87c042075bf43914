"""Validation of the output of `parse_response`, and its conversion to an assistant message with a fixed structure."""

import ast
import json
from collections.abc import Iterator
from typing import Any

from umbel.data.probe_messages import Message
from umbel.episodes.response_templates import PYTHON_CALLS

# More deeply nested arguments could overflow the stack when they are copied, rendered or logged.
_MAX_DEPTH = 64
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def checked_reply(parsed: Message) -> Message:
    """Return a normalized assistant message, or raise if any part of `parsed` is malformed."""
    message: Message = {"role": "assistant", "content": (parsed.get("content") or "").strip()}
    thinking = parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning") or ""
    if thinking.strip():
        message["reasoning_content"] = thinking.strip()
    calls = [_checked_call(entry) for entry in _flat_calls(parsed.get("tool_calls") or [])]
    if calls:
        message["tool_calls"] = calls
    return message


def with_argument_types(tools: list[Any]) -> list[Any]:
    """Return the tools' schemas with an explicit `type` for each argument, as the parser needs them.

    In an XML tool call every argument is text, which the parser converts according to its `type`. The parser does not
    follow the `$ref` or `allOf` that pydantic uses for a nested model, and it does not infer a type from an `enum`.
    """
    return list(map(_with_argument_types, tools))


def _with_argument_types(tool: Any) -> Any:
    match tool:
        case {"function": {"parameters": dict(root)} as function}:
            listed = (part.get("properties") for part in schema_parts(root, root, set()))
            schemas = {name: schema for each in listed if isinstance(each, dict) for name, schema in each.items()}
            properties = {name: {"type": schema_types(schema, root)} for name, schema in schemas.items()}
            return {**tool, "function": {**function, "parameters": {**root, "properties": properties}}}
    return tool


def schema_types(schema: Any, root: dict[str, Any]) -> list[Any]:
    types = []
    for part in schema_parts(schema, root, set()):
        values = [part["const"]] if "const" in part else _listed(part.get("enum"))
        types += _listed(part.get("type")) or [_JSON_TYPES.get(type(value), "null") for value in values]
        types += ["null"] if part.get("nullable") else []
    return types


def schema_parts(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """Yield the schema, and every schema that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in seen or len(seen) > 4 * _MAX_DEPTH:
        return
    seen.add(id(schema))
    yield schema
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        yield from schema_parts(target, root, seen)
    for name in ("allOf", "anyOf", "oneOf"):
        for each in _listed(schema.get(name)):
            yield from schema_parts(each, root, seen)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _flat_calls(entries: Any) -> list[Message]:
    if isinstance(entries, list):
        return [entry for item in entries for entry in _flat_calls(item)]
    return _python_calls(entries[PYTHON_CALLS]) if PYTHON_CALLS in entries else [entries]


def _checked_call(entry: Message) -> Message:
    function = entry["function"]
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):  # as in OpenAI's API, which some models imitate
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call needs a name and a dict of arguments.")
    _check_depth(arguments)
    checked = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if isinstance(entry.get("id"), str):  # Mistral's models generate an id that the result must repeat
        checked["id"] = entry["id"]
    # The round trip rejects NaN, lone surrogates and non-JSON types, none of which could be logged or served.
    return json.loads(json.dumps(checked, allow_nan=False, ensure_ascii=False).encode())


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"Arguments nest more than {_MAX_DEPTH} deep.")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _python_calls(source: str) -> list[Message]:
    """Parse calls in Python syntax, such as `[f(a=1), g()]`. Nothing is executed, so arguments must be literals."""
    try:
        tree = ast.parse(source, mode="eval").body
    except SyntaxError:  # LFM's template does not escape line breaks in strings
        tree = ast.parse(source.replace("\n", "\\n"), mode="eval").body
    calls = []
    for node in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError("Expected calls with named arguments.")
        arguments = {word.arg: ast.literal_eval(_JsonConstants().visit(word.value)) for word in node.keywords}
        calls.append({"function": {"name": ast.get_source_segment(source, node.func), "arguments": arguments}})
    return calls
