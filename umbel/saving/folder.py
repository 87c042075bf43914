"""Replacing the model in a folder that may also hold checkpoints, logs and the user's own files.

The new files are written to a staging folder first. Writing `plan.json` there commits them. After that, the swap is
only a series of renames, which the next save completes if the process was killed. The old config is removed first and
the new one is moved in last, so the folder never loads as a mixture of two models.
"""

import filecmp
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from umbel.modeling.own_heads import HEADS_FILE
from umbel.report.record import RECORD_FILE
from umbel.utils.files import explaining_full_disk, flush_to_disk, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Names that begin with an underscore are never uploaded.
EARLIER_FOLDER, STAGING_FOLDER, LISTING_FILE = "_earlier", "_saving", "_model_files.json"
CARD_FILE, ARGS_FILE = "README.md", "training_args.bin"

_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "pytorch_model*.bin*", "adapter_model.*")
_BESIDE_WEIGHTS = (
    *(*_CONFIGS, "generation_config.json", "*processor_config.json", HEADS_FILE, RECORD_FILE, ARGS_FILE),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
)


@contextmanager
def replacing_model(folder: Path, writer: str | None) -> Iterator[Path]:
    """Yield an empty folder to write a model to, and move its files into `folder` afterwards.

    Args:
        writer: An identifier of the caller, whose own earlier files are overwritten. Any other model or conflicting
            file is moved to `_earlier`. None means that the caller owns the whole folder.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, so a model cannot be saved in it. Name a folder.")
    finish_replacing(folder)
    staging, existed = folder / STAGING_FOLDER, folder.exists()
    try:
        with explaining_full_disk(folder):
            (new := staging / "new").mkdir(parents=True)
            yield new
            plan = _plan(folder, new, writer)
            for name in _files(new):
                flush_to_disk(new / name)
        write_atomically(staging / "plan.json", json.dumps(plan))
    finally:
        finish_replacing(folder)
        if not existed and folder.exists() and not any(folder.iterdir()):
            folder.rmdir()


def finish_replacing(folder: Path) -> None:
    """Complete a committed swap, or discard the staged files of an uncommitted one."""
    staging = folder / STAGING_FOLDER
    new, old = staging / "new", staging / "old"
    if (staging / "plan.json").exists():
        plan = json.loads((staging / "plan.json").read_bytes())
        for name in sorted(plan["old"], key=lambda name: name not in _CONFIGS) if new.exists() else ():
            if (folder / name).exists() and not (old / name).exists():
                _move(folder / name, old / name)
        for name in sorted(_files(new), key=lambda name: name in _CONFIGS):
            _move(new / name, folder / name)
        shutil.rmtree(new, ignore_errors=True)
        if plan["keep_in"] and old.exists():
            _move(old, place := folder / EARLIER_FOLDER / plan["keep_in"])
            logger.warning("%s held an earlier model or files with the same names. They are now in %s.", folder, place)
        (staging / "plan.json").unlink()
    shutil.rmtree(staging, ignore_errors=True)


def set_aside(new: Path, folder: Path) -> Path:
    """Move a staged model that must not replace the one in `folder` to a subfolder, and return that subfolder."""
    _move(new, place := folder / f"_unverified-{datetime.now():%Y%m%d-%H%M%S-%f}")
    return place


def has_users_card(folder: Path) -> bool:
    """Return whether the user wrote or edited the README. In a folder without a file listing, the text decides."""
    if not (card := folder / CARD_FILE).is_file():
        return False
    if not (folder / LISTING_FILE).exists():
        return b"trained with Umbel" not in card.read_bytes()
    return bool(_listing(folder)["files"].get(CARD_FILE) != _stamp(card))


def replace_card(folder: Path, text: str, writer: str) -> None:
    """Write only the model card. A README that the user wrote or edited is left unchanged."""
    card, listing = folder / CARD_FILE, _listing(folder)
    if not has_users_card(folder):
        write_atomically(card, text)
        listing["files"][CARD_FILE] = _stamp(card)
        listing |= {"format_version": FORMAT_VERSION, "writer": listing["writer"] or writer}
        write_atomically(folder / LISTING_FILE, json.dumps(listing))


def model_files(folder: Path) -> list[str]:
    """Return the names of the files that the last save wrote to `folder`."""
    return [name for name in _listing(folder)["files"] if (folder / name).exists()]


def holds_model(folder: Path) -> bool:
    return bool(_matching(folder, _WEIGHTS) or set(model_files(folder)) - {CARD_FILE})


def _plan(folder: Path, new: Path, writer: str | None) -> dict[str, Any]:
    listing = _listing(folder)
    if has_users_card(folder):
        (new / CARD_FILE).unlink(missing_ok=True)
        listing["files"].pop(CARD_FILE, None)
    files = {name: _stamp(new / name) for name in _files(new)}
    old = {name for name in (*files, *listing["files"]) if (folder / name).exists()}
    old |= _matching(folder, _WEIGHTS + _BESIDE_WEIGHTS) if holds_model(folder) else set()

    def is_expendable(name: str) -> bool:
        is_untouched = listing["files"].get(name) == _stamp(folder / name)
        if name == RECORD_FILE or (is_untouched and (listing["writer"] == writer or name in (CARD_FILE, ARGS_FILE))):
            return True
        return name in files and filecmp.cmp(folder / name, new / name, shallow=False)

    keeps_old = writer is not None and not all(map(is_expendable, old))
    keep_in = f"model-{datetime.now():%Y%m%d-%H%M%S-%f}" if keeps_old else None
    (new / LISTING_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "writer": writer, "files": files}))
    return {"old": [*sorted(old), *[LISTING_FILE] * (folder / LISTING_FILE).exists()], "keep_in": keep_in}


def _listing(folder: Path) -> dict[str, Any]:
    path = folder / LISTING_FILE
    listing = json.loads(path.read_bytes()) if path.exists() else {"writer": None, "files": {}}
    inside = {name for name in listing["files"] if not Path(name).is_absolute() and ".." not in Path(name).parts}
    return listing | {"files": {name: stamp for name, stamp in listing["files"].items() if name in inside}}


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[str]:
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
