"""Conversion of the host's lists of rows and pages to the page tables that paged attention reads."""

from collections.abc import Sequence

import numpy as np

from umbel.generation.engine.pages import BLANK, Chain
from umbel.tree import Integers


def padded(lists: Sequence[Sequence[int]], shape: Sequence[int], filler: int) -> Integers:
    table = np.full(shape, filler, dtype=np.int64)
    for row, values in zip(table, lists, strict=False):
        row[: len(values)] = values
    return table


def chain_tables(chains: Sequence[Chain], shape: Sequence[int]) -> tuple[Integers, Integers]:
    """Return the `pages` and `bounds` arrays of `Segments`, with one segment for each chain."""
    pages = padded([[part.page.number for part in chain] for chain in chains], shape, BLANK)
    tokens = padded([[0, *(part.tokens for part in chain)] for chain in chains], (shape[0], shape[1] + 1), 0)
    return pages, tokens.cumsum(1)
