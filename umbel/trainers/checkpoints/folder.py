"""Managing the checkpoints in a run's output folder, some of which may be incomplete or belong to an earlier run."""

import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from umbel.report.record import RECORD_FILE
from umbel.saving.folder import CARD_FILE, EARLIER_FOLDER, LISTING_FILE, holds_model
from umbel.utils.files import flush_to_disk, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# The leading underscore keeps these files from being pushed to the Hub.
LOCK_FILE, OTHERS_FILE = "_lock", "_other_runs.json"
MANIFEST_FILE = "umbel_manifest.json"
MANIFEST_VERSION = 1

_REWRITTEN = (MANIFEST_FILE, TRAINER_STATE_NAME, CARD_FILE, LISTING_FILE, RECORD_FILE)


class RunFolder:
    """A run's `output_dir`. It tracks which of the checkpoints there belong to this run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other runs. The operating system releases the lock even if the process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise FileExistsError(
                f"Another run is training in {self.path}. Give this one an `output_dir` of its own."
            ) from error
        except (NotImplementedError, OSError) as error:
            logger.warning("%s cannot be locked (%s). Make sure that no other run uses it.", self.path, error)
        try:
            yield
        finally:
            lock.release()

    @property
    def is_unsaved(self) -> bool:
        """Whether no run has finished a save here, for example because it was stopped before its first checkpoint."""
        return not holds_model(self.path) and not any((each / TRAINER_STATE_NAME).exists() for each in self._all())

    def checkpoints(self) -> list[Path]:
        """Return this run's checkpoints in step order, including any that are incomplete."""
        others = self._others()
        return [folder for folder in self._all() if folder.name not in others]

    def last_whole_checkpoint(self) -> Path:
        for folder in reversed(self.checkpoints()):
            if not (fault := fault_of(folder)):
                return folder
            logger.warning("Skipping %s, because %s.", folder, fault)
        others = f" Those of an earlier run are {self._others()}; name one to resume it." if self._others() else ""
        raise ValueError(
            f"{self.path} holds no checkpoint that can be resumed. Leave the option out to start afresh.{others}"
        )

    def begin(self, resumed: Path | None) -> None:
        """Record which existing checkpoints belong to other runs.

        This run owns `resumed`, the checkpoints that led to it, and those that it saves.
        """
        own, kept = self.checkpoints(), []
        for folder in self._all() if resumed else ():
            if resumed and folder.samefile(resumed):
                index = own.index(folder) if folder in own else None
                kept = [folder] if index is None else own[: index + 1] + list(filter(fault_of, own[index + 1 :]))
        others = [folder.name for folder in self._all() if folder not in kept]
        if others and not resumed:
            warnings.warn(
                f"{self.path} holds checkpoints of an earlier run, and this run starts afresh. They are kept: one "
                f"whose name is needed moves to {EARLIER_FOLDER}. To go on with that run, pass one as "
                "`resume_from_checkpoint`.",
                stacklevel=2,
            )
        self._write_others(others)

    def make_room(self, checkpoint: Path) -> None:
        """If another run's checkpoint has this name, move it to the folder for earlier saves."""
        if checkpoint.name not in (others := self._others(existing=False)):
            return
        if checkpoint.exists():
            (self.path / EARLIER_FOLDER).mkdir(exist_ok=True)
            destination = tempfile.mkdtemp(prefix=f"{checkpoint.name}-", dir=self.path / EARLIER_FOLDER)
            checkpoint.rename(Path(destination, checkpoint.name))
        self._write_others([name for name in others if name != checkpoint.name])

    def prune(self, limit: int | None, *needed: str | Path | None) -> None:
        """Delete this run's checkpoints until `limit` are left, first the broken ones and then the oldest.

        The `needed` checkpoints are never deleted.
        """
        own, names = self.checkpoints(), {Path(each).name for each in needed if each}
        spare = sorted((folder for folder in own if folder.name not in names), key=lambda each: not fault_of(each))
        for folder in spare[: max(len(own) - limit, 0)] if limit and limit > 0 else ():
            shutil.rmtree(folder, ignore_errors=True)

    def _all(self) -> list[Path]:
        steps = {folder: folder.name.rpartition("-")[2] for folder in self.path.glob(f"{PREFIX_CHECKPOINT_DIR}-*/")}
        return sorted((folder for folder in steps if steps[folder].isdecimal()), key=lambda each: int(steps[each]))

    def _others(self, existing: bool = True) -> list[str]:
        path = self.path / OTHERS_FILE
        names = json.loads(path.read_bytes())["checkpoints"] if path.exists() else []
        return [name for name in names if not existing or (self.path / name).exists()]

    def _write_others(self, names: list[str]) -> None:
        if not names:
            (self.path / OTHERS_FILE).unlink(missing_ok=True)
            return
        write_atomically(self.path / OTHERS_FILE, json.dumps({"format_version": FORMAT_VERSION, "checkpoints": names}))


def unseal(folder: Path) -> None:
    """Remove the files that mark `folder` as complete, so that an interrupted save cannot pass for a finished one."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (MANIFEST_FILE, TRAINER_STATE_NAME):
        (folder / name).unlink(missing_ok=True)


def seal(folder: Path) -> None:
    """Write the manifest and flush the files to disk, once every rank has written its part.

    Trainer writes its own state file afterwards.
    """
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in _REWRITTEN]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    (folder / MANIFEST_FILE).write_text(json.dumps({"format_version": MANIFEST_VERSION, "files": sizes}, indent=1))
    for path in (*files, folder / MANIFEST_FILE):
        flush_to_disk(path)


def require_whole(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint {folder}. Pass True to resume from the last one.")
    if fault := fault_of(folder):
        raise ValueError(
            f"{folder} cannot be resumed, because {fault}. It is incomplete, was saved with `save_only_model`, or was "
            "not saved by Umbel. Pass True to resume from the last complete checkpoint, or pass the folder as "
            "`model` and train afresh."
        )


def fault_of(folder: Path) -> str | None:
    """Return the reason why a checkpoint cannot be resumed, or None if it can."""
    documents = {}
    for name in (TRAINER_STATE_NAME, MANIFEST_FILE):
        try:
            documents[name] = json.loads((folder / name).read_bytes())
        except (OSError, ValueError):
            return f"its {name} cannot be read"
    if (version := documents[MANIFEST_FILE]["format_version"]) > MANIFEST_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this Umbel reads up to {MANIFEST_VERSION}. Upgrade Umbel."
        )
    for name, size in documents[MANIFEST_FILE]["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"its {name} is missing or has changed in size"
    return None
