"""From data set rows to the token ids of their prompts."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from umbel.data.chat import chat_ids, chat_text, opening, template_columns
from umbel.data.images import (
    IMAGE_COLUMNS,
    MOST_PIXELS,
    blocks,
    column_images,
    decoded_row,
    has_images,
    image_blocks,
    opened,
    with_images,
)
from umbel.modeling.vision import Vision, images_fault, templated_ids
from umbel.types import Ids, Images, ImageSpan, Prompt

# No tokenizer makes more tokens than a text has bytes, and few chat templates add more than this.
_TEMPLATE_TOKENS = 512


@dataclass
class PromptEncoder:
    """Tokenises prompts and refuses those that cannot be trained on, naming the row.

    Attributes:
        room: The most tokens that a prompt may have and still leave its completion space in the context.
        max_length: A longer prompt keeps only its last tokens.
        keep_columns: Whether a row's other columns travel with its prompt.
        cut: How many prompts `max_length` has shortened.
        processor: Of a model that reads images.
        vision: Set if rows may have images.
    """

    tokenizer: PreTrainedTokenizerBase
    room: int | None = None
    max_length: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    keep_columns: bool = True
    cut: int = 0
    processor: Any = None
    vision: Vision | None = None
    max_image_pixels: int = MOST_PIXELS

    def encode(self, row: Any, index: int, ids: Ids | None = None) -> Prompt:
        """`ids` stand in for what `tokenize` makes of the prompt."""
        prompt, images = self.prompt_of(row, index), Images()
        ids = ids or self.tokenize(prompt, index, row)
        if has_images(row):
            row = decoded_row(row, prompt, index, self.max_image_pixels)
            span = self._span(row, index)
            ids, images = (*ids[: span.start], *span.ids.tolist(), *ids[span.start + len(span.placeholders) :]), (span,)
        if self.vision and (fault := images_fault(np.array(ids), images, self.vision.token)):
            raise ValueError(f"The prompt of row {index} {fault}")
        if self.max_length is not None and len(ids) > self.max_length:
            images = _moved(images, len(ids), self.max_length, index)
            if not self.cut:
                warnings.warn(
                    f"The prompt of row {index} has {len(ids)} tokens. It and any others over `max_prompt_length` keep "
                    f"their last {self.max_length}; the metric `prompts/cut` counts them.",
                    stacklevel=2,
                )
            self.cut += 1
            ids = ids[-self.max_length :]
        self._require_room(len(ids), index)
        names = row if self.keep_columns else ["prompt", *(name for name in IMAGE_COLUMNS if images and name in row)]
        return Prompt(ids, {name: row[name] for name in names}, index, images=images)

    def check(self, rows: Iterable[Any]) -> None:
        """Find bad rows before training starts, tokenising only the first and those that might be too long."""
        for index, row in enumerate(rows):
            prompt = self.prompt_of(row, index)
            might_overflow = self.room is not None and len(str(prompt).encode()) + _TEMPLATE_TOKENS > self.room
            if index == 0 or might_overflow or (not isinstance(prompt, str) and template_columns(row, index)):
                length = len(self.tokenize(prompt, index, row))
                self._require_room(min(length, self.max_length or length), index)

    def prompt_of(self, row: Any, index: int) -> str | list[Any]:
        """Any images stand in its blocks. They are checked, but not decoded."""
        if not isinstance(row, Mapping):
            raise TypeError(f"Row {index} is a {type(row).__name__}. Each row must be a dict with a 'prompt' key.")
        if "prompt" not in row:
            raise ValueError(
                f"Row {index} has no 'prompt' column, only {list(row)}. Rename the column that holds the prompts, "
                "for example with `dataset.rename_column('question', 'prompt')`."
            )
        prompt = row["prompt"]
        if prompt is None or (isinstance(prompt, str | list) and not prompt):
            raise ValueError(f"The prompt of row {index} is empty. Fill it in or filter the row out.")
        if not isinstance(prompt, str) and not is_conversation(prompt):
            raise TypeError(
                f"The prompt of row {index} is {prompt!r:.80}. It must be a string, or a list of messages such as "
                "[{'role': 'user', 'content': '…'}]."
            )
        if others := {block.get("type") or "text" for block in blocks(prompt)} - {"text", "image"}:
            raise NotImplementedError(f"Row {index} has a block of type {others.pop()!r}. Umbel takes text and images.")
        return self._with_images(prompt, row, index) if has_images(row) else prompt

    def tokenize(self, prompt: str | list[Any], index: int, row: Mapping[str, Any]) -> Ids:
        ids = encode_text(self.tokenizer, prompt) if isinstance(prompt, str) else self.tokenize_chat(prompt, index, row)
        if not ids:
            raise ValueError(f"The prompt of row {index} is empty once tokenised. Fill it in or filter the row out.")
        return tuple(ids)

    def tokenize_chat(
        self, messages: list[Any], index: int, row: Mapping[str, Any], is_complete: bool = False
    ) -> list[int]:
        """Unless the conversation `is_complete`, the ids lead into the assistant's turn, or on within it."""
        options = self._options(messages, row, index, is_complete)
        if self.vision:
            return templated_ids(self.tokenizer, chat_text(self.processor, messages, index, options))
        return chat_ids(self.tokenizer, self.processor, messages, index, options)

    def _options(self, messages: Any, row: Any, index: int, is_complete: bool = False) -> dict[str, Any]:
        return {**({} if is_complete else opening(messages)), **self.template_options, **template_columns(row, index)}

    def _with_images(self, prompt: Any, row: Mapping[str, Any], index: int) -> list[Any]:
        if self.vision is None:
            raise NotImplementedError(
                f"Row {index} holds an image, but this trainer takes text only. Build it from a model that reads "
                "images, with rows that have some. For a stream, pass its processor as `processing_class`."
            )
        if isinstance(prompt, str):
            raise TypeError(
                f"Row {index} has an image, so its prompt must be a list of messages, such as "
                "[{'role': 'user', 'content': '…'}]."
            )
        if all(column_images({name: row.get(name)}) for name in IMAGE_COLUMNS):
            raise ValueError(f"Row {index} has both an 'image' and 'images'. Keep one of those columns.")
        messages = with_images(prompt, column_images(row), index)
        for block in image_blocks(messages):
            with opened(block["image"], index, self.max_image_pixels):
                pass
        return messages

    def _span(self, row: Mapping[str, Any], index: int) -> ImageSpan:
        assert self.vision
        messages = row["prompt"]
        text = chat_text(self.processor, messages, index, self._options(messages, row, index))
        try:
            return self.vision.encode(text, [np.array(block["image"]) for block in image_blocks(messages)])[1]
        except (ValueError, IndexError, StopIteration) as error:
            raise ValueError(
                f"The processor could not read row {index}: {error}. Check the image's size, and that no text has "
                "the token that stands for an image."
            ) from error

    def _require_room(self, length: int, index: int) -> None:
        if self.room is not None and length > self.room:
            raise ValueError(
                f"The prompt of row {index} has {length} tokens, but the model's context leaves {self.room} beside the "
                "completion. Lower `max_completion_length`, filter the row out, or set `max_prompt_length` to keep "
                "only the end of long prompts."
            )


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """With the tokenizer's special tokens, but one BOS only if the text was already templated."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(each, Mapping) and "role" in each for each in value)
    )


def _moved(images: Images, length: int, kept: int, index: int) -> Images:
    """Where they stand in the last `kept` tokens."""
    if any(span.start < length - kept for span in images):
        raise ValueError(
            f"`max_prompt_length={kept}` would cut the images of row {index}, which need the last "
            f"{length - images[0].start} tokens. Raise it or remove it, or use smaller images."
        )
    return tuple(replace(span, start=span.start - (length - kept)) for span in images)
