"""Choosing a reader by a file's suffix, and saying where in the file a fault lies."""

import logging
from collections.abc import Iterable
from pathlib import Path

import chardet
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
        rows = [columns.rename(row, place) for place, row in _placed_rows(path, path.suffix.lower(), columns)]
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise ValueError(f"{path} is not a {path.suffix} file, or is cut short. Save it again. ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not rows:
        raise ValueError(f"{path} holds no rows. Add some, below the header if it is a table.")
    return rows


def read_text(path: Path) -> str:
    encoding = chardet.detect(path.read_bytes(), max_bytes=2**62)["encoding"] or "utf-8"
    if not encoding.lower().startswith(("utf", "ascii")):
        logging.getLogger(__name__).warning("Reading %s as %s. If that looks wrong, save it as UTF-8.", path, encoding)
    return path.read_text(encoding)


def _placed_rows(path: Path, suffix: str, columns: Columns) -> Iterable[tuple[str, Row]]:
    """Each row with its place, such as "line 3". Every error begins with a place too."""
    if suffix == ".parquet":
        return ((f"row {n}", row) for n, row in enumerate(pyarrow.parquet.read_table(path).to_pylist(), start=1))
    if suffix in (".csv", ".tsv"):
        return table_rows(read_text(path), "\t" if suffix == ".tsv" else ",", columns)
    return json_rows(read_text(path), columns)
