"""Choosing a reader by a file's suffix, and saying where in the file a fault lies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet
import pyarrow.parquet

from umbel.data.columns import Columns, Row
from umbel.data.image_cells import image_columns, with_full_paths, with_image_names
from umbel.data.records import json_rows
from umbel.data.tables import table_rows

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# A few letters cannot tell code pages apart, so only Excel's Western one is offered.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_UNICODE = "%s is not UTF-8, and is read as Windows-1252. Other scripts come out garbled: if so, save it as UTF-8."


def read_rows(path: str | Path, columns: Columns | None = None) -> list[Row]:
    """The rows of a JSONL, JSON, CSV, TSV or Parquet file.

    Every cell of a CSV or TSV file stays the text it is, except that the paths of images are given in full.
    """
    path, columns = Path(path), columns or Columns()
    if not path.is_file():
        raise FileNotFoundError(f"There is no data file {path}. Give its path from {Path.cwd()}, or in full.")
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path} is not a kind of file that Umbel reads. Save it as one of {', '.join(SUFFIXES)}.")
    text = "" if suffix == ".parquet" else read_text(path)
    try:  # each row comes with its place, such as "line 3", and every error begins with a place too
        placed = table_rows(text, _DELIMITERS[suffix], columns) if suffix in _DELIMITERS else json_rows(text, columns)
        if suffix == ".parquet":
            placed = ((f"row {n}", row) for n, row in enumerate(pyarrow.parquet.read_table(path).to_pylist(), start=1))
        rows = _prepared(list(placed), columns, path.absolute().parent)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a {path.suffix} file, or is cut short. Save it again. ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not rows:
        raise ValueError(f"{path} holds no rows. Add some, below the header if it is a table.")
    return rows


def _prepared(placed: list[tuple[str, Row]], columns: Columns, folder: Path) -> list[Row]:
    with _at("as a whole"):
        names = image_columns([row for _, row in placed], columns, [folder]) if placed else {}
    rows, others = [], columns.without_image()
    for place, row in placed:
        with _at(place):
            rows.append(with_full_paths(others.rename(with_image_names(row, names)), names.values(), [folder]))
    return rows


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def read_text(path: Path) -> str:
    encoding = chardet.detect(path.read_bytes(), max_bytes=2**62, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    if "1252" in encoding:
        logging.getLogger(__name__).warning(_NOT_UNICODE, path)
    try:
        return path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text, or is cut short. Save it again as UTF-8.") from error
