"""TRL's functions for converting rows and datasets. Umbel's trainers need none of them, since they read any layout."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, get_args

import datasets
import numpy as np
import pyarrow as pa

from umbel.data.images import MESSAGE_COLUMNS, with_images
from umbel.data.messages import is_conversation
from umbel.data.reader import common_length, implicit_prompt_length
from umbel.data.template import opening_options
from umbel.trainers.sft.packing import Piece, Strategy, packed

_SIDES = ("chosen", "rejected")
_STANDARD_COLUMNS = ("messages", "prompt", "completion", *_SIDES)
_LAYOUTS = [{"messages"}, {"prompt"}, {"prompt", "completion"}, {*_SIDES}, {"prompt", *_SIDES}]
_CHATML_KEYS = {"from": "role", "value": "content"}


def is_conversational(example: Mapping[str, Any]) -> bool:
    """Return whether a row's `messages`, `prompt`, `completion`, `chosen` or `rejected` is a list of messages."""
    return any(is_conversation(example.get(name)) for name in _STANDARD_COLUMNS)


def is_conversational_from_value(example: Mapping[str, Any]) -> bool:
    """Return whether a row's `conversations` has ShareGPT messages, whose keys are `from` and `value`."""
    messages = example.get("conversations")
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, Mapping) and first.keys() >= _CHATML_KEYS.keys()


def maybe_convert_to_chatml(example: dict[str, Any]) -> dict[str, Any]:
    """Rename a row's `conversations` to `messages`, and each message's `from` and `value` to `role` and `content`.

    The row is changed in place and returned, so that `dataset.map` drops the old column. Roles keep their names.
    """

    def renamed(message: Any) -> Any:
        is_message = isinstance(message, Mapping)
        return {_CHATML_KEYS.get(key, key): value for key, value in message.items()} if is_message else message

    for name in MESSAGE_COLUMNS:
        if name in example and isinstance(example[name], list):
            example[name] = list(map(renamed, example[name]))
    if "conversations" in example:
        example["messages"] = example.pop("conversations")
    return example


def apply_chat_template(
    example: Mapping[str, Any], processing_class: Any, tools: list[Any] | None = None, **template_kwargs: Any
) -> dict[str, Any]:
    """Render a conversational row as strings, and return only those and its `label`. `messages` becomes `text`.

    A prompt ends with the generation prompt, or continues its last message if that is the assistant's. A completion is
    the rest of the rendered conversation.

    Args:
        processing_class: The tokenizer or processor that has the chat template.
        tools: The tools to describe in the prompt, as JSON schemas or functions.
        template_kwargs: Variables for the template. The row's own `chat_template_kwargs` take precedence.
    """
    names = [name for name in _STANDARD_COLUMNS if name in example]
    if set(names) not in _LAYOUTS:
        layouts = ", ".join(str(sorted(each)) for each in _LAYOUTS)
        raise KeyError(f"The row has the columns {names}. Remove or rename some, so that it has one of {layouts}.")
    if others := [name for name in names if not is_conversation(example[name])]:
        raise TypeError(f"The row's {others[0]!r} is {example[others[0]]!r:.80}. Give a list of messages.")
    options = {"tools": tools, **template_kwargs, **(example.get("chat_template_kwargs") or {}), "tokenize": False}

    def render(messages: list[Any], **more: Any) -> str:
        return processing_class.apply_chat_template(messages, **options | more)

    if "messages" in example:
        return {"text": render(example["messages"])}
    history = example.get("prompt", [])
    result = {name: render(history + example[name]) for name in names if name != "prompt"}
    if history:
        prompt = render(history, **opening_options(history))
        # A generation prompt may open a block, such as <think>, that the finished conversation lacks.
        stop = min((common_length(prompt, text) for text in result.values()), default=len(prompt))
        if stop < len(prompt) and (tag := prompt.rfind("<", 0, stop)) > prompt.rfind(">", 0, stop):
            stop = tag  # Two different tags share their "<", and a split after it would break both tokens.
        result = {"prompt": prompt[:stop]} | {name: text[stop:] for name, text in result.items()}
    return result | ({"label": example["label"]} if "label" in example else {})


def maybe_apply_chat_template(
    example: Mapping[str, Any], processing_class: Any, tools: list[Any] | None = None, **template_kwargs: Any
) -> Mapping[str, Any]:
    """Call `apply_chat_template` if the row is conversational, and otherwise return it unchanged."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def extract_prompt(example: Mapping[str, Any]) -> dict[str, Any]:
    """Split the common start off a row's `chosen` and `rejected`, as `DPOTrainer` does, and return it as `prompt`."""
    chosen, rejected = example["chosen"], example["rejected"]
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise TypeError("The row's 'chosen' and 'rejected' must both be strings, or both be lists of messages.")
    length = implicit_prompt_length(chosen, rejected)
    return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


def maybe_extract_prompt(example: Mapping[str, Any]) -> Mapping[str, Any]:
    """Call `extract_prompt` on a preference pair, unless it has a `prompt` of the same type as its two sides."""
    if not all(name in example for name in _SIDES):
        return example
    has_prompt = "prompt" in example and is_conversation(example["prompt"]) == is_conversation(example["chosen"])
    return example if has_prompt else extract_prompt(example)


def prepare_multimodal_messages(messages: list[Any], images: list[Any] | None = None) -> list[dict[str, Any]]:
    """Return a copy of the messages with all content as blocks, and with the images placed as in docs/images.md."""
    filled = with_images(messages, list(images or ()), None)
    return [{key: each[key] for key in given} for given, each in zip(messages, filled, strict=True)]


def unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    """Turn each preference pair into two rows, each with a `completion` and a `label` that is true if it was chosen.

    In each batch of `dataset.map`, the chosen completions come before the rejected ones.

    Args:
        dataset: A `Dataset`, an `IterableDataset`, or a dict of splits.
        map_kwargs: Keyword arguments for `dataset.map`.
    """
    return dataset.map(_unpaired, **{"batched": True, "remove_columns": list(_SIDES)} | map_kwargs)


def maybe_unpair_preference_dataset(dataset: Any, num_proc: int | None = None, desc: str | None = None) -> Any:
    """Call `unpair_preference_dataset` if the dataset has `chosen` and `rejected`, and otherwise return it."""
    split = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    if not set(_SIDES) <= set(split.column_names or next(iter(split), ())):  # a stream may not know its columns
        return dataset
    is_stream = isinstance(split, datasets.IterableDataset)
    return unpair_preference_dataset(dataset, **{} if is_stream else {"num_proc": num_proc, "desc": desc})


def pack_dataset(dataset: Any, seq_length: int, strategy: str = "bfd", map_kwargs: dict[str, Any] | None = None) -> Any:
    """Pack tokenized rows into rows of at most `seq_length` tokens. Every column must hold one value per token.

    Args:
        dataset: A `Dataset`, an `IterableDataset`, or a dict of splits.
        strategy: As `SFTConfig.packing_strategy`. "bfd" and "bfd_split" add the column `seq_lengths`, with which
            `SFTTrainer` keeps the original rows from attending to each other.
        map_kwargs: Keyword arguments for `dataset.map`. Each of its batches is packed separately.
    """
    if strategy not in get_args(Strategy):
        raise ValueError(f"`strategy` is {strategy!r}. Choose one of {get_args(Strategy)}.")
    if seq_length < 1:
        raise ValueError(f"`seq_length` is {seq_length}. Give a positive number of tokens.")
    if isinstance(dataset, dict):
        splits = {name: pack_dataset(split, seq_length, strategy, map_kwargs) for name, split in dataset.items()}
        return type(dataset)(splits)
    pack = partial(_packed_table, seq_length=seq_length, strategy=strategy)
    options = {"batched": True} | (map_kwargs or {})
    if isinstance(dataset, datasets.IterableDataset):  # In Arrow format, a stream would infer a type for each row.
        return dataset.with_format(None).map(lambda batch: pack(pa.table(dict(batch))).to_pydict(), **options)
    result = dataset.with_format("arrow").map(pack, **options)
    return result.with_format(dataset.format["type"], **dataset.format["format_kwargs"])


def _unpaired(batch: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    count = len(batch["chosen"])
    others = {name: [*batch[name], *batch[name]] for name in batch if name not in _SIDES}
    return others | {"completion": [*batch["chosen"], *batch["rejected"]], "label": [True] * count + [False] * count}


def _packed_table(table: pa.Table, seq_length: int, strategy: str) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    lengths = None
    for name, column in columns.items():
        if not hasattr(column, "value_lengths"):
            raise TypeError(f"The column {name!r} does not hold lists, so it cannot be packed. Remove it first.")
        own = column.value_lengths().fill_null(0).to_pylist()
        if own != (lengths := lengths or own):
            raise ValueError(f"The lists in {name!r} differ in length from those in the first column. Remove it first.")

    # The pieces are ranges of the batch's concatenated tokens, so that one gather packs a whole column.
    starts = np.cumsum([0, *(lengths or ())]).tolist()
    kept = (min(length, seq_length) if strategy == "bfd" else length for length in lengths or ())
    rows = [Piece(row, starts[row], starts[row] + length, True) for row, length in enumerate(kept) if length]
    entries = packed(rows, seq_length, strategy)
    sizes = [[piece.length for piece in entry] for entry in entries]
    order = np.concatenate([np.arange(0), *(np.arange(piece.start, piece.stop) for each in entries for piece in each)])
    offsets = pa.array(np.cumsum([0, *map(sum, sizes)]), pa.int32())
    result = {name: pa.ListArray.from_arrays(offsets, each.flatten().take(order)) for name, each in columns.items()}
    return pa.table(result | ({} if strategy == "wrapped" else {"seq_lengths": pa.array(sizes, pa.list_(pa.int32()))}))
