"""The turn structure of a chat template: where a turn ends, how to parse it, and which ids lead to the next turn."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from umbel.data.probe_messages import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALLING,
    DESCRIPTION,
    QUESTION,
    RESULT,
    RETURNING,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    Message,
    call,
    text_after,
)
from umbel.data.template import ChatTemplate
from umbel.episodes.replies import checked_reply, with_argument_types
from umbel.episodes.response_templates import (
    ResponseTemplate,
    response_templates,
    text_template,
    without_calls,
)

# A tokenizer's own response template may look for a header that starts up to this many ids before the last control
# token of the generation prompt.
_HEADER_IDS = 8


class TurnFormat:
    """The parser of the model's turns under a chat template, which also finds the ids between two turns.

    Attributes:
        stop_ids: Every token that ends an assistant turn, including the tokenizer's end-of-sequence token.
        response_template: The response template that `parse` uses, if any.
        syntax: The name of that response template, or None if it cannot parse the chat template's tool calls.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._tokenizer, self._text = template, template.tokenizer, template.text
        self._with_call, self._thinking_tags, self._stops = template.with_call, template.thinking_tags, template.stops
        self._text_end, self._closing, self._call_end = template.text_end, template.closing, template.call_end
        self.stop_ids = tuple(self._text.controls[stop] for stop in self._stops)
        self._checks_all_history = False
        self._openings = self._find_openings()
        self._opening_ids = {self._text.controls[c] for text in self._openings for c in self._text.controls_in(text)}
        self.syntax, self.response_template = self._choose_response_template()

    def require_tools(self) -> None:
        """Raise unless the chat template renders tool schemas, calls and results, and its calls can be parsed."""
        parts = {"the tools' schemas": DESCRIPTION, "tool calls": ARGUMENT, "tool results": RESULT}
        text = self._with_call or self.template.probe(ASKING, tools=TOOLS)
        if missing := [part for part, mark in parts.items() if mark not in text]:
            raise ValueError(
                f"The chat template does not render {' or '.join(missing)}, so the model cannot use tools. Set "
                "`chat_template` on the tokenizer to one that does, or use a plain-text environment with `reset` and "
                "`step`."
            )
        if self.syntax is None:
            raise ValueError(
                "No response template can parse the tool calls that this chat template writes. Set "
                "`response_template` on the tokenizer to one that does: see `parse_response` in transformers."
            )

    def parse(self, ids: list[int], prefix: Any, tools: list[dict] | None) -> Message:
        """Parse the ids that the model sampled after `prefix` into a message.

        Tool calls remain as text in the content if they are malformed, or if no tools were offered.
        """
        ids = self._text.known(ids)
        if self.response_template is not None and ids:
            reply, header = self._parser_input(ids, self._header(prefix))
            if tools and (message := self._parsed(reply, self.response_template, header, with_argument_types(tools))):
                return message
            message = self._parsed(reply, without_calls(self.response_template), header, None)
            # With tools, this point is reached only for a malformed call. A template with channels would drop its text.
            if message and (message["content"] or not tools):
                return message
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return {"role": "assistant", "content": self._text.decode(ids, skip_special_tokens=True)}

    def joining_ids(
        self, history: list[Message], last_id: int, new: list[Message], options: Mapping[str, Any]
    ) -> list[int]:
        """Return the ids from the end of the model's turn, through the `new` messages, to the start of its next turn.

        Args:
            history: The messages so far, which end with the model's turn.
            last_id: The last id of that turn. If it is not a stop token, the returned ids close the turn first.
        """
        return self._text.encode(*self.joining_text(history, last_id, new, options))

    def joining_text(
        self, history: list[Message], last_id: int, new: list[Message], options: Mapping[str, Any]
    ) -> tuple[str, int]:
        """Return the text that `joining_ids` encodes, and the id of the token that precedes it."""
        text, end = self._text_after_turn(history, new, options)
        if end and text.startswith(end):
            end_id = self._text.controls[end]
            # Any stop token can replace the token that closes a turn, but not a token that opens the next message.
            if last_id == end_id or (last_id in self.stop_ids and end == self._closing):
                return text[len(end) :], end_id
        return text, last_id

    def rewritten_ids(
        self, history: list[Message], ids: Any, new: list[Message], options: Mapping[str, Any]
    ) -> list[int] | None:
        """Return the whole next prompt if appending `new` changes how `history` is rendered, and None otherwise.

        `ids` are all the ids that the model has read and sampled. The new prompt reuses as long a prefix of them as it
        can.
        """
        # Rendering the whole history in each turn would take quadratic time, so usually only the latest turns are
        # checked. The whole history is checked each time its length doubles, which detects a template that changes
        # older turns.
        recent = _abridged(history, new)
        is_due = self._checks_all_history or (len(history) - len(new) - 1).bit_length() < len(history).bit_length()
        if (text := self._rewritten_text(recent, new, options)) is None and not is_due:
            return None
        if len(recent) < len(history):
            was_kept, text = text is None, self._rewritten_text(history, new, options)
            self._checks_all_history |= was_kept and text is not None
        if text is None:
            return None
        ids = list(map(int, ids))
        kept, rest = self._text.shared_start(ids, text)
        if kept == len(ids):  # the template dropped only text that the model never wrote, such as empty reasoning
            return None
        return ids[:kept] + self._text.encode(rest, after=ids[kept - 1] if kept else None)

    def _rendered(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = True) -> str:
        given = self.template.style.conversation(messages)
        return self.template.render(given, **{**options, "add_generation_prompt": prompt})

    def _find_openings(self) -> list[str]:
        """Return the generation prompts that follow a user message and a tool result.

        Each runs from its last control token up to any thinking tag.
        """
        openings, probe = [], self.template.probe
        for text in (
            text_after(probe(ASKING, add_generation_prompt=True), QUESTION),
            text_after(probe(ASKING, CALLING, RETURNING, tools=TOOLS, add_generation_prompt=True), RESULT),
        ):
            for tag in self._thinking_tags or ():
                text = text.partition(tag)[0]
            if controls := self._text.controls_in(text):
                text = text[text.rindex(controls[-1]) :]
            openings.append(text.strip())
        return [opening for opening in dict.fromkeys(openings) if opening]

    def _choose_response_template(self) -> tuple[str | None, ResponseTemplate | None]:
        own, tags = getattr(self._tokenizer, "response_template", None), self._thinking_tags
        candidates = [("tokenizer", own)] if own else []
        for name, template in [*candidates, *response_templates(self._openings, self._stops, tags)]:
            if self._reads_calls(template):
                return name, template
        return None, own or (text_template(self._openings, self._stops, tags) if tags else None)

    def _reads_calls(self, template: ResponseTemplate) -> bool:
        text = self._with_call
        if ARGUMENT not in text or not self._openings:
            return False
        start = text.find(self._openings[0], text.find(QUESTION)) + len(self._openings[0])
        start = len(text) - len(text[start:].lstrip())
        turn = text[start : text.find(self._call_end, text.rindex(ARGUMENT)) + len(self._call_end)]
        message = self._parsed(turn, template, text[:start], TOOLS) or {}
        calls = [entry["function"] for entry in message.get("tool_calls", ())]
        return calls == [call()["function"]] and (THOUGHT not in turn or message.get("reasoning_content") == THOUGHT)

    def _parsed(
        self, reply: list[int] | str, template: ResponseTemplate, prefix: list[int] | str, tools: list[dict] | None
    ) -> Message | None:
        """Parse a reply with a response template. Return None if parsing fails or finds nothing."""
        try:
            message = checked_reply(self._tokenizer.parse_response(reply, template, prefix=prefix, tools=tools))
        except Exception:  # a model can write anything: invalid JSON, missing keys or excessive nesting
            return None
        is_empty = message == {"role": "assistant", "content": ""}
        # Only a template with channels can miss text. With any other, an empty message means that the reply was empty.
        has_channels = any(key.startswith("open") for key in template["fields"].get("content", {}))
        return None if is_empty and has_channels else message

    def _parser_input(self, ids: list[int], header: list[int]) -> tuple[str, str] | tuple[list[int], list[int]]:
        """Return the reply and its header as text if that loses nothing, and otherwise as ids.

        Text is faster: given ids, the parser scans all added tokens, which takes up to 10 ms.
        """
        reply, prefix = self._text.faithful_text(ids), self._text.faithful_text(header)
        return (ids, header) if reply is None or prefix is None else (reply, prefix)

    def _header(self, prefix: Any) -> list[int]:
        """Return the end of the prompt, which may open a reasoning block.

        Decoding the whole prompt would cost more than parsing the reply.
        """
        if not self._opening_ids:
            tail = self._text.known(list(map(int, prefix[-8 * _HEADER_IDS :])))
            return tail if any(opening in self._text.decode(tail) for opening in self._openings) else []
        for position in range(len(prefix) - 1, -1, -1):
            if prefix[position] in self._opening_ids:
                return self._text.known(list(map(int, prefix[max(position - _HEADER_IDS, 0) :])))
        return []

    def _text_after_turn(
        self, history: list[Message], new: list[Message], options: Mapping[str, Any]
    ) -> tuple[str, str]:
        """Return the text that the chat template writes after a turn's content, and the token that ends such a turn."""
        # A system message can change the generation prompt, as SmolLM3's "/no_think" does.
        start = [message for message in history[:1] if message["role"] == "system"] + [ASKING]
        error = None
        for turn in _dummy_turns(history[-1], new):
            try:
                text = self._rendered(self._text.escaped([*start, turn, *new]), options)
            except Exception as refusal:
                error = error or refusal
                continue
            if ARGUMENT in text:
                text = text_after(text, ARGUMENT)
                return text[max(text.find(self._call_end), 0) :], self._call_end
            if ANSWER in text:
                text = text_after(text, ANSWER)
                return text[max(text.find(self._closing), 0) :], self._text_end
        raise ValueError(
            f"The chat template cannot render messages with the roles {[message['role'] for message in new]} after "
            f"the model's turn ({error or 'it leaves that turn out'}). Return only roles and content that it supports, "
            "or set another `chat_template` on the tokenizer."
        ) from error

    def _rewritten_text(self, history: list[Message], new: list[Message], options: Mapping[str, Any]) -> str | None:
        with suppress(Exception):  # the chat template may reject something that the model wrote
            return self._changed_text(self._text.escaped(history), self._text.escaped(new), options)
        return None

    def _changed_text(self, history: list[Message], new: list[Message], options: Mapping[str, Any]) -> str | None:
        *earlier, turn = history
        # Some templates omit the reasoning even in the last turn, so comparing two renderings would not reveal its
        # loss. A marker in the reasoning does.
        thinking = turn.get("reasoning_content")
        marked = {**turn, "reasoning_content": THOUGHT + thinking} if thinking else turn
        text = self._rendered([*earlier, marked, *new], options)
        if thinking and THOUGHT not in text:
            return text
        text = text.replace(THOUGHT, "")
        before = self._rendered(history, options, prompt=False).rstrip()
        while stop := next((stop for stop in self._stops if before.endswith(stop)), None):
            before = before.removesuffix(stop).rstrip()
        is_kept = text.startswith(before) and text.startswith(self._rendered(earlier, options).rstrip())
        return None if is_kept else text


def _abridged(history: list[Message], new: list[Message]) -> list[Message]:
    """Return the first prompt and the latest turns of `history`.

    If `new` has a user message, the result includes all the turns since the previous user message.
    """
    first = next(index for index, message in enumerate(history) if message["role"] == "assistant")
    role, start = "user" if any(message["role"] == "user" for message in new) else "tool", len(history) - 2
    while start > first and history[start]["role"] != role:
        start -= 1
    while start > first and history[start]["role"] != "assistant":
        start -= 1
    return history[:first] + history[max(start, first) :]


def _dummy_turns(turn: Message, new: list[Message]) -> Iterator[Message]:
    """Yield dummy turns that `new` could follow, from the most realistic to one that every chat template accepts."""
    if results := [message for message in new if message["role"] == "tool"]:
        real = turn.get("tool_calls") or [call(result.get("name", TOOL_NAME)) for result in results]
        calls = [call(entry["function"]["name"]) for entry in real]
        if any("id" in entry for entry in real):
            yield {**CALLING, "tool_calls": [{**entry, **made_up} for entry, made_up in zip(real, calls, strict=True)]}
        yield {**CALLING, "tool_calls": calls}
        yield {**CALLING, "tool_calls": calls[:1]}
    yield ANSWERING
