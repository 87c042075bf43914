"""The encoder that all trainers share.

It turns an `Example` into a tokenized prompt, or into samples with loss masks.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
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

# A text has at most one token per byte, and few chat templates add more than this many tokens.
_TEMPLATE_TOKENS = 512
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass
class Encoder:
    """A tokenizer of rows for any trainer. A row that cannot be trained on raises an error that names the row.

    Attributes:
        room: The maximum prompt length that still leaves space for the completion in the model's context.
        max_length: The length to which longer prompts are truncated, keeping their last tokens.
        max_tokens: Tokens of a sample beyond this length need not be produced, because they will be truncated anyway.
        keep_columns: Whether a row's other columns are attached to its prompt.
        cut: The number of prompts that `max_length` has truncated.
        processor: The processor of a vision-language model.
        vision: The model's image support, which is set if rows may have images.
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
        """The chat template, cached by its source and options because both may change between runs."""
        sources = [str(getattr(each, "chat_template", None)) for each in (self.tokenizer, self.processor)]
        if (key := f"{hash(tuple(sources))} {self.template_options}") not in self.templates:
            options = dict(self.template_options)
            self.templates[key] = ChatTemplate(self.tokenizer, self.processor, bool(self.vision), options, self.date)
        return self.templates[key]

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        """Read a row and run every check that needs no tokenization. Only the headers of images are checked.

        Args:
            is_stored: Whether the row comes from a dataset. In an episode's messages, `<image>` is not a placeholder.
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
                f"Row {index} contains the placeholder {IMAGE_MARK}, but has no 'image'. Add that column, name it "
                "with `--image_column`, or remove the placeholder."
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
        """Raise on bad rows before training starts. Only long prompts and the first row of each kind are tokenized."""
        kinds: set[Any] = set()
        for index, row in enumerate(rows):
            self.check_row(row, index, kinds)

    def check_row(self, row: Any, index: int, kinds: set[Any]) -> None:
        """Check one row, and add its kind to the `kinds` that have been tokenized."""
        example = self.read(row, index)
        kind = example.layout, *example.options, frozenset(key for each in example.messages for key in each)
        if example.completions or example.tokens:
            if kind not in kinds:
                copy.copy(self).samples(example)  # the copy keeps these prompts out of the truncation count
        elif kind not in kinds or (self.room is not None and _token_upper_bound(example) > self.room):
            length = len(self.prompt_ids(example, None)[0])
            self._require_room(min(length, self.max_length or length), index)
        kinds.add(kind)

    def encode(self, row: Any, index: int) -> Prompt:
        """Return a row's prompt for sampling. `Prompt.row` holds the normalized prompt, with decoded images."""
        return self.prompt_sample(self.read(row, index)).prompt

    def prompt_sample(self, example: Example) -> Sample:
        """Return the prompt as a sample without a completion, whose `extras` say if the template dropped text."""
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
        """Return the prompt's token ids, its images, and whether the template dropped any text.

        The ids end with the generation prompt, or with a prefilled reply. Encoding may stop once they exceed `room`. If
        `spans` is None, image placeholders are not expanded.
        """
        max_tokens = None if self.max_length else self.room
        if isinstance(example.prompt, str):
            return self._text_prompt(example, max_tokens), (), False
        chat = ChatTokens(self.template, example, spans, max_tokens)
        ids, images = chat.prompt()
        if chat.is_incomplete:
            _warn_of_omission()
        return ids, images, chat.is_incomplete

    def samples(self, example: Example) -> list[Sample]:
        """Return one sample per completion, with its label in `extras`. The caller applies any `LengthLimit`."""
        index, spans, row = example.index, self.image_spans(example.index), self.columns(example)
        samples = []
        for position, completion in enumerate(example.completions or [""]):
            sequences, extras = self._sequences(example, completion, spans)
            trained = [each for each in sequences if len(each.completion)] or sequences[:1]
            if self.max_length is not None:
                limited = (self._within_limit(each.prompt, each.images, index) for each in trained)
                trained = [
                    replace(each, prompt=ids, images=images)
                    for each, (ids, images) in zip(trained, limited, strict=True)
                ]
            samples.append(sample := Sample.from_sequences(Prompt((), row, index), trained))
            sample.extras |= extras | ({LABEL: example.labels[position]} if example.labels else {})
        return samples

    def lengths(self, examples: list[Example]) -> Iterator[int | None]:
        """Yield the token count of each prompt with its one completion, or None if only `samples` can determine it.

        The count is exact for strings. For a conversation it may be off by a token or two, and covers only one
        sequence.
        """
        encoding, whole_texts = self.template.text, list(map(self._whole_text, examples))
        encoded = encoding.encode_each([text for text in whole_texts if text], self.max_tokens)
        for example, text in zip(examples, whole_texts, strict=True):
            if text and example.messages:
                yield len(encoding.with_start(next(encoded)) if self.template.uses_processor else next(encoded))
            elif text:
                yield len(self._with_end(encoding.with_start(next(encoded)), 0, example.index))
            elif example.tokens or example.messages:
                yield None
            else:
                yield len(self._string_ids(example, str(example.completions[0]), self.max_tokens)[0])

    def row_samples(self, row: Any, index: int) -> list[Sample]:
        return self.samples(self.read(row, index))

    def transcript_ids(self, messages: list[Message], **options: Any) -> list[int]:
        """Return the token ids of a finished conversation, as input for a reward model."""
        template, messages = self.template, read_messages(listed_messages(messages) or [], 0)
        return template.text.encode(template.render(template.prepared(messages), **options), None)

    def text_ids(self, text: str, max_tokens: int | None = None) -> list[int]:
        """Return the token ids of a plain text, with the tokenizer's BOS token prepended unless it is already there."""
        encoding = self.template.text
        return encoding.with_start(encoding.encode(text, None, max_tokens))

    def _whole_text(self, example: Example) -> str | None:
        """Return the one text whose tokens give a row's length, or None if the row is not that simple."""
        if example.tokens or image_blocks(messages := example.messages):
            return None
        if not messages:
            return None if example.prompt else str(example.completions[0])
        is_plain = len(messages) > 2 - (messages[0]["role"] == "user") and not any(MASKED in each for each in messages)
        is_plain = is_plain and not any(
            first["role"] == second["role"] == "assistant" for first, second in pairwise(messages)
        )
        return ChatTokens(self.template, example, None, self.max_tokens).last_text() if is_plain else None

    def _sequences(
        self, example: Example, completion: Content, spans: ImageSpans
    ) -> tuple[list[Sequence], dict[str, Any]]:
        if example.tokens:
            return [each for ids, mask in example.tokens for each in as_sequences(ids, mask)], {}
        max_tokens, trains_prompt = None if self.max_length else self.max_tokens, self.reader.completion_only is False
        if not isinstance(completion, str):
            chat = ChatTokens(self.template, example, spans, max_tokens)
            sequences = chat.sequences(completion, trains_prompt)
            if chat.is_incomplete:
                _warn_of_omission()
            is_late = chat.first_reply is not None and chat.first_reply > len(sequences[0].prompt)
            return sequences, ({INCOMPLETE: True} if chat.is_incomplete else {}) | (
                {FIRST_REPLY: chat.first_reply} if is_late else {}
            )
        ids, start = self._string_ids(example, completion, max_tokens)
        mask = np.arange(len(ids)) >= (0 if trains_prompt else start)
        return as_sequences(np.array(ids, dtype=np.int32), mask), {FIRST_REPLY: start} if trains_prompt else {}

    def _string_ids(self, example: Example, completion: str, max_tokens: int | None) -> tuple[list[int], int]:
        """Return the joined ids of the prompt, completion and EOS token, and the completion's start position."""
        if example.prompt:
            prompt = self._text_prompt(example, max_tokens)
            ids = prompt + self.template.text.encode(completion, prompt[-1], max_tokens)
        else:
            prompt, ids = [], self.text_ids(completion, max_tokens)
        return self._with_end(ids, len(prompt), example.index), len(prompt)

    def _with_end(self, ids: list[int], start: int, index: int) -> list[int]:
        """Check a text's ids, and append the EOS token unless the completion at `start` already ends with it."""
        if (end := self.tokenizer.eos_token_id) is not None and ids[start:][-1:] != [end]:
            ids.append(end)
        self._refuse_image_token(ids, index)
        return ids

    def _text_prompt(self, example: Example, max_tokens: int | None) -> list[int]:
        if not (ids := self.text_ids(str(example.prompt), max_tokens)):
            raise ValueError(
                f"The prompt of row {example.index} is empty once tokenized. Fill it in or filter the row out."
            )
        self._refuse_image_token(ids, example.index)
        return ids

    def _refuse_image_token(self, ids: list[int], index: int) -> None:
        if self.vision and (fault := images_fault(np.array(ids), (), self.vision.token)):
            raise ValueError(f"Row {index} {fault}")

    def columns(self, example: Example) -> dict[str, Any]:
        """Return the columns to attach to the prompt, without decoding their images."""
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
                f"`max_prompt_length={kept}` would truncate the images of row {index}, which need the last "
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
                "after reserving space for the completion. Lower `max_completion_length`, filter the row out, or set "
                "`max_prompt_length` to keep only the end of long prompts."
            )


def _token_upper_bound(example: Example) -> int:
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
