"""Rows from CSV and TSV. No cell is converted, so that "007", "NA" and " yes" stay what they are."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from umbel.data.columns import Columns, Row

_PROGRAM_QUOTED = re.compile(r'"(?=.*(,|""))([^"]|"")*"')
_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum|average|count):?[\s\d.,%$€£-]*", re.IGNORECASE)
_MARGIN, _STRAY_QUOTE = re.compile(r'[^"]\t$'), re.compile(r'(?m)^"(?!"|([^"]|"")*"$)')


def table_rows(text: str, delimiter: str, columns: Columns) -> Iterator[tuple[str, Row]]:
    """The header is the first of 20 lines that names a column we know. Above it are a title, or Excel's `sep=`."""
    lines, hint, is_spaced = re.findall(r".*\n|.+", text), re.match(r'"?sep=(.)', text, re.IGNORECASE), False
    cut = {n: re.findall(r'[^,;\t|"\s][^,;\t|"]*', line) for n, line in enumerate(lines[:20]) if n or not hint}
    first, *_ = filled = [number for number in cut if cut[number]] or [0]
    can_head = (n for n in filled[1:] if len(cut[n]) > len(cut[first]) or n - 1 not in filled)
    start = next((n for n in (first, *can_head) if any(map(columns.knows, cut.get(n, ())))), first)
    with suppress(csv.Error, IndexError):  # one column has no delimiter. Prompts would mislead, being full of commas.
        (sniffer := csv.Sniffer()).preferred = sorted(delimiter + ",;\t|", key=lines[start].count, reverse=True)
        dialect = sniffer.sniff(lines[start][:2000], hint[1] if hint else ",;\t|")
        delimiter, is_spaced = dialect.delimiter, dialect.skipinitialspace
    rows = ((line, cells) for line, cells in _cells(lines, start, delimiter, is_spaced) if "".join(cells).strip())
    header_line, header = next(rows, (1, []))
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"line {header_line}: Two columns are named {repeated[0]!r}. Rename or remove one.")
    width = max((place for place, name in enumerate(names, start=1) if name), default=0)
    last: tuple[int, list[str]] = 0, []
    for line, cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {line}: The row has {len(cells)} cells, but the header on line {header_line} names {width}: "
                f"{names[:width]!r:.200}. Put the header first, give each column a cell, and put double quotes around "
                f"a cell that holds {delimiter!r} or a line break."
            )
        if cells != header:  # joined files repeat it. A column without a name is an index or a margin.
            last = line, cells
            yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if width > 1 and _TOTALS.fullmatch("\t".join(last[1])):
        raise ValueError(f"line {last[0]}: This looks like a row of totals. Delete it, or if it is data, move it up.")


def _cells(lines: list[str], start: int, delimiter: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's, and the line on which it starts."""
    line, body, tabs = start + 1, lines[start:], "".join(lines[start : start + 1]).rstrip().count("\t")
    # Where each line of a TSV file is a whole row, a quote is text, unless a program has put it around the cell.
    are_rows = all(each.count("\t") in (tabs, tabs + bool(_MARGIN.search(each))) for each in body if each.strip())
    if delimiter == "\t" and are_rows and (tabs or _STRAY_QUOTE.search("".join(body))) and '"' not in body[0]:
        for number, cells in enumerate((each.removesuffix("\n").split("\t") for each in body), start=line):
            yield number, [c[1:-1].replace('""', '"') if _PROGRAM_QUOTED.fullmatch(c) else c for c in cells]
        return
    csv.field_size_limit(2**31 - 1)  # its own limit is less than a long prompt
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        remedy = 'Put quotes around the whole cell, and write each quote inside it as "".'
        raise ValueError(f"line {line}: A cell opens with a double quote, but ends without one. {remedy}") from error
