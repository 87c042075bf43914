"""The output file of `umbel generate`, which is written in batches and can be continued after a kill."""

import datetime
import decimal
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from filelock import FileLock, Timeout

from umbel.report.text import visible
from umbel.utils.files import explaining_full_disk, write_atomically

FORMAT_VERSION = 1
_ROWS_AT_ONCE = 1024


class Output:
    """A file that gets its name only once it is complete.

    Until then, the rows are in `<name>.partial.jsonl`, and `<name>.progress.json` says how much of that is valid.

    Args:
        options: The options that determine the rows. An interrupted file is continued only with the same ones.

    Attributes:
        progress: The number of source rows that are "done" with their "checksum", and the "rows" and "bytes" written.
    """

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        self._path = Path(path).expanduser()
        self._partial, self._state = Path(f"{self._path}.partial.jsonl"), Path(f"{self._path}.progress.json")
        self._options = json.loads(json.dumps(options, default=str))
        self.progress = {"done": 0, "checksum": 0, "rows": 0, "bytes": 0}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(f"{self._path}.lock", blocking=False)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise FileExistsError(f"Another process is writing {path}. Name another file with `--output`.") from error
        try:
            self._continue()
        except BaseException:
            self.close()
            raise

    def require_rows(self, checksum: int) -> None:
        """Raise unless this is the checksum of the source rows that are done."""
        if checksum != self.progress["checksum"]:
            raise self._refusal("other source rows")

    def _refusal(self, change: str) -> ValueError:
        return ValueError(
            f"{self._path} was begun with {change}. Restore that to continue it, or delete {self._state.name} to start "
            "again."
        )

    def append(self, rows: Iterable[Mapping[str, Any]], done: int, checksum: int) -> None:
        """Write the rows of one batch, after which `done` source rows are complete."""
        lines = [visible(json.dumps(row, ensure_ascii=False, default=_as_json)) + "\n" for row in rows]
        with explaining_full_disk(self._partial), self._partial.open("ab") as file:
            file.truncate(self.progress["bytes"])  # A kill may have left a part of a batch.
            file.write("".join(lines).encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        count, size = self.progress["rows"] + len(lines), self._partial.stat().st_size
        self.progress = {"done": done, "checksum": checksum, "rows": count, "bytes": size}
        state = {"format_version": FORMAT_VERSION, "options": self._options, "progress": self.progress}
        write_atomically(self._state, json.dumps(state))

    def finish(self) -> None:
        if self._path.suffix.lower() == ".parquet":
            self._write_parquet()
        else:
            self._partial.replace(self._path)
        self._state.unlink()
        self._partial.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()
        Path(self._lock.lock_file).unlink(missing_ok=True)

    def _continue(self) -> None:
        if self._path.exists():
            raise FileExistsError(f"{self._path} exists already. Delete it, or name another file with `--output`.")
        if not (self._state.exists() and self._partial.exists()):
            return
        state = json.loads(self._state.read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise self._refusal("a newer version of Umbel")
        if changed := [name for name, value in state["options"].items() if self._options.get(name, value) != value]:
            raise self._refusal(", ".join(f"`{name}={state['options'][name]!r}`" for name in changed))
        if self._partial.stat().st_size < state["progress"]["bytes"]:
            raise self._refusal(f"more rows than {self._partial.name} has now")
        self.progress = state["progress"]

    def _write_parquet(self) -> None:
        """Convert in two passes, because a column's type may show only in a late row."""
        unfinished = Path(f"{self._path}.partial")
        try:
            found = [pyarrow.schema(pyarrow.array(rows).type) for rows in self._batches()]
            schema = pyarrow.unify_schemas(found or [pyarrow.schema([])], promote_options="permissive")
            with pyarrow.parquet.ParquetWriter(unfinished, schema) as writer:
                for rows in self._batches():
                    writer.write_table(pyarrow.Table.from_pylist(rows, schema))
        except (pyarrow.ArrowException, OverflowError) as error:
            unfinished.unlink(missing_ok=True)
            raise ValueError(
                f"The rows do not fit one Parquet schema ({error}). They are complete in {self._partial}, so use that."
            ) from error
        unfinished.replace(self._path)

    def _batches(self) -> Iterator[list[Any]]:
        with self._partial.open("rb") as file:
            while rows := list(map(json.loads, islice(file, _ROWS_AT_ONCE))):
                yield rows


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | os.PathLike):
        return str(value)
    raise ValueError(
        f"A row holds a {type(value).__name__}, which cannot be written to the output. Give images as paths, and "
        "remove columns of binary data."
    )
