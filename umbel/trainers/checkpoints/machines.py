"""Keeping the same checkpoints on machines that do not share their `output_dir`.

The main rank writes each checkpoint, and the other machines receive its bytes, so two complete copies never differ.
"""

import hashlib
import logging
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from umbel.report.record import RECORD_FILE, read_record
from umbel.trainers.checkpoints.folder import RunFolder, fault_of, require_whole, unseal
from umbel.utils.distributed import Ranks
from umbel.utils.files import explaining_full_disk, flush_to_disk

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Machines:
    """The machines of a run, as far as they differ in storage. Every rank calls each method together.

    Attributes:
        count: The number of machines.
        keepers: For each separate `output_dir`, the lowest rank that sees it. That rank manages the folder.
    """

    ranks: Ranks
    folder: RunFolder
    count: int
    keepers: list[int]

    @classmethod
    def probe(cls, ranks: Ranks, folder: RunFolder, is_first_on_machine: bool) -> "Machines":
        """Find out which machines share `folder`, by having each one look for the files that the others write there."""
        # The names are new, so a network file system cannot have cached that they are missing.
        name = f"_probe-{uuid.uuid4().hex}"
        names = dict(ranks.gather(lambda: [(ranks.rank, name)] if is_first_on_machine else []))
        if len(names) < 2:
            return cls(ranks, folder, 1, [0])

        def is_keeper() -> bool:
            return not any((folder.path / each).exists() for rank, each in names.items() if rank < ranks.rank)

        try:
            ranks.run(lambda: _write(folder.path / name, 0, b"") if is_first_on_machine else None)
            keepers = ranks.gather(lambda: [ranks.rank] if is_first_on_machine and is_keeper() else [])
        finally:
            (folder.path / name).unlink(missing_ok=True)
        return cls(ranks, folder, len(names), keepers)

    @property
    def share_folder(self) -> bool:
        return len(self.keepers) == 1

    @property
    def is_keeper(self) -> bool:
        return self.ranks.rank in self.keepers

    def collect(self, path: Path) -> None:
        """Put each rank's small file `path` into the main rank's folder."""
        if self.share_folder:
            return
        files = self.ranks.gather(lambda: [(path.name, path.read_bytes())])

        def write() -> None:
            for name, data in files if self.ranks.is_main else ():
                _write(path.with_name(name), 0, data)

        self.ranks.run(write)

    def distribute(self, checkpoint: Path) -> None:
        """Copy a checkpoint that the main rank has just saved to the other machines."""
        self._copy(checkpoint, 0, self.keepers[1:])

    def reconcile(self) -> None:
        """Give every machine the complete checkpoints of the machine that has the latest one."""
        if self.share_folder:
            return
        found = self.ranks.gather(lambda: [(self.ranks.rank, self._whole_checkpoints())] if self.is_keeper else [])
        held = dict(found)
        if not (latest := {rank: list(each)[-1] for rank, each in found if each}):
            return
        runs = {rank: held[rank][name][0] for rank, name in latest.items()}
        if len(set(runs.values())) > 1:
            listed = ", ".join(f"rank {rank} has {latest[rank]} of run {run}" for rank, run in runs.items())
            raise ValueError(
                f"The machines hold checkpoints of different runs in {self.folder.path}: {listed}. Move the "
                "checkpoints of the runs that you do not want to resume out of that folder."
            )
        source = max(latest, key=lambda rank: int(latest[rank].rpartition("-")[2]))
        for name, identity in held[source].items():  # An earlier checkpoint may be the best one.
            receivers = [rank for rank in self.keepers if held[rank].get(name) != identity]
            if receivers and self.ranks.is_main:
                logger.warning("Copying %s from rank %d to the machines of ranks %s.", name, source, receivers)
            self._copy(self.folder.path / name, source, receivers)

    def require_same(self, checkpoint: Path) -> None:
        """Raise unless every rank finds the same complete checkpoint at this path."""
        found = self.ranks.gather(lambda: [None if fault_of(checkpoint) else _identity(checkpoint)])
        if len(set(found)) > 1:
            source = next(rank for rank, each in enumerate(found) if each)
            others = [rank for rank, each in enumerate(found) if each != found[source]]
            raise ValueError(
                f"Rank {source} can resume from {checkpoint}, but for ranks {others} it is missing, incomplete or "
                "different. Copy it to their machines, or put it on storage that all machines share."
            )
        require_whole(checkpoint)

    def _whole_checkpoints(self) -> dict[str, tuple[str | None, str]]:
        return {each.name: _identity(each) for each in self.folder.checkpoints() if not fault_of(each)}

    def _copy(self, checkpoint: Path, source: int, receivers: list[int]) -> None:
        if not receivers:
            return
        ranks, is_source, receives = self.ranks, self.ranks.rank == source, self.ranks.rank in receivers
        chunks = ranks.gather(lambda: _chunks(checkpoint) if is_source else [])
        ranks.run(lambda: self.folder.make_room(checkpoint) if receives else None)
        ranks.run(lambda: unseal(checkpoint) if receives else None)
        for name, start in chunks:
            data = ranks.run(partial(_read, checkpoint / name, start) if is_source else bytes)
            data = ranks.send([data if rank in receivers else b"" for rank in range(ranks.size)])[source]
            ranks.run(partial(_write, checkpoint / name, start, data) if receives else lambda: None)


def _identity(checkpoint: Path) -> tuple[str | None, str]:
    """Return the id of a checkpoint's run, and a hash that tells this save from any other."""
    paths = [checkpoint / name for name in (TRAINER_STATE_NAME, RECORD_FILE)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists()))
    return (read_record(checkpoint) or {}).get("id"), digest.hexdigest()


def _chunks(checkpoint: Path) -> list[tuple[str, int]]:
    """Return the file name and offset of each chunk. Trainer's state is last, because it completes the checkpoint."""
    files = sorted(filter(Path.is_file, checkpoint.rglob("*")), key=lambda path: path.name == TRAINER_STATE_NAME)
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
    return [(name, start) for name, size in sizes.items() for start in range(0, size + 1, _CHUNK_BYTES)]


def _read(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK_BYTES)


def _write(path: Path, start: int, data: bytes) -> None:
    with explaining_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if start else "wb") as file:
            file.write(data)
        if len(data) < _CHUNK_BYTES:  # This is the file's last chunk.
            flush_to_disk(path)
