"""A conversation as messages and as the ids that the policy reads, kept in step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.chat import chat_text, template_columns, tokenizer_serves
from umbel.data.images import image_blocks
from umbel.data.prompts import PromptEncoder
from umbel.episodes.contents import texts
from umbel.episodes.turn_format import TurnFormat
from umbel.transcript import Message
from umbel.types import Completion, Images, ImageSpan

_CUT = " [...] "


@dataclass(frozen=True, eq=False)
class Context:
    """A conversation so far.

    Attributes:
        columns: The `tools` and `chat_template_kwargs` that it is rendered with, as a row would give them.
        added: How many tokens its latest messages from outside took.
    """

    messages: list[Message]
    columns: Mapping[str, Any]
    ids: NDArray[np.int32]
    images: Images = ()
    added: int = 0


class Chat:
    """Only a first prompt is rendered whole. After that, ids are appended.

    Args:
        encoder: It must set no limit on a prompt's length.
    """

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder, self.tokenizer = encoder, encoder.tokenizer
        self._uses_processor = bool(encoder.vision) or not tokenizer_serves(self.tokenizer, encoder.processor)
        self.format = TurnFormat(self.tokenizer, self._render, encoder.template_options)
        self._has_tools = False
        self._begun: dict[str, tuple[list[Message], Context]] = {}

    def begin(self, messages: list[Message], columns: Mapping[str, Any], index: int) -> Context:
        """The members of a group often begin alike, and then share the work and the arrays."""
        if (key := repr((messages, columns))) not in self._begun:
            # An image's `repr` is its address, so the messages are kept with the key.
            self._begun[key] = messages, self._encoded(messages, columns, index)
        return replace(self._begun[key][1], messages=messages)

    def require_tools(self) -> None:
        if not self._has_tools:
            self.format.require_tools()
        self._has_tools = True

    def forget(self) -> None:
        self._begun = {}

    def replied(self, context: Context, completion: Completion) -> Context:
        tools = template_columns(context.columns, 0).get("tools")
        message = self.format.parse(completion.id_array.tolist(), context.ids.tolist(), tools)
        ids = np.concatenate([context.ids, completion.id_array], dtype=np.int32)
        return replace(context, messages=[*context.messages, message], ids=ids, added=0)

    def extended(self, context: Context, new: list[Message], follows_template: bool, index: int) -> Context:
        """After a reply. If it `follows_template`, and that rewrites earlier turns, so are the ids rewritten."""
        options = {**self._encoder.template_options, **template_columns(context.columns, index)}
        history, messages = context.messages, [*context.messages, *new]
        joining = np.array(self.format.joining_ids(history, int(context.ids[-1]), new, options), dtype=np.int32)
        images = context.images
        if blocks := image_blocks(new):
            joining, span = self._with_images(joining, [block["image"] for block in blocks])
            images = (*images, replace(span, start=len(context.ids) + span.start))
        rewritten = self.format.rewritten_ids(history, context.ids.tolist(), new, options) if follows_template else None
        if rewritten is not None and images:
            return replace(self._encoded(messages, context.columns, index), added=len(joining))
        ids = np.concatenate([context.ids, joining]) if rewritten is None else np.array(rewritten, dtype=np.int32)
        return Context(messages, context.columns, ids, images, len(joining))

    def might_fit(self, messages: list[Message], tokens: int) -> bool:
        """False only if they cannot. It spares tokenising a huge text."""
        return sum(len(text) for message in messages for text in texts(message)) <= tokens * self._longest_token

    def shortened(self, message: Message, tokens: int) -> Message:
        """Each of its texts keeps its first and last tokens. Images stay whole."""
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
        return self.tokenizer.decode(ids[: tokens - tail]) + _CUT + self.tokenizer.decode(ids[len(ids) - tail :])

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _encoded(self, messages: list[Message], columns: Mapping[str, Any], index: int) -> Context:
        if image_blocks(messages):
            self._require_vision()
        given = list(map(self.format.as_given, messages if self._uses_processor else map(_as_text, messages)))
        prompt = self._encoder.encode({**columns, "prompt": given}, index)
        return Context(messages, columns, prompt.id_array, prompt.images)

    def _with_images(self, ids: NDArray[np.int32], images: list[Any]) -> tuple[NDArray[np.int32], ImageSpan]:
        """`ids` have a placeholder for each image, and the processor makes room there."""
        _, span = self._require_vision().encode(self.tokenizer.decode(ids.tolist()), list(map(np.array, images)))
        size = len(span.placeholders)
        starts = (at for at in range(len(ids)) if np.array_equal(ids[at : at + size], span.placeholders))
        if (start := next(starts, None)) is None:
            raise ValueError("the text between its images spells a special token")
        return np.concatenate([ids[:start], span.ids, ids[start + size :]]), replace(span, start=start)

    def _require_vision(self) -> Any:
        if self._encoder.vision is None:
            raise NotImplementedError(
                "A tool or an environment returned an image, but this trainer takes text only. Build it from a model "
                "that reads images, and pass its processor as `processing_class`."
            )
        return self._encoder.vision

    def _render(self, messages: list[Message], **options: Any) -> str:
        if self._uses_processor:
            return chat_text(self._encoder.processor, messages, None, options)
        return self.tokenizer.apply_chat_template(list(map(_as_text, messages)), **{**options, "tokenize": False})


def _as_text(message: Message) -> Message:
    """A template for text may not know blocks."""
    return {**message, "content": "".join(texts(message))} if isinstance(message.get("content"), list) else message
