"""Reading rows from CSV and TSV files. Cells are never converted, so "007", "NA" and " yes" stay strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from umbel.data.columns import Columns, Row

_SPREADSHEET_QUOTED = re.compile(r'"(?=.*(,|""))([^"]|"")*"')
_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum|average|count):?[\s\d.,%$€£-]*", re.IGNORECASE)
_TRAILING_TAB, _STRAY_QUOTE = re.compile(r'[^"]\t$'), re.compile(r'(?m)^"(?!"|([^"]|"")*"$)')


def table_rows(text: str, default_delimiter: str, columns: Columns) -> Iterator[tuple[str, Row]]:
    """Yield each row's location in the file, such as "line 3", together with the row."""
    lines, hint = io.StringIO(text).readlines() or [""], re.match(r'"?sep=(.)', text, re.IGNORECASE)
    start = _header_index(["", *lines[1:20]] if hint else lines[:20], columns)
    # Only the header decides the delimiter, because prompts are full of commas.
    delimiter = hint[1] if hint else max(default_delimiter + ",;\t|", key=re.sub('"[^"]*"', "", lines[start]).count)
    rows = ((line, cells) for line, cells in _parse(lines[start:], start + 1, delimiter) if "".join(cells).strip())
    header_line, header = next(rows, (1, []))
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"line {header_line}: Two columns are named {repeated[0]!r}. Rename or remove one.")
    width, line, cells = max((number for number, name in enumerate(names, 1) if name), default=0), 0, list[str]()
    for line, cells in (row for row in rows if row[1] != header):  # concatenated files repeat the header
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {line}: The row has {len(cells)} cells, but the header on line {header_line} names {width}: "
                f"{names[:width]!r:.200}. Put the header first, give each column a cell, and put double quotes around "
                f"a cell that holds {delimiter!r} or a line break."
            )
        yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if width > 1 and _TOTALS.fullmatch("\t".join(cells)):
        raise ValueError(f"line {line}: This looks like a row of totals. Delete it, or if it is data, move it up.")


def _header_index(lines: list[str], columns: Columns) -> int:
    """Return the index of the first line that names a known column, or else of the first line that is not blank."""
    names = {index: re.findall(r'[^,;\t|"\s][^,;\t|"]*', line) for index, line in enumerate(lines)}
    first, *later = filled = [index for index in names if names[index]] or [0]
    # A header below a title is wider than the title, or follows a blank line.
    candidates = (index for index in later if len(names[index]) > len(names[first]) or index - 1 not in filled)
    return next((index for index in (first, *candidates) if any(map(columns.knows, names[index]))), first)


def _parse(lines: list[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of the line on which each row starts, together with the row's cells."""
    is_typed = delimiter == "\t" and _is_typed_tsv(lines)
    is_spaced = 0 < lines[0].count(delimiter) == lines[0].count(delimiter + " ") and not is_typed
    quoting: Any = csv.QUOTE_NONE if is_typed else csv.QUOTE_MINIMAL
    csv.field_size_limit(2**31 - 1)  # the default is shorter than a long prompt
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    line = first_line
    try:
        for cells in reader:
            if is_typed:
                cells = [c[1:-1].replace('""', '"') if _SPREADSHEET_QUOTED.fullmatch(c) else c for c in cells]
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        remedy = 'Put quotes around the whole cell, and write each quote inside it as "".'
        raise ValueError(f"line {line}: A cell opens with a double quote, but ends without one. {remedy}") from error


def _is_typed_tsv(lines: list[str]) -> bool:
    """Return whether each line is a whole row, as in a file that was typed by hand, where quotes are plain text."""
    tabs = lines[0].rstrip().count("\t")
    are_rows = all(row.count("\t") in (tabs, tabs + bool(_TRAILING_TAB.search(row))) for row in lines if row.strip())
    return are_rows and '"' not in lines[0] and bool(tabs or _STRAY_QUOTE.search("".join(lines)))
