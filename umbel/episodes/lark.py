"""Writing a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from umbel.data.chat_text import ChatText

ANY_TEXT = "/(?s:.*)/"
_CHARACTER = r"[^\x00-\x08\x0b\x0c\x0e-\x1f]"  # Some parsers reserve control characters.
_ESCAPES = {"/": r"\/", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # JSON Schema's classes are ASCII, unlike Rust's.
# Unlimited whitespace would let a weak model spend its whole budget on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """The rules of one grammar. Each method returns an expression, and adds any rules that the expression needs."""

    def __init__(self, text: ChatText) -> None:
        self._text, self._rules = text, list[str]()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, name: str = "") -> str:
        """Name an expression, so that using it several times does not copy it. An upper-case name makes a lexeme."""
        name = name or f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def literal(self, text: str) -> str:
        """Match text from the chat template, including its control tokens."""
        controls = self._text.controls
        return " ".join(
            f"<[{controls[each]}]>" if each in controls else plain(each) for each in self._text.pieces(text)
        )

    def text_until(self, closing: str, content: str = ANY_TEXT) -> str:
        """Match a text that satisfies the regular expression `content`, and then `closing`, which ends it."""
        control = next(iter(self._text.controls_in(closing)), None)
        before = closing.partition(control)[0] if control else closing
        if not control:
            content = f"({content}) & ~({ANY_TEXT} {_quoted(closing.strip())} {ANY_TEXT})"
        lexeme = self.rule(f"({content}) {_quoted(before) if before else ''}", f"TEXT_{len(self._rules)}")
        return f"{lexeme} {self.literal(closing.removeprefix(before))}"

    def json(self, schema: Mapping[str, Any], is_strict: bool = True) -> str:
        """Match JSON. Unless `is_strict`, the keywords that llguidance cannot enforce are skipped."""
        options = _JSON_STYLE | ({} if is_strict else {"lenient": True, "coerce_one_of": True})
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def plain(text: str) -> str:
    """Match ordinary text. Each character is a lexeme, because the lexer cannot back out of a longer one."""
    return " ".join(map(_quoted, text))


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def string_pattern(schema: Mapping[str, Any]) -> str:
    """Return a regular expression for the unquoted strings that satisfy `schema`."""
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return either(_quoted(each) for each in values if isinstance(each, str))
    length = f"/{_CHARACTER}{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"
    # Parsers strip the whitespace around a value, which could make it too short.
    parts = [length, "/\\S((?s:.*)\\S)?/"] if schema.get("minLength") else [length]
    if isinstance(pattern := schema.get("pattern"), str):
        pieces = [_ESCAPES.get(each, each) for each in re.findall(r"(?s)\\.|.", pattern)]
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (starts, ends))
        parts.append(f"/{before}(?:{''.join(pieces[starts : len(pieces) - ends])}){after}/")
    return " & ".join(parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
