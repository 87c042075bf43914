"""The run record, a JSON file that describes a run's inputs and settings. docs/saving.md describes its fields."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from umbel.report.jsonl import plain
from umbel.utils.files import write_atomically
from umbel.utils.secrets import mask_known

FORMAT_VERSION = 1
RECORD_FILE = "umbel_run.json"
# The record beside a model always describes that model. A later run in the folder uses this name until it saves.
UNSAVED_RECORD_FILE = "_unsaved_run.json"

_ABSOLUTE = re.compile(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")
_URL = re.compile(r"[a-z][\w+.-]*://")


def read_record(folder: str | Path) -> dict[str, Any] | None:
    """Return the record of the model or the checkpoint in `folder`, or None if it was saved without one."""
    return read_record_file(Path(folder, RECORD_FILE))


def find_record(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Return the record in a folder or in a repository on the Hub, or None if there is none."""
    from transformers.utils import cached_file  # reading a report needs no transformers

    try:
        path = cached_file(name, RECORD_FILE, revision=revision)
    except (OSError, ValueError):
        return None
    return read_record_file(Path(path)) if path else None


def read_latest_record(run: Path) -> dict[str, Any] | None:
    """Return the record of the run that last trained in this `output_dir`, whether or not it has saved a model."""
    return read_record_file(run / UNSAVED_RECORD_FILE) or read_record(run)


def read_record_file(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a run record ({error!r}). Restore the file, or remove it.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this Umbel reads up to {FORMAT_VERSION}. Upgrade Umbel."
        )
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    document = mask_known(plain({"format_version": FORMAT_VERSION, **record}))
    write_atomically(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def public_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record without local paths, URLs, the command, and any text that was taken from the rows."""
    prompt_format = dict(record.get("prompt_format") or {})
    if prompt_format.get("is_from_rows"):
        prompt_format["system_prompt"] = None
    return {**without_paths(mask_known(plain(record))), "command": None, "prompt_format": prompt_format}


def without_paths(value: Any) -> Any:
    """Reduce each local path in a JSON value to its last part, and leave out each URL."""
    if isinstance(value, Mapping):
        return {name: without_paths(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    if _URL.search(value):
        return "[address]"
    call, _, arguments = value.partition("(")  # a reward or a tool may be given with arguments
    if _ABSOLUTE.match(value) or os.path.exists(call.partition(":")[0]) or ".py:" in call:
        return (PureWindowsPath(call).name or call) + "(…)" * bool(arguments)  # this splits at either kind of slash
    return f"{call}(…)" if call.replace(".", "").isidentifier() and "/" in arguments else value
