"""Splitting a rendered conversation into what the model reads and what it generates, exactly as at inference."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from typing import Any

from umbel.data.messages import texts
from umbel.data.probe_messages import QUESTION, text_after
from umbel.data.reader import common_length
from umbel.data.template import THINKING_TAGS, ChatTemplate, naming_row, opening_options
from umbel.transcript import Message

_LONGEST_OPENING = 64  # the most characters by which a generation prompt may differ from a finished turn
_TURNS_IN_A_WINDOW = 4


@dataclass(frozen=True)
class Exchange:
    """One assistant turn, with the text that precedes it.

    Attributes:
        turn: The index of the assistant's message. An index past the end stands for any text after the last reply.
        context: The text that the model reads before replying. Within a chain, it starts after the previous reply.
        reply: The text that the model generates, including its stop token and any whitespace that the template adds.
    """

    turn: int
    context: str
    reply: str


class Conversation:
    """A renderer for the parts of one conversation.

    Args:
        messages: The messages as `ChatTemplate.prepared` returns them.
        originals: The same messages before they were prepared.
    """

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        originals: list[Message],
        options: Mapping[str, Any],
        index: int,
    ) -> None:
        self._template, self._messages, self._originals = template, messages, originals
        self._options, self._index = options, index
        self._head = next((position + 1 for position, each in enumerate(messages) if each["role"] == "user"), 0)
        self._latest: tuple[Sequence[int], Exchange] | None = None

    def opening(self) -> str:
        """Return the prompt for the next reply, or for continuing the last message if that is a prefilled reply."""
        return self._render(self._messages, **opening_options(self._messages))

    def can_open(self, turn: int) -> bool:
        """Return whether a prompt can be rendered for this turn. Some templates require a user message first."""
        try:
            return 0 < self._head <= turn or bool(turn and self._render(self._messages[:turn]))
        except ValueError:
            return False

    def chains(self, turns: list[int]) -> Iterator[list[Exchange]]:
        """Group `turns` into as few chains as possible. In a chain, each prompt extends the previous turn's text."""
        while turns:
            try:
                chain = self._chain(turns, abridges=True)
            except ValueError:  # the template may refuse an abridged conversation
                chain = []
            yield (chain := chain or self._chain(turns, abridges=False))
            turns = turns[len(chain) :]

    def last_text(self) -> str:
        """Return the last reply joined to its prompt, rendering only once if the template rewrites neither."""
        last = self._originals[-1]
        is_plain = last.keys() == {"role", "content"} and not any(
            tags[1] in "".join(texts(last)) for tags in THINKING_TAGS
        )
        if last["role"] != "assistant" or (is_plain and not self._options and self._template.keeps_last_reply):
            return self._render(self._messages)
        exchange = self._exchange(range(len(self._messages)))
        return exchange.context + exchange.reply

    def start_of(self, position: int, exchange: Exchange) -> int:
        """Return the offset at which message `position` begins in the context of a chain's first exchange."""
        messages = self._messages[: exchange.turn]
        marked = [*messages[:position], _with_text(messages[position], QUESTION), *messages[position + 1 :]]
        text = self._render(marked, add_generation_prompt=exchange.turn < len(self._messages))
        return common_length(exchange.context, text)

    def generation_blocks(self, exchange: Exchange) -> list[tuple[int, int]]:
        """Return the reply's character ranges that are in `{% generation %}` blocks, plus its stop token's range."""
        positions = [*range(self._head), *range(max(exchange.turn - 2, self._head), exchange.turn + 1)]
        positions = (
            positions if exchange.turn > self._head + 2 and self._can_render(positions) else [*range(exchange.turn + 1)]
        )
        messages, reply = [self._messages[position] for position in positions], exchange.reply
        with naming_row(self._index):
            text, blocks = self._render(messages), self._template.generation_blocks(messages, **self._options)
        # The reply and the rendered text end differently if a stop token was added or a final token was dropped.
        end = _stop_range(reply, self._template.stops)
        found = text.rfind(reply[max(end[0] - _LONGEST_OPENING, 0) : end[0]])
        shift = len(text) - found + max(end[0] - _LONGEST_OPENING, 0) if found >= 0 and end[0] else len(reply)
        return [(max(shift - start, 0), shift - stop) for start, stop in blocks if shift > stop] + [end]

    def _can_render(self, positions: list[int]) -> bool:
        try:
            return bool(self._render([self._messages[position] for position in positions]))
        except ValueError:
            return False

    def _chain(self, turns: list[int], abridges: bool) -> list[Exchange]:
        """Return the longest chain that starts at the first of `turns`.

        Rendering every prefix takes quadratic time. With `abridges`, each step renders only the first and the most
        recent messages. One full rendering then verifies the result, and an empty chain is returned if they differ.
        """
        positions = list(range(turns[0] + 1))
        chain = [after := self._exchange(positions)]
        for previous, turn in pairwise(turns):
            if abridges and len(chain) % _TURNS_IN_A_WINDOW == 0:
                after = self._exchange(positions := [*range(min(self._head, previous)), previous])
            before, after = after, self._exchange(positions := [*positions, *range(previous + 1, turn + 1)])
            # Some templates end a conversation with an extra token, which the next turn replaces.
            stop = _stop_range(before.reply, self._template.stops)[1]
            ends = len(before.reply), len(before.reply) - len(before.reply[stop:].lstrip()), stop
            end = next((end for end in ends if after.context.startswith(before.context + before.reply[:end])), None)
            if end is None:
                break
            chain[-1] = replace(chain[-1], reply=chain[-1].reply[: len(chain[-1].reply) - len(before.reply) + end])
            chain.append(replace(after, context=after.context[len(before.context) + end :]))
        if abridges and len(chain) > _TURNS_IN_A_WINDOW:
            whole = self._exchange(range(chain[-1].turn + 1))
            return chain if whole.context + whole.reply == "".join(each.context + each.reply for each in chain) else []
        return chain

    def _exchange(self, positions: Sequence[int]) -> Exchange:
        """Return the exchange in which the last message at `positions` is the reply to the other messages."""
        if self._latest and self._latest[0] == list(positions):
            return self._latest[1]
        history, turn = [self._messages[position] for position in positions[:-1]], positions[-1]
        if turn == len(self._messages):
            return Exchange(turn, self._render(history), "")
        message, template = self._messages[turn], self._template
        context, text = self._render(history, add_generation_prompt=True), self._render([*history, message])
        reply = text[len(context) :] if text.startswith(context) else self._extract_reply(history, message, turn)
        if template.thinking_tags:
            reply = self._with_reasoning(context, reply, turn)
        if ends := [reply.rindex(stop) + len(stop) for stop in template.stops if stop in reply]:
            # Some templates always open the next turn.
            is_opening = (rest := reply[max(ends) :]).strip() and context.endswith(rest)
            reply = reply[: max(ends)] if is_opening else reply
        else:
            # If the template has no end-of-turn token, as in GLM, the model stops by opening the next message.
            stop = template.call_end if message.get("tool_calls") else template.text_end
            reply += stop if stop in template.stops else template.tokenizer.eos_token or ""
        self._latest = list(positions), Exchange(turn, context, reply)
        return self._latest[1]

    def _extract_reply(self, history: list[Message], message: Message, turn: int) -> str:
        """Extract the reply when the template renders the prompt differently once a reply follows it.

        A template may drop earlier reasoning, move the system message, or put a thinking block in the generation prompt
        that a finished reply lacks. So only the text after the prompt's last message is compared, one tag or word at a
        time.
        """
        history = [*history[:-1], _with_text(history[-1], QUESTION)]
        pieces, stops = self._template.text.pieces, self._template.stops
        opening = pieces(text_after(self._render(history, add_generation_prompt=True), QUESTION))
        finished = pieces(text_after(self._render([*history, message]), QUESTION))
        for _ in range(sum(piece in stops for piece in opening)):  # the end of that message may differ too
            opening, finished = (
                [*dropwhile(lambda piece: piece not in stops, each)][1:] for each in (opening, finished)
            )
        shared = common_length(opening, finished)
        if not "".join(finished[shared:]).strip() or len("".join(opening[shared:])) > _LONGEST_OPENING:
            raise ValueError(
                f"The chat template writes row {self._index} differently once message {turn} follows, so that reply "
                "cannot be told apart from its prompt. Join consecutive replies, or give the row as plain text."
            )
        return "".join(finished[shared:])

    def _with_reasoning(self, context: str, reply: str, turn: int) -> str:
        """Restore reasoning that the template drops from a reply, and close a thinking block that the prompt opens."""
        assert self._template.thinking_tags
        (opening, closing), message = self._template.thinking_tags, self._originals[turn]
        ending, text = context[-_LONGEST_OPENING:].rstrip(), "".join(texts(message)).lstrip()
        is_open = ending.endswith(opening)
        is_inline = closing in text and (is_open or text.startswith(opening))
        inline = text.partition(closing)[0].removeprefix(opening) if is_inline else ""
        thought = self._template.escaped_text(message.get("reasoning_content") or inline).strip()
        if thought and ending.endswith(closing):
            raise ValueError(
                f"Message {turn} of row {self._index} has reasoning, but the template's prompt turns thinking off. "
                "Turn it on in `chat_template_kwargs`, usually with 'enable_thinking' or 'thinking', or remove it."
            )
        empty = rf"\A\s*({re.escape(opening)})?\s*{re.escape(closing)}"
        if ending.endswith(closing):
            return re.sub(empty, "", reply)
        # A template that reads reasoning from a separate key puts an empty thinking block before an inline one.
        reply = re.sub(rf"{empty}\s*(?={re.escape(opening)})", "", reply)
        if thought in reply and (not is_open or closing in reply):
            return re.sub(rf"\A\s*{re.escape(opening)}\s*", "", reply) if is_open else reply
        answer = (reply.partition(closing)[2] if closing in reply else reply).lstrip()
        gap = "\n\n" if closing == "</think>" else ""
        return f"{'' if is_open else opening + chr(10)}{thought}\n{closing}{gap}{answer}"

    def _render(self, messages: list[Message], **more: Any) -> str:
        with naming_row(self._index):
            return self._template.render(messages, **{"add_generation_prompt": False, **self._options, **more})


def _with_text(message: Message, text: str) -> Message:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": [{"type": "text", "text": text}] if isinstance(message["content"], list) else text}


def _stop_range(reply: str, stops: list[str]) -> tuple[int, int]:
    found = re.search("|".join(map(re.escape, stops)) or r"\Z", reply)
    return found.span() if found else (len(reply), len(reply))
