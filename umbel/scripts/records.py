"""Finding the run record of a model that a command is given by name."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from umbel.report.record import RECORD_FILE, read_record_file


def find_record(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Return the record in a folder or in a repository on the Hub, or None if there is none."""
    try:
        path = cached_file(name, RECORD_FILE, revision=revision)
    except (OSError, ValueError):
        return None
    return read_record_file(Path(path)) if path else None
