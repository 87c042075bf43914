"""Trainer counts steps and epochs in batches. Its loader yields only their number, since accelerate reads ahead."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from umbel.data.rows import NumberedRow


class _Endless(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


def counting_loader(batches: int | None) -> DataLoader[int]:
    """Yields 1 for each batch of an epoch, or without end."""
    source: Any = _Endless() if batches is None else range(batches)
    # With a generator of its own, starting an epoch draws nothing from the global one.
    return DataLoader(source, collate_fn=len, generator=torch.Generator())


def row_loader(rows: list[NumberedRow], batch_size: int) -> DataLoader[Any]:
    return DataLoader(rows, batch_size=batch_size, collate_fn=list, generator=torch.Generator())  # type: ignore[arg-type]


def token_counts(tokens: int) -> dict[str, Any]:
    """Trainer counts a step's tokens and operations by the size of these two inputs."""
    return dict.fromkeys(("input_ids", "attention_mask"), torch.ones((), dtype=torch.long).expand(tokens))
