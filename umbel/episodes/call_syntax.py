"""The grammar of a model's tool calls, which is inferred by rendering known calls with its chat template."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from umbel.data.chat_text import ChatText
from umbel.data.probe_messages import CALLING, Message
from umbel.data.reader import common_length
from umbel.episodes.lark import Lark, either, plain, string_pattern
from umbel.episodes.replies import schema_parts, schema_types

_NAME, _KEY, _TEXT = (f"t{secrets.token_hex(8)}" for _ in range(3))
_NUMBER = 7_301_985_264
_OTHER_TYPES = ["array", "boolean", "integer", "null", "number", "object"]
_TOOL_NAME = re.compile(r"[\w.:/-]+")  # Any other character could be part of a template's syntax.
_MAX_ARGUMENTS = 256  # With 600, llguidance fails during sampling. With 2,500, it overflows its stack.
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # lookarounds, word boundaries and backreferences


class CallSyntax:
    """The text that a chat template writes around the names, keys and values of tool calls.

    Most templates write the arguments as one JSON object. The others write each argument separately, with a string as
    raw text between delimiters and any other value as JSON.

    Args:
        turn: A function that returns the text of an assistant message, from after any reasoning through its stop token.
    """

    def __init__(self, turn: Callable[[Message], str], text: ChatText) -> None:
        def parts(*arguments: dict[str, Any]) -> list[str]:
            calls = [{"type": "function", "function": {"name": _NAME, "arguments": each}} for each in arguments]
            written = turn({**CALLING, "tool_calls": calls})
            whole = rf'\{{\s*"{_KEY}a":\s*{_NUMBER},\s*"{_KEY}b":\s*{_NUMBER}\s*\}}'
            return re.split(f"{_NAME}|{whole}|{_KEY}[ab]|{_TEXT}|{_NUMBER}", written)

        numbers, strings = ({f"{_KEY}a": value, f"{_KEY}b": value} for value in (_NUMBER, _TEXT))
        one, two = parts(numbers), parts(numbers, numbers)
        self._is_json = len(one) == 3
        if not self._is_json and (len(one), len(parts(strings)), len(parts({}))) != (6, 6, 2):
            raise ValueError(
                "Umbel cannot derive a grammar from this chat template's tool calls. Use `tool_choice='auto'` without "
                "a schema for the reply."
            )
        self._opening, self._after_name = one[:2]
        # After a call's last value, the turn either ends, or goes on up to the next call's name.
        self._ends: list[str | None] = [one[-1], two[len(one) - 1] if len(two) == 2 * len(one) - 1 else None]
        if self._is_json:
            return
        self._bare_ends = [parts({})[-1], parts({}, {})[1] if self._ends[1] else None]
        self._before_value, self._separator = one[2:4]
        self._before_string, string_separator, _, string_end = parts(strings)[2:]
        pieces = text.pieces(string_separator)
        self._closing = "".join(pieces[: common_length(pieces, text.pieces(string_end))])
        # The closing of a string includes any text that follows every value, such as `</parameter>`.
        self._shared = self._closing.removeprefix(string_separator.removesuffix(self._separator))

    def calls(self, lark: Lark, tools: Sequence[Mapping[str, Any]], is_parallel: bool) -> str:
        """Return an expression for a turn that calls one of the tools, or if `is_parallel`, one or more."""

        def ending(ends: list[str | None], skipped: str = "") -> str:
            last, more = (None if each is None else lark.literal(each.removeprefix(skipped)) for each in ends)
            return lark.rule(f"{last} | {more} call" if more is not None and is_parallel else f"{last}")

        choices = []
        end = ending(self._ends, "" if self._is_json else self._shared)
        for function in (tool["function"] for tool in tools):
            is_strict = function.get("strict") is True
            schema = _parameters(function, is_strict)
            if self._is_json:
                # A function raises on an unknown argument, although JSON Schema allows one by default.
                closed = {"additionalProperties": False} if "properties" in schema else {}
                arguments = lark.json(closed | schema | {"type": "object"}, is_strict)
                rest = f"{lark.literal(self._after_name)} {arguments} {end}"
            else:
                rest = self._arguments(lark, schema, is_strict, end, ending(self._bare_ends))
            choices.append(f"{plain(function['name'])} {rest}")
        return f"{lark.literal(self._opening)} {lark.rule(either(choices), name='call')}"

    def _arguments(self, lark: Lark, root: dict[str, Any], is_strict: bool, end: str, bare_end: str) -> str:
        """Match the arguments in the schema's order, with any optional ones left out, and then the end of the call."""
        schema = _with_properties(root)
        separator = lark.literal(self._separator.removeprefix(self._shared))
        # Going backward, `later` matches everything from the key of any argument that may come next.
        later: str | None = None
        may_end = True
        for key, value in reversed(schema["properties"].items()):
            after = either([end] * may_end + [f"{separator} {later}"] * bool(later))
            here = f"{plain(key)} {self._value(lark, value, root, is_strict)} {after}"
            is_required = key in (schema.get("required") or ())
            later, may_end = (
                lark.rule(here if is_required or not later else f"{here} | {later}"),
                may_end and not is_required,
            )
        return either([bare_end] * may_end + [f"{lark.literal(self._after_name)} {later}"] * bool(later))

    def _value(self, lark: Lark, schema: Any, root: dict[str, Any], is_strict: bool) -> str:
        types, choices = set(schema_types(schema, root)) or {"string", *_OTHER_TYPES}, []
        if "string" in types and self._closing not in ('"', "'"):
            parts = [each for each in schema_parts(schema, root, set()) if "string" in schema_types(_own(each), root)]
            content = either(map(string_pattern, parts or [{}]))
            choices.append(f"{lark.literal(self._before_string)} {lark.text_until(self._closing, content)}")
            types.remove("string")
        if types:
            value = lark.json(_standalone({"allOf": [schema, {"type": sorted(types)}]}, root), is_strict)
            choices.append(f"{lark.literal(self._before_value)} {value} {lark.literal(self._shared)}")
        return either(choices)


def _parameters(function: Mapping[str, Any], is_strict: bool) -> dict[str, Any]:
    """Return a tool's schema in the form that llguidance takes, or raise if a call to it could not be parsed."""

    def standard(part: dict[str, Any]) -> dict[str, Any]:
        if not is_strict and isinstance(pattern := part.get("pattern"), str) and _UNSUPPORTED_PATTERN.search(pattern):
            del part["pattern"]
        if part.get("nullable") is True:  # smolagents marks each optional argument in this way
            return {"anyOf": [part | {"nullable": False}, {"type": "null"}]}
        return part

    name, schema = function["name"], function.get("parameters") or {"properties": {}}
    if not _TOOL_NAME.fullmatch(name):
        raise ValueError(f"Under a grammar, the tool name {name!r:.80} may have only letters, digits and `_.:/-`.")
    if not isinstance(schema, dict):
        raise ValueError(f"The `parameters` of the tool {name!r:.80} must be a JSON schema.")
    if len(_with_properties(schema)["properties"]) > _MAX_ARGUMENTS:
        raise ValueError(f"The tool {name!r:.80} has over {_MAX_ARGUMENTS} arguments, which a grammar cannot take.")
    return json.loads(json.dumps(schema), object_hook=standard)


def _with_properties(root: dict[str, Any]) -> dict[str, Any]:
    objects = (each for each in schema_parts(root, root, set()) if isinstance(each.get("properties"), dict))
    return next(objects, {"properties": {}})


def _standalone(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Return a schema that holds a copy of `root` if it refers to it."""
    if '"$ref"' not in json.dumps(part):
        return part
    inner = {name: value for name, value in root.items() if name not in ("$id", "$schema")}
    return json.loads(json.dumps({"$defs": {"root": inner}, **part}).replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _own(schema: dict[str, Any]) -> dict[str, Any]:
    return {name: schema[name] for name in ("type", "enum", "const") if name in schema}
