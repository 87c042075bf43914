"""Finding the image columns of a data file, and resolving the image paths in them."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from umbel.data.columns import Columns, Row, loose
from umbel.data.images import IMAGE_COLUMNS, MESSAGE_COLUMNS, image_blocks

_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|gif|bmp|webp|tiff?|avif|heic|p[bgp]m)\b", re.IGNORECASE)
_ADDRESS = re.compile(r"https?://|data:")
_CONTROL = re.compile(r"[\x00-\x1f]")
_STAYS_TEXT = "The model reads no images, so the column %r is passed on as it is."


def image_columns(rows: Sequence[Mapping[str, Any]], columns: Columns, folders: Collection[Path]) -> dict[str, str]:
    """Map each column that holds images to its standard name. A text column that is called "Image" is skipped."""
    written = list(dict.fromkeys(chain.from_iterable(rows)))
    source = columns.sources.get("image")
    found = {name: "image" for name in written if source and loose(name) == loose(source)}
    if source and not found:
        raise ValueError(f"There is no column {source!r} to take the image from, only {written}.")
    wanted = set(IMAGE_COLUMNS) - set(found.values())
    taken = {loose(name) for name in (*columns.sources.values(), *set(columns.expected) - wanted)}
    for name in written:
        if loose(name) in wanted - taken and any(_is_image(row.get(name), folders) for row in rows):
            if columns.finds_images or name.strip() in wanted:
                found[name] = loose(name)
            else:
                logging.getLogger(__name__).warning(_STAYS_TEXT, name)
    return found


def with_image_names(row: Mapping[str, Any], names: Mapping[str, str]) -> Row:
    """Rename the image columns that `image_columns` found, replacing any other column with the new name."""
    images = {names[name]: cell for name, cell in row.items() if name in names}
    if len(images) < len(row.keys() & names.keys()):
        raise ValueError(f"Two of the columns {list(names)} have names that differ only in case. Rename or remove one.")
    return {
        name: cell for name, cell in row.items() if name not in names and name.strip() not in names.values()
    } | images


def with_full_paths(
    row: Row, names: Collection[str], folders: Collection[Path], prompts: Collection[str] = MESSAGE_COLUMNS
) -> Row:
    """Return the row with absolute image paths in the columns `names` and in the image blocks of `prompts`.

    The blocks are modified in place. Relative paths are resolved against `folders`, which contain the data files.
    """
    for block in (block for name in prompts for block in image_blocks(row.get(name, []))):
        block.update({key: _located(block[key], folders) for key in block.keys() & {"image", "path", "url"}})
    return row | {name: _cell(row[name], name, folders) for name in names if name in row}


def _is_image(cell: Any, folders: Collection[Path]) -> bool:
    if isinstance(cell, str):
        return bool(_SUFFIX.search(cell)) or any(os.path.isfile(folder / cell) for folder in folders)
    if isinstance(cell, Mapping):
        return _is_image(cell.get("bytes") or cell.get("path"), folders)
    if isinstance(cell, list):
        return any(_is_image(each, folders) for each in cell)
    return isinstance(cell, bytes | Image.Image)


def _cell(cell: Any, name: str, folders: Collection[Path]) -> Any:
    if isinstance(cell, str) and re.fullmatch(r"\s*\[.*\]\s*", cell, re.DOTALL):
        cell = _listed(cell)
    if not isinstance(cell, list) and name == "image":
        return _located(cell, folders)
    images = (_located(each, folders) for each in (cell if isinstance(cell, list) else [cell]))
    return [image for image in images if image is not None]


def _listed(cell: str) -> list[Any]:
    for text in (cell, cell.replace("'", '"')):  # pandas writes a list as Python does
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    raise ValueError(f"""{cell!r:.200} is not a JSON list. Write one such as ["images/a.png", "images/b.png"].""")


def _located(image: Any, folders: Collection[Path]) -> Any:
    """Resolve an image's path. Any other value is returned unchanged, for the trainer to read or reject."""
    if isinstance(image, Mapping) and not image.get("bytes") and image.get("path"):
        return {**image, "path": _located(image["path"], folders)}
    if not isinstance(image, str):
        return image
    text = image.strip().strip('"')  # Windows' "Copy as path" adds quotes
    return text if _ADDRESS.match(text) else _full_path(text, folders) if text else None


def _full_path(text: str, folders: Collection[Path]) -> str:
    for spelling in dict.fromkeys([text, text.replace("\\", "/")]):
        paths = {folder / os.path.expanduser(spelling) for folder in folders}
        if len(found := sorted(map(str, filter(os.path.isfile, paths)))) > 1:
            raise ValueError(f"The image {text!r:.200} may be any of {found}. Give its path in full.")
        if found:
            return found[0]
    remedy = f"Give its path from the data file's folder, {min(folders)}, or in full."
    if _CONTROL.search(text):
        remedy = "In JSON, one backslash begins an escape. Write / between folders."
    elif PureWindowsPath(text).drive and os.name != "nt":
        remedy = f"It is on a Windows drive. Copy it here, and give its path from {min(folders)}."
    elif len(_SUFFIX.findall(text)) > 1:
        remedy = """Write several as a JSON list, such as ["a.png", "b.png"]."""
    raise ValueError(f"The image {text!r:.200} is missing. {remedy}")
