"""Finding and decoding the images of a row."""

import copy
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
from PIL import Image, ImageOps

from umbel.data.cells import is_blank
from umbel.transcript import Message

IMAGE_COLUMNS = ("image", "images")
# The columns that may hold messages, and so image blocks.
MESSAGE_COLUMNS = ("prompt", "completion", "messages", "conversations", "conversation", "chosen", "rejected")
MOST_PIXELS = 64_000_000
IMAGE_MARK = "<image>"  # the image placeholder in LLaVA, LlamaFactory and verl datasets
_WRITTEN_BLOCK = re.compile(r"""["']type["']: ?["'](input_)?image""")


def has_images(row: Any) -> bool:
    if not isinstance(row, Mapping):
        return False
    cells = [cell for name in MESSAGE_COLUMNS if (cell := row.get(name)) is not None]
    cells += [request.get("messages")] if isinstance(request := row.get("input"), Mapping) else []  # OpenAI's pairs
    kinds = {block.get("type") for cell in cells for block in blocks(cell)}
    is_written = any(isinstance(cell, str) and cell[:1] == "[" and _WRITTEN_BLOCK.search(cell) for cell in cells)
    return bool(column_images(row) or kinds & {"image", "image_url", "input_image"}) or is_written


def column_images(row: Mapping[str, Any]) -> list[Any]:
    """Return the images in the row's image columns, skipping the empty cells of text-only rows."""
    cells = (row.get(name) for name in IMAGE_COLUMNS)
    values = (value for cell in cells for value in (cell if isinstance(cell, list | tuple | np.ndarray) else [cell]))
    return [value for value in values if not is_blank(value)]


def blocks(messages: Any) -> Iterator[Any]:
    """Yield the content blocks of the messages whose content is a list."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            yield from (block for block in message["content"] if isinstance(block, Mapping))


def as_blocks(messages: list[Any]) -> list[Message]:
    """Return a copy of the messages with their content as blocks, which a processor's chat template expects.

    Keys whose value is None are dropped, because `datasets` adds them to give all blocks the same keys.
    """

    def content(message: Message) -> Any:
        if isinstance(value := message.get("content"), list):
            return [{key: part for key, part in block.items() if part is not None} for block in value]
        if value == "" and message.get("tool_calls"):  # templates test whether a tool call comes with any text
            return []
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    return [{**message, "content": content(message)} for message in messages]


def with_images(messages: list[Any], images: list[Any], index: int | None) -> list[Message]:
    """Return a copy of the messages in which each image block holds its image.

    The images fill the empty image blocks. If there are none, they replace the `<image>` placeholders, or else go
    before the text of the first user message.
    """
    filled = as_blocks(messages)
    for block in image_blocks(filled):
        for key in block.keys() & {"path", "url"}:
            block.setdefault("image", block.pop(key))
    if images and all("image" in block for block in image_blocks(filled)):
        for message in (each for each in filled if each["role"] != "assistant"):
            message["content"] = [part for block in message["content"] for part in _split_at_marks(block)]
    empty = [block for block in image_blocks(filled) if "image" not in block]
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    if not empty and first is not None and isinstance(messages[first].get("content"), str):
        filled[first]["content"][:0] = empty = [{"type": "image"} for _ in images]
    if len(empty) != len(images):
        row = "The row" if index is None else f"Row {index}"
        raise ValueError(
            f"{row} has {len(images)} images, and its prompt has {len(empty)} places for them. Give one "
            "{'type': 'image'} block or one <image> mark for each, or give the user's message as a string without any."
        )
    for block, image in zip(empty, images, strict=True):
        block["image"] = image
    return filled


def _split_at_marks(block: Message) -> Iterator[Message]:
    if block["type"] != "text" or IMAGE_MARK not in block["text"]:
        yield block
        return
    for position, text in enumerate(block["text"].split(IMAGE_MARK)):
        yield from [{"type": "image"}] * bool(position) + [{"type": "text", "text": text}] * bool(text)


def image_blocks(messages: Any) -> list[Message]:
    return [block for block in blocks(messages) if block.get("type") == "image"]


@contextmanager
def opened(value: Any, index: int, max_pixels: int) -> Iterator[Image.Image]:
    """Open an image lazily, reading only its header. Any error, including one in the block, names the row."""
    source: Any = (value.get("bytes") or value.get("path")) if isinstance(value, Mapping) else value
    is_path = isinstance(source, str | os.PathLike)
    name = f"The image {os.fspath(source)!r:.200} of row {index}" if is_path else f"An image of row {index}"
    if not is_path and not isinstance(source, bytes | Image.Image):
        raise TypeError(f"{name} is {value!r:.80}. Give a PIL image, the path of a file, or its bytes.")
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise ValueError(f"{name} is a URL, and Umbel fetches nothing. Save it as a file, and give the path.")
    too_large = f"`max_image_pixels` allows {max_pixels:,}. Scale the image down, or raise that."
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source if is_path else io.BytesIO(source))
        try:
            if fits := 0 < image.width * image.height <= max_pixels:
                yield image
        finally:
            if image is not source:
                image.close()
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{name} is missing. Give its path from {os.getcwd()}, or in full.") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} has more pixels than Pillow opens. Scale the image down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{name} cannot be read: {error}. Save it again as PNG or JPEG, or drop the row.") from error
    if not fits:
        raise ValueError(f"{name} has {image.width} × {image.height} pixels, and {too_large}")


def read_image(value: Any, index: int, max_pixels: int) -> Image.Image:
    """Decode an image to RGB as a viewer would show it, with EXIF rotation applied and transparency on white."""
    with opened(value, index, max_pixels) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these modes
            values = np.nan_to_num(np.asarray(image, dtype=np.float64)).clip(0)
            scales = [65535] if "16" in image.mode else [1, 255, 65535] if image.mode == "F" else [255, 65535]
            white = next((scale for scale in scales if values.max() <= scale), values.max())
            image = Image.fromarray((values * (256 / (white + (white > 1)))).clip(0, 255).astype(np.uint8))
        image = image.convert({"La": "LA", "RGBa": "RGBA"}[image.mode]) if image.mode in ("La", "RGBa") else image
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def decoded_row(row: Mapping[str, Any], read: Callable[[Any], Image.Image]) -> dict[str, Any]:
    """Return the row with decoded images, for hooks and reward functions. The prompt's blocks change in place."""
    for block in image_blocks(row["prompt"]):
        block["image"] = read(block["image"])

    def decoded(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(decoded, cell))
        return read(cell) if isinstance(cell, Mapping | bytes) else cell  # a path stays a string

    return {name: decoded(cell) if name in IMAGE_COLUMNS else cell for name, cell in row.items()}


def undecoded(dataset: Any) -> Any:
    """Turn off a dataset's automatic image decoding, so that sizes can be checked first and errors can name the row."""
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset) or not dataset.features:
        return dataset
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom":  # its transform expects images
        return dataset
    for name in dataset.features.keys() & {*MESSAGE_COLUMNS, *IMAGE_COLUMNS}:
        if (feature := _without_decoding(dataset.features[name])) == dataset.features[name]:
            continue
        if isinstance(dataset, datasets.IterableDataset):
            dataset = dataset.cast_column(name, feature)
        else:  # a cast would rewrite all the images, whereas a copy shares them
            dataset = copy.deepcopy(dataset)
            dataset.info.features = datasets.Features({**dataset.features, name: feature})
    return dataset


def _without_decoding(feature: Any) -> Any:
    if isinstance(feature, dict):
        return {name: _without_decoding(part) for name, part in feature.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return replace(feature, feature=_without_decoding(feature.feature))
    return replace(feature, decode=False) if isinstance(feature, datasets.Image) else feature
