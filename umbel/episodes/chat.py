"""A conversation as messages and as the ids that the policy reads, kept in step."""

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
from umbel.episodes.turn_format import TurnFormat
from umbel.transcript import Message
from umbel.types import Completion, Images

_CUT = " [...] "
_MOST_BEGUN = 256


@dataclass(frozen=True, eq=False)
class Context:
    """A conversation so far.

    Successive contexts share their messages and their ids, since a copy for each turn would take quadratic memory.

    Attributes:
        history: Begins with this context's messages, in which what came from outside is escaped.
        length: How many those are.
        options: The keywords that the chat template gets, `tools` among them.
        added: How many tokens its latest messages from outside took.
    """

    history: list[Message]
    length: int
    options: Mapping[str, Any]
    ids: NDArray[np.int32]
    images: Images = ()
    added: int = 0
    tape: "_Tape | None" = None

    @property
    def messages(self) -> list[Message]:
        return self.history[: self.length]

    def followed_by(self, ids: Any, messages: list[Message], added: int) -> "Context":
        history = self.history if len(self.history) == self.length else self.messages
        history += messages
        tape, start, stop = self.tape, len(self.ids), len(self.ids) + len(ids)
        if tape is None or tape.length != start or stop > len(tape.ids):
            tape = _Tape(np.concatenate([self.ids, np.empty(stop + len(ids), np.int32)], dtype=np.int32), start)
        tape.ids[start:stop], tape.length = ids, stop
        return replace(self, history=history, length=len(history), ids=tape.ids[:stop], added=added, tape=tape)


@dataclass
class _Tape:
    ids: NDArray[np.int32]
    length: int


class Chat:
    """Only a first prompt is rendered whole. After that, ids are appended.

    Args:
        encoder: It must set no limit on a prompt's length.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.tokenizer = encoder, encoder.tokenizer
        self._text, self.format = encoder.template.text, TurnFormat(encoder.template)
        self._has_tools = False
        self._begun: dict[str, tuple[list[Message], Context]] = {}

    def image_spans(self, index: int) -> ImageSpans:
        """Return the cache of one episode's images."""
        return self._encoder.image_spans(index)

    def escaped(self, content: Any) -> Any:
        """Return what a tool or an environment wrote, such that none of it becomes a control token."""
        return self._text.escaped(content)

    def begin(self, messages: list[Message], columns: Mapping[str, Any], index: int, spans: ImageSpans) -> Context:
        """The members of a group often begin alike, and then share the work and the arrays."""
        if (key := repr((messages, columns))) not in self._begun:
            if len(self._begun) >= _MOST_BEGUN:  # a harness may begin anew in each turn
                self.forget()
            self._require_vision(messages)
            example = self._encoder.read({**columns, "prompt": messages}, index, is_stored=False)
            ids, images, _ = self._encoder.prompt_ids(example, spans)
            # An image's `repr` is its address, so the messages are kept with the key.
            self._begun[key] = (
                messages,
                Context(example.messages, len(example.messages), example.options, np.array(ids, np.int32), images),
            )
        return self._begun[key][1]

    def require_tools(self) -> None:
        if not self._has_tools:
            self.format.require_tools()
        self._has_tools = True

    def forget(self) -> None:
        self._begun = {}

    def replied(self, context: Context, completion: Completion, may_call: bool) -> Context:
        tools = context.options.get("tools") if may_call else None
        message = self.format.parse(completion.id_array.tolist(), context.ids, tools)
        return context.followed_by(completion.id_array, [message], 0)

    def extended(
        self, context: Context, new: list[Message], follows_template: bool, index: int, spans: ImageSpans
    ) -> Context:
        """After a reply. If it `follows_template`, and that rewrites earlier turns, so are the ids rewritten."""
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

    def _require_vision(self, messages: list[Message]) -> None:
        if self._encoder.vision is None and image_blocks(messages):
            raise NotImplementedError(
                "A tool or an environment returned an image, but this trainer takes text only. Build it from a model "
                "that reads images, and pass its processor as `processing_class`."
            )
