"""Choosing a reader by a file's suffix, and saying where in the file a fault lies."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from umbel.data.columns import Columns, Row
from umbel.data.records import json_rows
from umbel.data.tables import table_rows

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(path: str | Path, columns: Columns | None = None) -> list[Row]:
    """The rows of a JSONL, JSON, CSV, TSV or Parquet file. Every cell of a CSV or TSV file stays the text it is."""
    path, columns = Path(path), columns or Columns()
    if not path.is_file():
        raise FileNotFoundError(f"There is no data file {path}. Give its path from {Path.cwd()}, or in full.")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} is not a kind of file that Umbel reads. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        rows = [_renamed(row, columns, place) for place, row in _placed_rows(path)]
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not rows:
        raise ValueError(f"{path} holds no rows. Add some, below the header if it is a table.")
    return rows


def _placed_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row with its place, such as "line 3". Every error begins with a place too."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = _decode(path.read_bytes())
    return table_rows(text, "\t" if suffix == ".tsv" else ",") if suffix in (".csv", ".tsv") else json_rows(text)


def _parquet_rows(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise ValueError(f"as a whole: It is not a Parquet file, or is cut short. Save it again. ({error})") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with a byte-order mark or without
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: The text is not {error.encoding.upper()}. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _renamed(row: Row, columns: Columns, place: str) -> Row:
    try:
        return columns.rename(row)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
