"""Telling a whole checkpoint from one that a kill, a full disk or a deletion has cut short."""

import json
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from umbel.report.record import RECORD_FILE
from umbel.saving.folder import CARD_FILE, LISTING_FILE
from umbel.utils.files import flush_to_disk

MANIFEST_FILE = "umbel_manifest.json"
FORMAT_VERSION = 1

_REWRITTEN = (MANIFEST_FILE, TRAINER_STATE_NAME, CARD_FILE, LISTING_FILE, RECORD_FILE)


def unseal(folder: Path) -> None:
    """Before saving into `folder`: an earlier run's files would vouch for a partial save."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (MANIFEST_FILE, TRAINER_STATE_NAME):
        (folder / name).unlink(missing_ok=True)


def seal(folder: Path) -> None:
    """Once every rank has written its part: force the files to disk, and list them. Trainer's own state comes last."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in _REWRITTEN]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    (folder / MANIFEST_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": sizes}, indent=1))
    for path in (*files, folder / MANIFEST_FILE):
        flush_to_disk(path)


def require_whole(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint {folder}. Pass True to resume from the last one.")
    if fault := fault_of(folder):
        raise ValueError(
            f"{folder} cannot be resumed, because {fault}. It was cut short, saved with `save_only_model`, or not "
            "saved by Umbel. Pass True to resume from the last whole checkpoint, or pass the folder as `model` and "
            "train afresh."
        )


def fault_of(folder: Path) -> str | None:
    """Why it cannot be resumed, if it cannot."""
    documents = {}
    for name in (TRAINER_STATE_NAME, MANIFEST_FILE):
        try:
            documents[name] = json.loads((folder / name).read_bytes())
        except (OSError, ValueError):
            return f"its {name} cannot be read"
    if (version := documents[MANIFEST_FILE]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this Umbel reads up to {FORMAT_VERSION}. Upgrade Umbel."
        )
    for name, size in documents[MANIFEST_FILE]["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"its {name} is missing or has changed in size"
    return None
