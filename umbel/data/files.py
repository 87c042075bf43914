"""Reading a data file with the reader for its suffix, and reporting the location of any error."""

import json
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet

from umbel.data.columns import Columns, Row
from umbel.data.image_cells import image_columns, with_full_paths, with_image_names
from umbel.data.records import json_rows
from umbel.data.tables import table_rows

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive. Save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook. Save it as CSV UTF-8",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet",
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself. Run `git lfs pull`",
}


def read_rows(path: str | Path, columns: Columns | None = None) -> list[Row]:
    """Return the rows of a JSONL, JSON, CSV, TSV or Parquet file.

    Every cell of a CSV or TSV file stays a string. Image paths are made absolute.
    """
    path, columns = Path(path).expanduser(), columns or Columns()
    if not path.is_file():
        raise FileNotFoundError(f"There is no data file {path}. Give its path from {Path.cwd()}, or in full.")
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path} is not a kind of file that Umbel reads. Save it as one of {', '.join(SUFFIXES)}.")
    text = "" if suffix == ".parquet" else read_text(path)
    try:  # every error message starts with a location, such as "line 3"
        if suffix == ".parquet":
            rows, location_of = pyarrow.parquet.read_table(path).to_pylist(), lambda number: f"row {number + 1}"
        elif suffix in _DELIMITERS:
            placed = list(table_rows(text, _DELIMITERS[suffix], columns))
            rows, location_of = [row for _, row in placed], lambda number: placed[number][0]
        else:
            rows, location_of = json_rows(text, columns, suffix != ".json")
        rows = _prepared(rows, location_of, columns, path.absolute().parent, not text or '"image"' in text)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a {path.suffix} file, or is incomplete. Save it again. ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not rows:
        raise ValueError(f"{path} holds no rows. Add some, below the header if it is a table.")
    return rows


def _prepared(
    rows: list[Row], location_of: Callable[[int], str], columns: Columns, folder: Path, may_have_blocks: bool
) -> list[Row]:
    """Rename the columns, and make image paths absolute."""
    try:
        names = image_columns(rows, columns, [folder]) if rows else {}
    except ValueError as error:
        raise ValueError(f"as a whole: {error}") from error
    rename = columns.without_image().rename
    for number, row in enumerate(rows):
        try:
            rows[number] = row = rename(with_image_names(row, names) if names else row)
            if names or may_have_blocks:
                rows[number] = with_full_paths(row, names.values(), [folder])
        except ValueError as error:
            raise ValueError(f"{location_of(number)}: {error}") from error
    return rows


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file. Legacy code pages are rejected, because they cannot be told apart."""
    with path.open("rb") as file:
        head = file.read(32)
    if kind := next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None):
        raise ValueError(f"{path} is {kind}.")
    try:
        return path.read_text(encoding := json.detect_encoding(head))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: This is not {encoding.removesuffix('-sig').upper()} text, or is incomplete. Save it "
            "again as UTF-8. Excel calls that 'CSV UTF-8', and `iconv -f cp1252 -t utf-8` converts its Western files."
        ) from error
