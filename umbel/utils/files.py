"""Writing files so that a killed process or a full disk never damages the previous contents."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The ways in which Python, torch and safetensors report a write that did not complete.
_FAILED_WRITES = ("No space left", "Disk quota", "File too large", "unexpected pos", "file write failed")


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at `path` with `text` atomically, creating its parent folders if needed."""
    if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"_{path.name}.partial")
    with explaining_full_disk(path):
        try:
            partial.write_text(text, encoding="utf-8")
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn any library's error for a full disk into an `OSError` that says so."""
    try:
        yield
    except Exception as error:
        if not any(words in str(error) for words in _FAILED_WRITES):
            raise
        free = shutil.disk_usage(
            next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
        ).free
        raise OSError(
            f"{path} could not be written, because the disk is full or a quota was reached ({free / 2**30:.1f} GiB "
            "are free now). What was saved earlier is unchanged. Free some space, or write to another disk."
        ) from error
