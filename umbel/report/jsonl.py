"""Append-only JSON Lines files that accept any value, and stay readable if the process is killed."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from umbel.report.text import visible
from umbel.utils.secrets import mask_known

_MAX_BYTES = 32


def plain(value: Any) -> Any:
    """Convert a value to strict JSON. NaN and infinity become None, and unsupported types become strings."""
    if hasattr(value, "tolist"):  # tensors, arrays and their scalars
        value = value.tolist()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Image.Image):
        return "[image]"
    if isinstance(value, bytes | bytearray) and len(value) > _MAX_BYTES:
        return f"[{len(value):,} bytes]"
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value).encode(errors="backslashreplace").decode()  # UTF-8 cannot hold a lone surrogate


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    # `visible` writes JSON's own escapes, so the values are unchanged and the file is safe to `cat`.
    text = "".join(visible(json.dumps(record, ensure_ascii=False)) + "\n" for record in mask_known(plain([*records])))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill left the last line incomplete, so start a new line
                text = "\n" + text
        file.write(text.encode())


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the object on each complete line. A missing file yields nothing."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                yield record
