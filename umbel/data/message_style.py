"""Adapting messages to the keys and types that a chat template expects."""

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from umbel.data.probe_messages import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALLING,
    QUESTION,
    RETURNING,
    THOUGHT,
    TOOLS,
    Message,
    Renderer,
    call,
)


@dataclass(frozen=True)
class MessageStyle:
    """The ways in which a template's expected input differs from the messages that `TurnFormat.parse` returns.

    Attributes:
        content_type: `str` or `list`, if the template accepts content of only that type.
        thinking_key: The key from which the template reads reasoning. If it is None, reasoning goes into the content
            between `thinking_tags`, or is dropped.
        call_ids: Whether the template matches tool results to calls by id.
        json_arguments: Whether the template expects a call's arguments as a JSON string.
        null_content: Whether the template renders tool calls only if their message's content is `None`.
        misplaces_text: Whether the template writes a turn's text after the results of its calls (Gemma 4).
        text_or_thinking: Whether the template rejects a tool call that has both text and reasoning (gpt-oss).
    """

    content_type: type | None = None
    thinking_key: str | None = "reasoning_content"
    thinking_tags: tuple[str, str] | None = None
    call_ids: bool = False
    json_arguments: bool = False
    null_content: bool = False
    misplaces_text: bool = False
    text_or_thinking: bool = False

    def conversation(self, messages: list[Message]) -> list[Message]:
        """Adapt each message to the template. A tool result without an id gets the id of the next unanswered call."""
        given: list[Message] = []
        unanswered: list[str] = []
        for message in messages:
            if message.get("role") == "tool" and unanswered:
                message = {"tool_call_id": unanswered.pop(0), **message}
            given.append(self.message(message))
            if self.call_ids and message.get("role") == "assistant":
                unanswered = [entry["id"] for entry in given[-1].get("tool_calls", ())]
        return given

    def message(self, message: Message) -> Message:
        given = dict(message)
        if given.get("role") == "tool" and self.call_ids:
            given.setdefault("tool_call_id", _call_id(0))
        if given.get("role") == "assistant":
            self._adapt_turn(given)
        content = given.get("content")
        if self.content_type is list:
            if isinstance(content, str):
                given["content"] = [{"type": "text", "text": content}]
        # A template that accepts blocks from the user may still print a tool's blocks as a Python list.
        elif _only_text_blocks(content) and (self.content_type is str or given.get("role") == "tool"):
            given["content"] = "".join(block["text"] for block in given["content"])
        return given

    def _adapt_turn(self, turn: Message) -> None:
        # Templates test for the presence of these keys, so empty ones must be removed.
        calls, thinking = turn.pop("tool_calls", None), turn.pop("reasoning_content", None)
        turn["content"] = turn.get("content") or ""
        if thinking and self.thinking_key:
            turn[self.thinking_key] = thinking
        elif thinking and self.thinking_tags and not calls and isinstance(turn["content"], str):
            opening, closing = self.thinking_tags
            turn["content"] = f"{opening}\n{thinking}\n{closing}\n\n{turn['content']}"
        if not calls:
            return
        turn["tool_calls"] = [self._call(entry, index) for index, entry in enumerate(calls)]
        if self.null_content:
            turn["content"] = None
        elif self.misplaces_text or (thinking and self.text_or_thinking):
            turn["content"] = ""

    def _call(self, entry: Message, index: int) -> Message:
        if self.call_ids:
            entry = {"id": _call_id(index), **entry}
        function = entry.get("function", {})
        if self.json_arguments and isinstance(function.get("arguments"), dict):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            entry = {**entry, "function": {**function, "arguments": arguments}}
        return entry


def find_style(try_render: Renderer) -> MessageStyle:
    """Infer the template's message style by rendering synthetic messages."""
    style = MessageStyle(content_type=_content_type(try_render))

    def rendered(style: MessageStyle, *messages: Message) -> str:
        return try_render(style.conversation([ASKING, *messages]), tools=TOOLS)

    for null_content, json_arguments, call_ids in product((False, True), repeat=3):
        tried = replace(style, null_content=null_content, json_arguments=json_arguments, call_ids=call_ids)
        text = rendered(tried, CALLING, RETURNING)
        if ARGUMENT in text and f"'key': '{ARGUMENT}'" not in text:  # the `repr` of a dict is not JSON
            style = tried
            break

    # Gemma 4 does not require ids, but without them it attributes every result to the last call.
    two_calls = [{**CALLING, "tool_calls": [call(), call("other")]}, RETURNING, {**RETURNING, "name": "other"}]
    with_ids = replace(style, call_ids=True)
    if rendered(with_ids, *two_calls).count("other") < rendered(style, *two_calls).count("other"):
        style = with_ids

    thinking_turns = [{**turn, "reasoning_content": THOUGHT} for turn in (ANSWERING, CALLING)]
    for key in ("reasoning_content", "thinking", "reasoning", None):
        style = replace(style, thinking_key=key)
        if any(THOUGHT in rendered(style, turn) for turn in thinking_turns):
            break

    talking = {**CALLING, "content": ANSWER}
    text = rendered(style, talking, RETURNING)
    return replace(
        style,
        misplaces_text=0 <= text.find(ARGUMENT) < text.find(ANSWER),
        text_or_thinking=bool(text) and not rendered(style, {**talking, "reasoning_content": THOUGHT}),
    )


def with_thinking_tags(style: MessageStyle, tags: tuple[str, str], try_render: Renderer) -> MessageStyle:
    """Move reasoning into the content if the template then renders it without adding an empty thinking block."""
    tagged = replace(style, thinking_tags=tags)
    text = try_render(tagged.conversation([ASKING, {**ANSWERING, "reasoning_content": THOUGHT}, ASKING]))
    turn = text.partition(QUESTION)[2].partition(ANSWER)[0]
    return tagged if THOUGHT in turn and turn.count(tags[0]) == 1 else style


def _content_type(try_render: Renderer) -> type | None:
    from_string = try_render([ASKING])
    from_blocks = try_render([{**ASKING, "content": [{"type": "text", "text": QUESTION}]}])
    if QUESTION not in from_blocks or f"{QUESTION}'}}" in from_blocks or f'{QUESTION}"}}' in from_blocks:
        return str
    return None if QUESTION in from_string else list


def _only_text_blocks(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)
        for block in content
    )


def _call_id(index: int) -> str:
    return f"call{index:05d}"  # Mistral requires nine letters or digits
