"""The strategies that pack rows into batch entries.

Packing only determines how many rows an optimizer step has. No row ever attends to another.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Strategy = Literal["bfd", "bfd_split", "wrapped"]

ROWS_AT_ONCE = 1000  # Packing in blocks works on a stream, and gives the same entries for a list of the same rows.


class Piece(NamedTuple):
    """The tokens of a row from `start` to `stop`. A piece that is not `divisible` represents the whole row."""

    row: int
    start: int
    stop: int
    divisible: bool

    @property
    def length(self) -> int:
        return self.stop - self.start


def packed(rows: Iterable[Piece], room: int, strategy: str) -> list[list[Piece]]:
    """Pack the rows into entries of at most `room` tokens. A row that is not divisible must fit in one entry."""
    if strategy == "wrapped":
        return _wrapped(rows, room)
    return _best_fit([piece for row in rows for piece in _split(row, room, room)], room)


def _split(row: Piece, first: int, room: int) -> Iterator[Piece]:
    """Split a divisible row after its first `first` tokens, and then after every `room` tokens."""
    starts = [row.start, *range(row.start + first, row.stop, room)] if row.divisible else [row.start]
    for start, stop in zip(starts, [*starts[1:], row.stop], strict=True):
        yield row._replace(start=start, stop=stop)


def _best_fit(pieces: list[Piece], room: int) -> list[list[Piece]]:
    """Place the pieces from longest to shortest, each in the entry where it leaves the least free space."""
    entries: list[list[Piece]] = []
    gaps: list[tuple[int, int, int]] = []  # (free tokens, when the entry was last filled, the entry's index)
    for turn, piece in enumerate(sorted(pieces, key=lambda piece: -piece.length)):
        if (place := bisect_left(gaps, (piece.length,))) < len(gaps):
            left, _, number = gaps.pop(place)
        else:
            left, number = room, len(entries)
            entries.append([])
        entries[number].append(piece)
        insort(gaps, (left - piece.length, turn, number))
    return entries


def _wrapped(rows: Iterable[Piece], room: int) -> list[list[Piece]]:
    entries: list[list[Piece]] = []
    left = 0
    for row in rows:
        for piece in _split(row, left or room, room):
            if piece.length > left:
                entries.append([])
                left = room
            entries[-1].append(piece)
            left -= piece.length
    return entries
