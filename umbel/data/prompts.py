"""From data set rows to the token ids of their prompts."""

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from umbel.types import Ids, Prompt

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
    """

    tokenizer: PreTrainedTokenizerBase
    room: int | None = None
    max_length: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    keep_columns: bool = True
    cut: int = 0

    def encode(self, row: Any, index: int) -> Prompt:
        ids = self.tokenize(self.prompt_of(row, index), index, row)
        if self.max_length is not None and len(ids) > self.max_length:
            if not self.cut:
                warnings.warn(
                    f"The prompt of row {index} has {len(ids)} tokens. It and any others over `max_prompt_length` keep "
                    f"their last {self.max_length}; the metric `prompts/cut` counts them.",
                    stacklevel=2,
                )
            self.cut += 1
            ids = ids[-self.max_length :]
        self._require_room(len(ids), index)
        return Prompt(ids, dict(row) if self.keep_columns else {"prompt": row["prompt"]}, index)

    def check(self, rows: Iterable[Any]) -> None:
        """Find bad rows before training starts, tokenising only the first and those that might be too long."""
        for index, row in enumerate(rows):
            prompt = self.prompt_of(row, index)
            might_overflow = self.room is not None and len(str(prompt).encode()) + _TEMPLATE_TOKENS > self.room
            if index == 0 or might_overflow or (not isinstance(prompt, str) and _template_columns(row, index)):
                length = len(self.tokenize(prompt, index, row))
                self._require_room(min(length, self.max_length or length), index)

    def prompt_of(self, row: Any, index: int) -> str | list[Any]:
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
        if row.get("image") is not None or row.get("images") or (isinstance(prompt, list) and _has_media(prompt)):
            raise NotImplementedError(f"Row {index} holds an image or other media. Umbel trains on text only.")
        return prompt

    def tokenize(self, prompt: str | list[Any], index: int, row: Mapping[str, Any]) -> Ids:
        ids = encode_text(self.tokenizer, prompt) if isinstance(prompt, str) else self.tokenize_chat(prompt, index, row)
        if not ids:
            raise ValueError(f"The prompt of row {index} is empty once tokenised. Fill it in or filter the row out.")
        return tuple(ids)

    def tokenize_chat(
        self, messages: list[Any], index: int, row: Mapping[str, Any], is_complete: bool = False
    ) -> list[int]:
        """Unless the conversation `is_complete`, the ids lead into the assistant's turn, or on within it."""
        continues = messages[-1]["role"] == "assistant"
        opening = {} if is_complete else {"add_generation_prompt": not continues, "continue_final_message": continues}
        options = {**opening, **self.template_options, **_template_columns(row, index)}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, **options)["input_ids"]
        except Exception as error:
            raise ValueError(
                f"The chat template could not format the prompt of row {index}: {error} "
                "Mend the messages, set `tokenizer.chat_template`, or give prompts as strings."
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


def _template_columns(row: Any, index: int) -> dict[str, Any]:
    """The keywords that a row gives the chat template. Each column may hold JSON, as it must in a table."""

    def column(name: str) -> Any:
        value = row.get(name)
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        try:
            return json.loads(value)
        except ValueError as error:
            raise ValueError(f"The {name!r} column of row {index} is not valid JSON: {error}. Mend it.") from error

    tools, options = column("tools"), column("chat_template_kwargs") or {}
    if not isinstance(options, Mapping):
        raise ValueError(f"The 'chat_template_kwargs' of row {index} are {options!r:.80}. Give a dict.")
    # A column of this name may also be a reward function's own, with names of tools rather than their schemas.
    has_schemas = isinstance(tools, list) and tools and all(isinstance(t, Mapping) or callable(t) for t in tools)
    given = {name: value for name, value in options.items() if value is not None}  # a data set fills gaps with None
    return given | ({"tools": tools} if has_schemas else {})


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(each, Mapping) and "role" in each for each in value)
    )


def _has_media(messages: list[Any]) -> bool:
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return any(isinstance(part, Mapping) and part.get("type", "text") != "text" for part in parts)
