"""Thumbnails of a run's images. Each is stored once, under a name that is a hash of its pixels."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from umbel.report.files import COMPLETIONS_FOLDER

if TYPE_CHECKING:  # Importing NumPy starts threads, which the supervisor of a worker process must not have.
    import numpy as np
    from numpy.typing import NDArray

THUMBNAILS_FOLDER = f"{COMPLETIONS_FOLDER}/images"
_SIDE = 256  # pixels
_NAME = re.compile(r"[0-9a-f]{24}\.jpg")
_JPEG = b"\xff\xd8\xff"
_MAX_BYTES = 2**18  # larger than any thumbnail that Umbel writes
_BUDGET = 20_000_000  # characters of thumbnail data per report


def thumbnail_name(pixels: "NDArray[np.uint8]") -> str:
    return hashlib.blake2b(repr(pixels.shape).encode() + pixels.tobytes(), digest_size=12).hexdigest() + ".jpg"


def store_thumbnail(run: Path, name: str, pixels: "NDArray[np.uint8]") -> Path:
    path = run / THUMBNAILS_FOLDER / name
    if not path.exists():
        image, unfinished = Image.fromarray(pixels), path.with_suffix(".part")
        image.thumbnail((_SIDE, _SIDE))
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(unfinished, "JPEG", quality=80, subsampling=0)
        unfinished.replace(path)  # a kill must not leave a partial file, which would never be rewritten
    return path


def page_thumbnails(runs: Sequence[Path], logs: Iterable[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Return, for each run, the thumbnails that `logs` refer to, as a mapping from names to data URLs.

    If they exceed the size budget, the latest steps take priority.
    """
    wanted = [
        (step["step"] / (log["steps"][-1]["step"] or 1), log["run"], name)
        for log in logs
        for step in log["steps"]
        for group in step["groups"]
        for name in _shown_in(group)
    ]
    found: list[dict[str, str]] = [{} for _ in runs]
    room = _BUDGET
    for _, run, name in sorted(wanted, reverse=True):
        if name not in found[run] and (url := _data_url(runs[run], name)):
            if (room := room - len(url)) < 0:
                break
            found[run][name] = url
    return found


def _shown_in(group: Mapping[str, Any]) -> list[str]:
    transcripts = [one["transcript"] for one in group["completions"] if one["transcript"]]
    messages = [message for transcript in transcripts for message in transcript["messages"]]
    return [name for part in (group, *messages) for name in part["images"]]


def _data_url(run: Path, name: str) -> str | None:
    """Return a thumbnail as a data URL, or None if it is not valid.

    A run may come from anyone, so neither a name in its log nor a symlink may put another file on the page.
    """
    if not _NAME.fullmatch(name):
        return None
    with suppress(OSError, RuntimeError):  # before Python 3.13, a symlink loop raises RuntimeError
        path = (run / THUMBNAILS_FOLDER / name).resolve()
        is_ours = path.is_relative_to(run.resolve()) and path.is_file() and path.stat().st_size <= _MAX_BYTES
        if is_ours and (content := path.read_bytes()).startswith(_JPEG):
            return "data:image/jpeg;base64," + base64.b64encode(content).decode()
    return None
