"""The one encoder of rows. It turns an `Example` into the ids of a prompt, or into samples with a loss mask."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from umbel.data.chat_tokens import ChatTokens, as_sequences
from umbel.data.image_spans import ImageSpans
from umbel.data.images import IMAGE_COLUMNS, IMAGE_MARK, MOST_PIXELS, column_images, decoded_row, image_blocks, opened
from umbel.data.limit import FIRST_REPLY, INCOMPLETE
from umbel.data.messages import MASKED, listed_messages, read_messages, texts
from umbel.data.reader import Content, Example, Reader, place_images
from umbel.data.template import ChatTemplate, RunDate
from umbel.modeling.vision import Vision, images_fault
from umbel.transcript import Message
from umbel.types import Completion, Images, Prompt, Sample, Sequence

LABEL = "label"

# No tokenizer makes more tokens than a text has bytes, and few chat templates add more than this.
_TEMPLATE_TOKENS = 512
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass
class Encoder:
    """Tokenises rows for any trainer, and refuses those that cannot be trained on with an error that names the row.

    Attributes:
        room: The most tokens that a prompt may have and still leave its completion space in the context.
        max_length: A longer prompt keeps only its last tokens.
        max_tokens: What lies beyond so many tokens of a sample need not be tokenised, since it will be cut off.
        keep_columns: Whether a row's other columns travel with its prompt.
        cut: How many prompts `max_length` has shortened.
        processor: Of a model that reads images.
        vision: Set if rows may have images.
    """

    tokenizer: PreTrainedTokenizerBase
    reader: Reader = field(default_factory=Reader)
    room: int | None = None
    max_length: int | None = None
    max_tokens: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    keep_columns: bool = True
    cut: int = 0
    processor: Any = None
    vision: Vision | None = None
    max_image_pixels: int = MOST_PIXELS
    date: RunDate = field(default_factory=RunDate)
    templates: dict[str, ChatTemplate] = field(default_factory=dict, repr=False)

    @property
    def template(self) -> ChatTemplate:
        """The tokenizer's template and the options may change between runs, so this follows them."""
        sources = [str(getattr(each, "chat_template", None)) for each in (self.tokenizer, self.processor)]
        if (key := f"{hash(tuple(sources))} {self.template_options}") not in self.templates:
            options = dict(self.template_options)
            self.templates[key] = ChatTemplate(self.tokenizer, self.processor, bool(self.vision), options, self.date)
        return self.templates[key]

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        """Read a row, and check all that needs no tokenising. Images are checked by their headers alone.

        Args:
            is_stored: False for an episode's messages, in which `<image>` marks nothing.
        """
        example = self.reader.read(row, index)
        has_images = bool(column_images(example.columns) or image_blocks(example.messages))
        if has_images and self.vision is None:
            raise NotImplementedError(
                f"Row {index} holds an image, but this trainer takes text only. Build it from a model that reads "
                "images, with rows that have some. For a stream, pass its processor as `processing_class`."
            )
        if has_images:
            place_images(example)
        elif (
            self.processor
            and is_stored
            and any(IMAGE_MARK in text for each in example.messages if each["role"] == "user" for text in texts(each))
        ):
            raise ValueError(
                f"Row {index} marks the place of an image by {IMAGE_MARK}, but has no 'image'. Add that column, name "
                "it by `--image_column`, or remove the mark."
            )
        if "tools" in example.options:
            example.options["tools"] = self.template.prepared_tools(example.options["tools"])
        if messages := example.messages:
            self.template.require_support(messages, index)
        for block in image_blocks(messages) if has_images else ():
            with opened(block["image"], index, self.max_image_pixels):
                pass
        for role in {each["role"] for each in messages}.difference(_KNOWN_ROLES):
            warnings.warn(
                f"Some messages have the role {role!r:.40}, which is none of {_KNOWN_ROLES}. The chat template gets "
                "them as they are, and they do not count as the assistant's turns.",
                stacklevel=2,
            )
        return example

    def check(self, rows: Iterable[Any]) -> None:
        """Find bad rows before training starts. Only the first of each kind is tokenised, and any long prompt."""
        kinds = set()
        for index, row in enumerate(rows):
            example = self.read(row, index)
            kind = example.layout, *example.options, frozenset(key for each in example.messages for key in each)
            if example.completions or example.tokens:
                if kind not in kinds:
                    copy.copy(self).samples(example)  # a copy, whose count of cut prompts is discarded
            elif kind not in kinds or (self.room is not None and _most_tokens(example) > self.room):
                length = len(self.prompt_ids(example, None)[0])
                self._require_room(min(length, self.max_length or length), index)
            kinds.add(kind)

    def encode(self, row: Any, index: int) -> Prompt:
        """Return a row's prompt for sampling. Its `row` holds the prompt in normal form, with decoded images."""
        return self.prompt_sample(self.read(row, index)).prompt

    def prompt_sample(self, example: Example) -> Sample:
        """Return the same as a sample without a completion, whose `extras` say if the template left something out."""
        index, spans = example.index, self.image_spans(example.index)
        ids, images, is_incomplete = self.prompt_ids(example, spans)
        ids, images = self._within_limit(ids, images, index)
        self._require_room(len(ids), index)
        row = decoded_row(self.columns(example), spans.decoded) if images else self.columns(example)
        extras = {INCOMPLETE: True} if is_incomplete else {}
        return Sample(Prompt(ids, row, index, images=images), Completion(()), extras=extras)

    def image_spans(self, index: int) -> ImageSpans:
        return ImageSpans(self.template, self.vision, self.max_image_pixels, index)

    def prompt_ids(self, example: Example, spans: ImageSpans | None) -> tuple[list[int], Images, bool]:
        """Return the ids that lead into the assistant's turn, or on within it. They may stop once past `room`.

        With them come their images, and whether the template left something out. Without `spans`, each image stays its
        placeholder.
        """
        most = None if self.max_length else self.room
        if isinstance(example.prompt, str):
            return self._text_prompt(example, most), (), False
        chat = ChatTokens(self.template, example, spans, most)
        ids, images = chat.prompt()
        if chat.is_incomplete:
            _warn_of_omission()
        return ids, images, chat.is_incomplete

    def samples(self, example: Example) -> list[Sample]:
        """Return a sample for each completion, with its label in `extras`. No `LengthLimit` has been applied yet."""
        index, spans, row = example.index, self.image_spans(example.index), self.columns(example)
        samples = []
        for place, completion in enumerate(example.completions or [""]):
            sequences, extras = self._sequences(example, completion, spans)
            trained = [each for each in sequences if len(each.completion)] or sequences[:1]
            if self.max_length is not None:
                limited = (self._within_limit(each.prompt, each.images, index) for each in trained)
                trained = [
                    replace(each, prompt=ids, images=images)
                    for each, (ids, images) in zip(trained, limited, strict=True)
                ]
            samples.append(sample := Sample.from_sequences(Prompt((), row, index), trained))
            sample.extras |= extras | ({LABEL: example.labels[place]} if example.labels else {})
        return samples

    def length(self, example: Example) -> int | None:
        """Return the tokens of an example's one completion with its prompt, if that is quicker than `samples`.

        It is exact for strings. A conversation's may be off by a token or two, and leaves out any further sequences.
        """
        if example.tokens or image_blocks(messages := example.messages):
            return None
        if not messages:
            return len(self._string_ids(example, str(example.completions[0]), self.max_tokens)[0])
        is_plain = len(messages) > 2 - (messages[0]["role"] == "user") and not any(MASKED in each for each in messages)
        is_plain = is_plain and not any(
            first["role"] == second["role"] == "assistant" for first, second in pairwise(messages)
        )
        return ChatTokens(self.template, example, None, self.max_tokens).length() if is_plain else None

    def row_samples(self, row: Any, index: int) -> list[Sample]:
        return self.samples(self.read(row, index))

    def transcript_ids(self, messages: list[Message]) -> list[int]:
        """Return the ids of a finished conversation, as a reward model reads it."""
        template, messages = self.template, read_messages(listed_messages(messages) or [], 0)
        return template.text.encode(template.render(template.prepared(messages)), None)

    def text_ids(self, text: str, max_tokens: int | None = None) -> list[int]:
        """Return a plain text's ids after the tokenizer's BOS token, unless it begins with one already."""
        encoding = self.template.text
        return encoding.with_start(encoding.encode(text, None, max_tokens))

    def _sequences(
        self, example: Example, completion: Content, spans: ImageSpans
    ) -> tuple[list[Sequence], dict[str, Any]]:
        if example.tokens:
            return [each for ids, mask in example.tokens for each in as_sequences(ids, mask)], {}
        most, trains_prompt = None if self.max_length else self.max_tokens, self.reader.completion_only is False
        if not isinstance(completion, str):
            chat = ChatTokens(self.template, example, spans, most)
            sequences = chat.sequences(completion, trains_prompt)
            if chat.is_incomplete:
                _warn_of_omission()
            is_late = chat.first_reply is not None and chat.first_reply > len(sequences[0].prompt)
            return sequences, ({INCOMPLETE: True} if chat.is_incomplete else {}) | (
                {FIRST_REPLY: chat.first_reply} if is_late else {}
            )
        ids, start = self._string_ids(example, completion, most)
        mask = np.arange(len(ids)) >= (0 if trains_prompt else start)
        return as_sequences(np.array(ids, dtype=np.int32), mask), {FIRST_REPLY: start} if trains_prompt else {}

    def _string_ids(self, example: Example, completion: str, max_tokens: int | None) -> tuple[list[int], int]:
        """Return the ids of the prompt, the completion and the EOS token, and where the completion begins."""
        if example.prompt:
            prompt = self._text_prompt(example, max_tokens)
            ids = prompt + self.template.text.encode(completion, prompt[-1], max_tokens)
        else:
            prompt, ids = [], self.text_ids(completion, max_tokens)
        if (end := self.tokenizer.eos_token_id) is not None and ids[len(prompt) :][-1:] != [end]:
            ids.append(end)
        self._refuse_image_token(ids, example.index)
        return ids, len(prompt)

    def _text_prompt(self, example: Example, max_tokens: int | None) -> list[int]:
        if not (ids := self.text_ids(str(example.prompt), max_tokens)):
            raise ValueError(
                f"The prompt of row {example.index} is empty once tokenised. Fill it in or filter the row out."
            )
        self._refuse_image_token(ids, example.index)
        return ids

    def _refuse_image_token(self, ids: list[int], index: int) -> None:
        if self.vision and (fault := images_fault(np.array(ids), (), self.vision.token)):
            raise ValueError(f"Row {index} {fault}")

    def columns(self, example: Example) -> dict[str, Any]:
        """Return the row that travels with a prompt. Its images are not decoded."""
        row, prompt = example.columns, example.prompt
        names = row if self.keep_columns else [name for name in IMAGE_COLUMNS if name in row and image_blocks(prompt)]
        given = row.get("prompt")
        is_same = isinstance(given, list) and not image_blocks(prompt) and given == prompt
        return {name: row[name] for name in names} | ({"prompt": given if is_same else prompt} if prompt else {})

    def _within_limit(self, ids: Any, images: Images, index: int) -> tuple[Any, Images]:
        if (kept := self.max_length) is None or len(ids) <= kept:
            return ids, images
        if images and images[0].start < len(ids) - kept:
            raise ValueError(
                f"`max_prompt_length={kept}` would cut the images of row {index}, which need the last "
                f"{len(ids) - images[0].start} tokens. Raise it or remove it, or use smaller images."
            )
        if not self.cut:
            warnings.warn(
                f"The prompt of row {index} has {len(ids)} tokens. It and any others over `max_prompt_length` keep "
                f"their last {kept}; the metric `prompts/cut` counts them.",
                stacklevel=2,
            )
        self.cut += 1
        return ids[-kept:], tuple(replace(span, start=span.start - (len(ids) - kept)) for span in images)

    def _require_room(self, length: int, index: int) -> None:
        if self.room is not None and length > self.room:
            raise ValueError(
                f"The prompt of row {index} has at least {length} tokens, but the model's context leaves {self.room} "
                "beside the completion. Lower `max_completion_length`, filter the row out, or set `max_prompt_length` "
                "to keep only the end of long prompts."
            )


def _most_tokens(example: Example) -> int:
    if isinstance(example.prompt, str):
        return len(example.prompt.encode(errors="replace")) + _TEMPLATE_TOKENS
    parts = [*(text for each in example.prompt for text in texts(each)), str(example.options)]
    parts += [str(each.get("tool_calls", "")) + each.get("reasoning_content", "") for each in example.prompt]
    return len("".join(parts).encode(errors="replace")) + 16 * len(example.prompt) + _TEMPLATE_TOKENS


def _warn_of_omission() -> None:
    warnings.warn(
        "The chat template leaves out part of some rows, such as their tools, a reply's reasoning or the text beside a "
        "tool call. `umbel data` shows which rows. Move that text into the messages' content, or use another template.",
        stacklevel=2,
    )
