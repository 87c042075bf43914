"""Rows from CSV and TSV. No cell is converted, so that "007", "NA" and " yes" stay what they are."""

import csv
import io
import re
from collections.abc import Iterator

from umbel.data.columns import Row

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*?(?=\n)', re.IGNORECASE)
_LONGEST_CELL = 2**31 - 1  # csv's own limit is less than a long prompt


def table_rows(text: str, usual_delimiter: str) -> Iterator[tuple[str, Row]]:
    hint = _EXCEL_HINT.match(text)
    text = text[hint.end() :] if hint else text
    # The header alone shows how cells are parted, since prompts are full of punctuation.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = hint[1] if hint else max(usual_delimiter + _DELIMITERS, key=first_line.count)
    is_spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    lines = _filled_lines(text, delimiter, is_spaced)
    header_line, header = next(lines, (1, []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {header_line}: Two columns are named {repeated[0]!r}. Rename or remove one.")
    width = max((place for place, name in enumerate(names, start=1) if name), default=0)

    for line, cells in lines:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {line}: The row has {len(cells)} cells, but the header on line {header_line} names {width}: "
                f"{names[:width]!r:.200}. Put the header first, give each column a cell, and put double quotes around "
                f"a cell that holds {delimiter!r} or a line break."
            )
        if cells != header:  # files that were joined end to end repeat it
            # A column without a name is an index, as pandas writes, or a margin.
            yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _filled_lines(text: str, delimiter: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, and the line on which it starts."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: A cell opens with a double quote, but does not end with one ({error}). Put quotes around "
            'the whole cell, and write each quote inside it as "".'
        ) from error
