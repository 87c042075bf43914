"""A conversation, kept both as messages and as the token ids that the policy reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.encoder import Encoder
from umbel.data.image_spans import ImageSpans
from umbel.data.images import image_blocks
from umbel.data.messages import texts
from umbel.data.reader import Example
from umbel.episodes.grammars import Constraint, ReplyGrammars
from umbel.episodes.turn_format import TurnFormat
from umbel.generation.grammar import Grammar
from umbel.transcript import Message
from umbel.types import Completion, Images

_ELLIPSIS = " [...] "
_MAX_CACHED_PROMPTS = 256


@dataclass(frozen=True, eq=False)
class Context:
    """A snapshot of a conversation.

    Successive contexts share their message list and their id buffer, because a copy for each turn would take quadratic
    memory.

    Attributes:
        history: The shared message list, in which text from tools and environments is escaped.
        length: The number of messages at the start of `history` that belong to this context.
        options: The keyword arguments for the chat template, including `tools`.
        added: The number of tokens that the latest tool results or user messages added.
        buffer: The shared array of which `ids` is a prefix.
    """

    history: list[Message]
    length: int
    options: Mapping[str, Any]
    ids: NDArray[np.int32]
    images: Images = ()
    added: int = 0
    buffer: "_IdBuffer | None" = None

    @property
    def messages(self) -> list[Message]:
        return self.history[: self.length]

    def followed_by(self, ids: Any, messages: list[Message], added: int) -> "Context":
        history = self.history if len(self.history) == self.length else self.messages
        history += messages
        buffer, start, stop = self.buffer, len(self.ids), len(self.ids) + len(ids)
        if buffer is None or buffer.length != start or stop > len(buffer.ids):
            buffer = _IdBuffer(np.concatenate([self.ids, np.empty(stop + len(ids), np.int32)], dtype=np.int32), start)
        buffer.ids[start:stop], buffer.length = ids, stop
        return replace(self, history=history, length=len(history), ids=buffer.ids[:stop], added=added, buffer=buffer)


@dataclass
class _IdBuffer:
    ids: NDArray[np.int32]
    length: int


class Chat:
    """The tokenization of an episode's conversation. The first prompt is rendered in full, and later turns append ids.

    Args:
        encoder: The encoder for prompts, which must not limit their length.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.tokenizer = encoder, encoder.tokenizer
        self._text, self.format = encoder.template.text, TurnFormat(encoder.template)
        self._has_tools = False
        self._cached_prompts: dict[str, tuple[list[Message], Context]] = {}

    def image_spans(self, index: int) -> ImageSpans:
        """Return a new image cache for one episode."""
        return self._encoder.image_spans(index)

    def escaped(self, content: Any) -> Any:
        """Escape the output of a tool or an environment, so that none of it is tokenized as a control token."""
        return self._text.escaped(content)

    def begin(self, messages: list[Message], columns: Mapping[str, Any], index: int, spans: ImageSpans) -> Context:
        """Render and tokenize a first prompt. The result is cached, because a group's episodes often start alike."""
        if (key := repr((messages, columns))) not in self._cached_prompts:
            if len(self._cached_prompts) >= _MAX_CACHED_PROMPTS:  # a harness may start a new conversation in each turn
                self.forget()
            self._require_vision(messages)
            example = self._encoder.read({**columns, "prompt": messages}, index, is_stored=False)
            ids, images, _ = self._encoder.prompt_ids(example, spans)
            # An image's `repr` contains its address, so the messages are kept alive to stop that from being reused.
            self._cached_prompts[key] = (
                messages,
                Context(example.messages, len(example.messages), example.options, np.array(ids, np.int32), images),
            )
        return self._cached_prompts[key][1]

    def require_tools(self) -> None:
        if not self._has_tools:
            self.format.require_tools()
        self._has_tools = True

    def grammar(self, context: Context, constraint: Constraint) -> Grammar:
        """Return the grammar of a reply to `context`. Raise `ValueError` if the constraint cannot be enforced."""
        if constraint.tools:
            self.require_tools()
        return self._grammars.compile(context.ids, constraint)

    def forget(self) -> None:
        self._cached_prompts = {}

    def replied(self, context: Context, completion: Completion, may_call: bool) -> Context:
        tools = context.options.get("tools") if may_call else None
        message = self.format.parse(completion.id_array.tolist(), context.ids, tools)
        return context.followed_by(completion.id_array, [message], 0)

    def extended(
        self, context: Context, new: list[Message], follows_template: bool, index: int, spans: ImageSpans
    ) -> Context:
        """Return the context with the messages `new` appended after the policy's reply.

        If `follows_template` is set and the chat template rewrites earlier turns, the earlier ids are rewritten too.
        """
        self._require_vision(new)
        history, options, new = context.messages, context.options, self.escaped(new)
        text, after = self.format.joining_text(history, int(context.ids[-1]), new, options)
        sources = (block["image"] for block in image_blocks(new))
        joining, shown = spans.expanded(text, self._text.encode(text, after), sources)
        images = (*context.images, *(replace(span, start=len(context.ids) + span.start) for span in shown))
        rewritten = self.format.rewritten_ids(history, context.ids, new, options) if follows_template else None
        if rewritten is None:
            return replace(context.followed_by(joining, new, len(joining)), images=images)
        if images:
            example = Example(index, "episode", [*history, *new], options=dict(options))
            rewritten, images, _ = self._encoder.prompt_ids(example, spans)
        return Context(
            [*history, *new],
            len(history) + len(new),
            options,
            np.array(rewritten, dtype=np.int32),
            images,
            len(joining),
        )

    def might_fit(self, messages: list[Message], tokens: int) -> bool:
        """Return False if the messages certainly exceed `tokens` tokens. This avoids tokenizing a huge text."""
        return sum(len(text) for message in messages for text in texts(message)) <= tokens * self._longest_token

    def shortened(self, message: Message, tokens: int) -> Message:
        """Truncate a message to about `tokens` tokens by removing the middle of each text. Images are kept whole."""
        content, share = message["content"], max(tokens // max(sum(map(bool, texts(message))), 1), 1)
        if isinstance(content, str):
            return {**message, "content": self._shortened(content, share)}
        blocks = [
            {**each, "text": self._shortened(each["text"], share)} if "text" in each else each for each in content
        ]
        return {**message, "content": blocks}

    def _shortened(self, text: str, tokens: int) -> str:
        reach = (tokens + 1) * self._longest_token
        ends = text if len(text) <= 2 * reach else text[:reach] + text[-reach:]
        ids = self.tokenizer.encode(ends.encode(errors="replace").decode(), add_special_tokens=False, verbose=False)
        if len(ids) <= tokens:
            return ends
        tail = tokens // 2
        return self.tokenizer.decode(ids[: tokens - tail]) + _ELLIPSIS + self.tokenizer.decode(ids[len(ids) - tail :])

    @cached_property
    def _grammars(self) -> ReplyGrammars:
        return ReplyGrammars(self.format)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _require_vision(self, messages: list[Message]) -> None:
        if self._encoder.vision is None and image_blocks(messages):
            raise NotImplementedError(
                "A tool or an environment returned an image, but this trainer takes text only. Build it from a model "
                "that reads images, and pass its processor as `processing_class`."
            )
