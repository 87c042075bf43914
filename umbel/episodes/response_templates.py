"""Response templates for `tokenizer.parse_response`, for the model families whose tokenizers have none.

A family's tool-call syntax is defined separately from the tokens around its turns, which are read from the chat
template. One entry therefore covers every model that uses that syntax.
"""

import re
from collections.abc import Iterator
from typing import Any

ResponseTemplate = dict[str, Any]
Field = dict[str, Any]

# The key under which a call is returned as unparsed Python source, because transformers 5.19 has no parser for it.
PYTHON_CALLS = "python_calls"


def response_templates(
    openings: list[str], stops: list[str], thinking_tags: tuple[str, str] | None
) -> Iterator[tuple[str, ResponseTemplate]]:
    """Yield the name and the response template of every tool-call syntax that a model might use.

    Args:
        openings: The strings after which the model's turn begins.
        stops: The tokens that end the model's turn.
    """
    template = text_template(openings, stops, thinking_tags)
    for name, calls in _call_fields(_any_of(stops)).items():
        yield name, {**template, "fields": {**template["fields"], "tool_calls": {**calls, "repeats": True}}}
    yield "gpt-oss", {**template, "fields": _channel_fields(_any_of([*stops, "<|end|>"]))}


def text_template(openings: list[str], stops: list[str], thinking_tags: tuple[str, str] | None) -> ResponseTemplate:
    """Return a response template that parses reasoning and content, but no tool calls."""
    # Some SentencePiece tokenizers decode a space after each control token.
    anchor = re.sub(r"[>\]](?=\w)", r"\g<0> ?", _any_of(openings))
    fields = {"content": {"close_pattern": _any_of(stops), "content_args": {"strip": False}, **_joined("")}}
    if thinking_tags:
        opening, closing = thinking_tags
        anchor += rf"(?:\s*{re.escape(closing)})?"  # a prompt may disable thinking with just the closing tag
        fields["reasoning_content"] = {
            "open_pattern": rf"\A\s*{re.escape(opening)}",
            "close_pattern": _any_of([closing, *stops]),
        }
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}


def without_calls(template: ResponseTemplate) -> ResponseTemplate:
    return {**template, "fields": {name: field for name, field in template["fields"].items() if name != "tool_calls"}}


def _call_fields(stop: str) -> dict[str, Field]:
    parameters = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    deepseek_open = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
    deepseek_close = r"<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?"
    mistral_open, mistral_close = r"\[TOOL_CALLS\](?P<name>[^\s\[]+)", rf"(?=\[TOOL_CALLS\])|{stop}"
    return {
        "hermes": _between("<tool_call>", "</tool_call>", content="json", transform=_call("{content}")),
        "qwen-xml": _tagged(r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", "</tool_call>", parameters),
        "glm": _tagged(
            r"<tool_call>\s*(?P<name>[^\s<]+)\s*(?=<arg_key>|</tool_call>)",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "gemma-4": _between(
            r"<\|tool_call>call:(?P<name>[^\s{]+)(?=\{)",
            r"<tool_call\|>",
            content="json",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        "deepseek-v3": _between(
            deepseek_open + r"function<｜tool▁sep｜>(?P<name>\S+)\s*```json", r"```\s*" + deepseek_close, content="json"
        ),
        "deepseek-v3.1": _between(deepseek_open + r"(?P<name>[^\s<]+)<｜tool▁sep｜>", deepseek_close, content="json"),
        "deepseek-v3.2": _tagged(
            r'(?:<｜DSML｜\w+_calls>\s*)?<｜DSML｜invoke name="(?P<name>[^"\n]+)">',
            r"</｜DSML｜invoke>(?:\s*</｜DSML｜\w+_calls>)?",
            r'<｜DSML｜parameter name="(?P<key>[^"\n]+)"[^>]*>(?P<value>.*?)</｜DSML｜parameter>',
        ),
        "minimax": _tagged(
            r'(?:<minimax:tool_call>\s*)?<invoke name="(?P<name>[^"\n]+)">',
            r"</invoke>(?:\s*</minimax:tool_call>)?",
            r'<parameter name="(?P<key>[^"\n]+)">(?P<value>.*?)</parameter>',
        ),
        "seed": _tagged(r"<seed:tool_call>\s*<function=(?P<name>[^>\n]+)>", "</seed:tool_call>", parameters),
        "lfm": _between(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", transform={PYTHON_CALLS: "{content}"}),
        "mistral": _json(mistral_open + r"\[ARGS\]", mistral_close, _NAMED_CALL),
        "mistral-ids": _json(
            mistral_open + r"\[CALL_ID\](?P<id>\w+)\[ARGS\]", mistral_close, {**_NAMED_CALL, "id": "{id}"}
        ),
        "mistral-list": {
            **_json(r"\[TOOL_CALLS\]", stop, {**_call({"name": "{name}", "arguments": "{arguments}"}), "id": "{id}"}),
            "transform_each": True,
        },
        # Llama has no tag for a call. A call is a turn that consists of one JSON object.
        "llama": _json(
            r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")',
            stop,
            _call({"name": "{content.name}", "arguments": "{content.parameters}"}),
        ),
    }


def _channel_fields(end: str) -> dict[str, Field]:
    """Return the fields for gpt-oss, which writes several messages in one turn.

    A tool call may name its recipient before or after its channel.
    """
    message = r"<\|message\|>"
    header = rf"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+)(?:(?!{message}).){{0,80}}{message}"
    text = {"close_pattern": end, **_joined("\n")}
    return {
        "reasoning_content": {"open_pattern": rf"<\|channel\|>analysis{message}", **text},
        "content": {"open_pattern": rf"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?{message}", **text},
        "tool_calls": {**_json(header, end, _NAMED_CALL), "repeats": True},
    }


def _call(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


_NAMED_CALL = _call({"name": "{name}", "arguments": "{content}"})


def _json(opening: str, closing: str, transform: dict[str, Any]) -> Field:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": transform}


def _between(opening: str, closing: str, **field: Any) -> Field:
    # The lookahead requires the closing tag. Otherwise the parser would accept a truncated call as complete.
    return {"open_pattern": f"{opening}(?=.*?{closing})", "close_pattern": closing, "transform": _NAMED_CALL, **field}


def _tagged(opening: str, closing: str, argument: str) -> Field:
    return _between(opening, closing, content="xml-inline", content_args={"tag_pattern": argument})


def _joined(separator: str) -> Field:
    return {"repeats": True, "join": separator}


def _any_of(texts: list[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts)) or '(?!)'})"
