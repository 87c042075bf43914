"""Encoding a conversation as sequences with loss masks, where each reply follows exactly its inference-time prompt."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from umbel.data.chat_text import BREAK
from umbel.data.exchanges import Conversation, Exchange
from umbel.data.image_spans import ImageSpans
from umbel.data.images import as_blocks, image_blocks
from umbel.data.messages import MASKED, texts
from umbel.data.reader import Example, common_length
from umbel.data.template import ChatTemplate
from umbel.transcript import Message
from umbel.types import Images, Sequence

_WORDS = re.compile(r"[A-Za-z0-9]+(?: [A-Za-z0-9]+){0,7}|\w{1,20}")
_TAG = re.compile(r"</?think>|/no_think|/think")


@dataclass(frozen=True)
class _Part:
    """An exchange, together with the parts of its text that are trained on.

    Attributes:
        context_start: The character offset from which the context is trained on, or None if it gets no loss.
        reply_ranges: The character ranges of the reply that are trained on.
    """

    exchange: Exchange
    context_start: int | None
    reply_ranges: list[tuple[int, int]]


class ChatTokens:
    """The tokenization of one row's conversation.

    Args:
        max_tokens: Tokens beyond this length may be omitted from a sequence, because they will be truncated anyway.

    Attributes:
        is_incomplete: Whether the chat template dropped some of the row's text, or its tools.
        first_reply: The position in its sequence of the first reply that is trained on.
    """

    def __init__(
        self, template: ChatTemplate, example: Example, spans: ImageSpans | None, max_tokens: int | None
    ) -> None:
        self._template, self._example, self._spans, self._max_tokens = template, example, spans, max_tokens
        self.is_incomplete = "tools" in example.options and not template.renders_tools
        self.first_reply: int | None = None

    def prompt(self) -> tuple[list[int], Images]:
        messages: list[Message] = self._example.prompt  # type: ignore[assignment]
        text = self._conversation(messages).opening()
        self._check_rendered(messages, text)
        if self._spans is None:
            return self._encode(text, None), ()
        ids, images = self._spans.expanded(text, self._encode(text, None), _sources(messages))
        self._require_images(messages, images, len(ids))
        return ids, images

    def last_text(self) -> str:
        """Return the rendered text of the row's last sequence."""
        return self._conversation(self._example.messages).last_text()

    def sequences(self, completion: list[Message], trains_prompt: bool) -> list[Sequence]:
        """Return one sequence, or more if the template rewrites earlier turns or a later turn has an image."""
        example = self._example
        prompt: list[Message] = example.prompt  # type: ignore[assignment]
        has_prefill = bool(prompt) and prompt[-1]["role"] == completion[0]["role"] == "assistant"
        messages = (
            [*prompt[:-1], _joined(prompt[-1], completion[0]), *completion[1:]] if has_prefill else prompt + completion
        )
        first = 0 if trains_prompt else len(prompt) - has_prefill
        sequences: list[Sequence] = []
        for chain in self._chains(messages, first):
            if has_prefill and not trains_prompt and chain[0].exchange.turn == first:
                chain[0] = self._continuing(chain[0], prompt, messages[first])
            while chain:
                more, chain = self._tokenized(chain, messages)
                sequences += more
                if self._is_past_limit(len(more[0].prompt)):  # all later turns are past the limit too
                    return sequences
        return sequences

    def _chains(self, messages: list[Message], first: int) -> Iterator[list[_Part]]:
        conversation, only_replies = self._conversation(messages), self._example.only_replies
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        turns = [
            turn for turn in turns if conversation.can_open(turn) and not (only_replies and messages[turn].get(MASKED))
        ]
        if not turns or (not only_replies and turns[-1] < len(messages) - 1):
            turns.append(len(messages))
        if image_blocks([each for each in messages[first:] if each["role"] == "assistant"]):
            raise ValueError(f"A reply in row {self._example.index} has an image, which a model cannot write. Move it.")
        has_blocks, start, checked = only_replies and "endgeneration" in self._template.source, first, 0
        for chain in conversation.chains(turns):
            parts = []
            for exchange in chain:
                turn, context_start = exchange.turn, None
                if not only_replies and not any(each.get(MASKED) for each in messages[start:turn]):
                    is_whole = exchange is not chain[0] or start == 0
                    context_start = 0 if is_whole else conversation.start_of(start, exchange) if start < turn else None
                is_target = turn < len(messages) and not messages[turn].get(MASKED)
                ranges = [(0, len(exchange.reply))] if is_target else []
                ranges = conversation.generation_blocks(exchange) if is_target and has_blocks else ranges
                parts.append(_Part(exchange, context_start, ranges))
                self._check_rendered(messages[checked:turn], exchange.context)
                self._check_rendered(messages[turn : turn + 1], exchange.reply, is_reply=True)
                start = checked = turn + 1
            yield parts

    def _continuing(self, part: _Part, prompt: list[Message], message: Message) -> _Part:
        """Move the beginning of a reply into the context, for a prompt that ends with a prefilled reply."""
        context, reply = self._conversation(prompt).opening(), part.exchange.reply
        whole, ending = part.exchange.context + reply, context[len(context.rstrip()) :]
        if whole.startswith(context.rstrip()):
            rest = whole[len(context.rstrip()) :].removeprefix(ending)
        else:  # the template renders a prefilled reply differently, so search for the reply's full text
            begun, text = (self._template.escaped_text("".join(texts(each))) for each in (prompt[-1], message))
            rest = "".join(reply.rpartition(text.strip())[1:]).removeprefix(begun.strip()).removeprefix(ending)
            rest = rest if text.strip() in reply else ""
        if not rest:
            raise ValueError(
                f"The prompt of row {self._example.index} ends within a reply. Move that to its completion."
            )
        ranges = [
            (max(low - len(reply) + len(rest), 0), high - len(reply) + len(rest)) for low, high in part.reply_ranges
        ]
        return _Part(
            replace(part.exchange, context=context, reply=rest), None, [each for each in ranges if each[1] > 0]
        )

    def _tokenized(self, chain: list[_Part], messages: list[Message]) -> tuple[list[Sequence], list[_Part]]:
        """Tokenize as many parts of the chain as possible, and return their sequences and the remaining chain.

        A prompt and its reply are tokenized separately, as at inference. Later prompts contain both as one text, in
        which a token may span their boundary. The chain is split wherever that happens.
        """
        encoded: list[tuple[list[int], list[int]]] = []
        flat: list[int] = []
        starts: list[int] = []
        for part in chain:
            starts.append(len(flat))
            flat += (context := self._encode(part.exchange.context, flat[-1] if flat else None))
            flat += (reply := self._encode(part.exchange.reply, flat[-1] if flat else None))
            encoded.append((context, reply))
            if self._is_past_limit(starts[-1]):
                break
        if len(encoded) > 1:
            whole = self._encode(_text(chain[: len(encoded) - 1]) + chain[len(encoded) - 1].exchange.context, None)
            agreed = common_length(flat, whole)
            agreed = len(flat) if self._is_past_limit(agreed) else agreed
            del encoded[max(sum(start < agreed for start in starts), 1) :]

        done, rest = chain[: len(encoded)], chain[len(encoded) :]
        if rest:
            before, (part, *later) = _text(done), rest
            context_start = None if part.context_start is None else part.context_start + len(before)
            exchange = replace(part.exchange, context=before + part.exchange.context)
            rest = [_Part(exchange, context_start, part.reply_ranges), *later]
        return self._assembled(done, encoded, messages[: done[-1].exchange.turn]), rest

    def _assembled(
        self, parts: list[_Part], encoded: list[tuple[list[int], list[int]]], messages: list[Message]
    ) -> list[Sequence]:
        assert self._spans
        ids: list[int] = []
        images: Images = ()
        ranges, sources = [], _sources(messages)
        for part, (short, reply) in zip(parts, encoded, strict=True):
            context, spans = self._spans.expanded(part.exchange.context, short, sources)
            images += tuple(replace(span, start=len(ids) + span.start) for span in spans)
            if part.context_start is not None:
                skipped = self._tokens_before(part.exchange.context, part.context_start, short, None)
                start = max(len(ids) + skipped + len(context) - len(short), images[-1].stop if spans else 0)
                ranges.append((start, len(ids) + len(context)))
            ids += context
            if part.reply_ranges and self.first_reply is None:
                self.first_reply = len(ids)
            for bounds in part.reply_ranges:
                low, high = (self._tokens_before(part.exchange.reply, position, reply, ids[-1]) for position in bounds)
                ranges.append((len(ids) + low, len(ids) + high))
            ids += reply
        self._require_images(messages, images, len(ids))
        mask = np.zeros(len(ids), dtype=bool)
        for start, stop in ranges:
            mask[start:stop] = True
        return as_sequences(np.array(ids, dtype=np.int32), mask, images)

    def _tokens_before(self, text: str, position: int, ids: list[int], after: int | None) -> int:
        """Return how many of the text's `ids` end at or before the character offset `position`."""
        if not 0 < position < len(text):
            return len(ids) if position > 0 else 0
        return common_length(self._encode(text[:position], after), ids)

    def _conversation(self, messages: list[Message]) -> Conversation:
        example = self._example
        return Conversation(self._template, self._template.prepared(messages), messages, example.options, example.index)

    def _encode(self, text: str, after: int | None) -> list[int]:
        encoding = self._template.text
        ids = encoding.encode(text, after, self._max_tokens) if text else []
        return encoding.with_start(ids) if after is None and self._template.uses_processor else ids

    def _is_past_limit(self, tokens: int) -> bool:
        return self._max_tokens is not None and tokens > self._max_tokens

    def _require_images(self, messages: list[Message], images: Images, tokens: int) -> None:
        count, shown = len(image_blocks(messages)), sum(len(span.pixels) for span in images)
        if shown != count and not self._is_past_limit(tokens):
            raise ValueError(f"Row {self._example.index} has {count} images, but the chat template shows {shown}.")

    def _check_rendered(self, messages: list[Message], text: str, is_reply: bool = False) -> None:
        """Set `is_incomplete` if the first words of any message are missing from the rendered `text`.

        The reasoning of earlier turns is not checked, because templates are meant to drop it.
        """
        position, text = 0, text.replace(BREAK, "")
        for message in messages:
            parts = [*texts(message), message.get("reasoning_content", "") if is_reply else ""]
            for part in parts:
                sections = _TAG.split(part)
                for section in sections if is_reply or message["role"] != "assistant" else sections[-1:]:
                    if words := _WORDS.search(section):
                        found = text.find(words[0], position)
                        self.is_incomplete |= found < 0 and words[0] not in text
                        position = max(found, position)


def as_sequences(ids: NDArray[np.int32], mask: NDArray[np.bool_], images: Images = ()) -> list[Sequence]:
    """Split token ids into sequences whose prompt is everything before their first target.

    Images are allowed only in a prompt, so each later image starts a new sequence. The sequences share one array. If
    there is no target, the result is a single sequence with an empty completion.
    """
    targets, sequences = np.flatnonzero(mask[1:]) + 1, []
    for count, (low, high) in enumerate(pairwise([0, *(span.start for span in images), len(ids)])):
        if len(own := targets[np.searchsorted(targets, low) : np.searchsorted(targets, high)]):
            start, stop = int(own[0]), int(own[-1]) + 1
            sequences.append(Sequence(ids[:start], ids[start:stop], mask[start:stop], images=images[:count]))
    return sequences or [Sequence(ids, ids[:0], images=images)]


def _sources(messages: list[Message]) -> Iterator[object]:
    return (block["image"] for block in image_blocks(messages))


def _text(parts: Iterable[_Part]) -> str:
    return "".join(part.exchange.context + part.exchange.reply for part in parts)


def _joined(prefill: Message, rest: Message) -> Message:
    if type(prefill["content"]) is not type(rest["content"]):
        prefill, rest = as_blocks([prefill, rest])
    return {**prefill, **rest, "content": prefill["content"] + rest["content"]}
