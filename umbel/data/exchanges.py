"""Dividing a conversation's text into what the model reads and what it writes, exactly as at inference."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from typing import Any

from umbel.data.chat_trials import QUESTION, text_after
from umbel.data.messages import texts
from umbel.data.reader import common_length
from umbel.data.template import THINKING_TAGS, ChatTemplate, naming_row
from umbel.transcript import Message

_LONGEST_OPENING = 64  # characters with which a generation prompt may end, and which a finished reply lacks
_TURNS_IN_A_WINDOW = 4


@dataclass(frozen=True)
class Exchange:
    """One turn of the assistant's.

    Attributes:
        turn: The place of its message. One past the last message stands for whatever follows the last reply.
        context: What the model reads first. Within a chain, it is only what follows the reply before.
        reply: What the model writes. It holds a stop token, with any white space that the template puts after that.
    """

    turn: int
    context: str
    reply: str


class Conversation:
    """Renders the parts of one conversation.

    Args:
        messages: As `ChatTemplate.prepared` returns them.
        originals: The same messages before that.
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
        self._head = next((place + 1 for place, each in enumerate(messages) if each["role"] == "user"), 0)
        self._latest: tuple[Sequence[int], Exchange] | None = None

    def opening(self) -> str:
        """Return the prompt for the next reply, or for the rest of a reply that the last message has begun."""
        continues = self._messages[-1]["role"] == "assistant"
        return self._render(self._messages, add_generation_prompt=not continues, continue_final_message=continues)

    def can_open(self, turn: int) -> bool:
        """Whether any prompt leads to this turn. Some templates refuse a conversation without a user's message."""
        try:
            return 0 < self._head <= turn or bool(turn and self._render(self._messages[:turn]))
        except ValueError:
            return False

    def chains(self, turns: list[int]) -> Iterator[list[Exchange]]:
        """Yield the fewest runs of these turns in which each prompt continues the text of the turn before."""
        while turns:
            try:
                chain = self._chain(turns, abridges=True)
            except ValueError:  # the template may refuse an abridged conversation
                chain = []
            yield (chain := chain or self._chain(turns, abridges=False))
            turns = turns[len(chain) :]

    def last_text(self) -> str:
        """Return the last reply after its prompt. It takes one rendering if the template changes neither."""
        last = self._originals[-1]
        is_plain = last.keys() == {"role", "content"} and not any(
            tags[1] in "".join(texts(last)) for tags in THINKING_TAGS
        )
        if last["role"] != "assistant" or (is_plain and not self._options and self._template.keeps_last_reply):
            return self._render(self._messages)
        exchange = self._exchange(range(len(self._messages)))
        return exchange.context + exchange.reply

    def start_of(self, place: int, exchange: Exchange) -> int:
        """Return where the message at `place` begins in the context of the first exchange of a chain."""
        messages = self._messages[: exchange.turn]
        marked = [*messages[:place], _with_text(messages[place], QUESTION), *messages[place + 1 :]]
        text = self._render(marked, add_generation_prompt=exchange.turn < len(self._messages))
        return common_length(exchange.context, text)

    def generation_blocks(self, exchange: Exchange) -> list[tuple[int, int]]:
        """Return the ranges of the reply that the template marks by `{% generation %}`, and that of its stop token."""
        places = [*range(self._head), *range(max(exchange.turn - 2, self._head), exchange.turn + 1)]
        places = places if exchange.turn > self._head + 2 and self._is_plain(places) else [*range(exchange.turn + 1)]
        messages, reply = [self._messages[place] for place in places], exchange.reply
        with naming_row(self._index):
            text, blocks = self._render(messages), self._template.generation_blocks(messages, **self._options)
        # The two differ at their ends if a stop token was added, or the template's last token was left out.
        end = _stop_range(reply, self._template.stops)
        found = text.rfind(reply[max(end[0] - _LONGEST_OPENING, 0) : end[0]])
        shift = len(text) - found + max(end[0] - _LONGEST_OPENING, 0) if found >= 0 and end[0] else len(reply)
        return [(max(shift - start, 0), shift - stop) for start, stop in blocks if shift > stop] + [end]

    def _is_plain(self, places: list[int]) -> bool:
        try:
            return bool(self._render([self._messages[place] for place in places]))
        except ValueError:
            return False

    def _chain(self, turns: list[int], abridges: bool) -> list[Exchange]:
        """Return the longest chain from the first of `turns`.

        Rendering every prefix takes quadratic time. If it `abridges`, each step renders only the first messages and
        the latest ones. One whole rendering then checks the result, and the chain is empty if it was wrong.
        """
        places = list(range(turns[0] + 1))
        chain = [after := self._exchange(places)]
        for previous, turn in pairwise(turns):
            if abridges and len(chain) % _TURNS_IN_A_WINDOW == 0:
                after = self._exchange(places := [*range(min(self._head, previous)), previous])
            before, after = after, self._exchange(places := [*places, *range(previous + 1, turn + 1)])
            # Some templates end the whole conversation with a further token, which the next turn takes the place of.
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

    def _exchange(self, places: Sequence[int]) -> Exchange:
        """Return the last of these messages as a reply to the others."""
        if self._latest and self._latest[0] == list(places):
            return self._latest[1]
        history, turn = [self._messages[place] for place in places[:-1]], places[-1]
        if turn == len(self._messages):
            return Exchange(turn, self._render(history), "")
        message, template = self._messages[turn], self._template
        context, text = self._render(history, add_generation_prompt=True), self._render([*history, message])
        reply = text[len(context) :] if text.startswith(context) else self._reply_apart(history, message, turn)
        if template.thinking_tags:
            reply = self._with_reasoning(context, reply, turn)
        if ends := [reply.rindex(stop) + len(stop) for stop in template.stops if stop in reply]:
            # Some templates always open the next turn.
            is_opening = (rest := reply[max(ends) :]).strip() and context.endswith(rest)
            reply = reply[: max(ends)] if is_opening else reply
        else:
            # Under a template that closes no turn, such as GLM's, the model stops by opening the next message.
            stop = template.call_end if message.get("tool_calls") else template.text_end
            reply += stop if stop in template.stops else template.tokenizer.eos_token or ""
        self._latest = list(places), Exchange(turn, context, reply)
        return self._latest[1]

    def _reply_apart(self, history: list[Message], message: Message, turn: int) -> str:
        """Find the reply when the template writes the prompt differently once it follows.

        It may drop earlier reasoning, move the system message, or open a reply with a thought that a finished one
        lacks. So only what follows the last message of the prompt is compared, one tag or word at a time.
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
        """Restore reasoning that the template drops from a reply, and close a thought that the prompt opens."""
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
        # A template that reads reasoning from a key of its own writes an empty thought before one in the content.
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
