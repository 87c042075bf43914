"""Scoring that needs whole rows of logits, a few rows at a time."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from umbel.types import TokenPair
from umbel.utils.models import index_tensor

# From `[rows, vocabulary]` logits, the `[rows, length]` ids before each, and its target, to a value for each row.
RowScore: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_ROWS = 128


def score_rows(
    states: Tensor, to_logits: Callable[[Tensor], Tensor], pairs: Sequence[TokenPair], score: RowScore
) -> Tensor:
    """Apply `score` to each completion token. `states` has a row for each, which `to_logits` turns into logits."""
    values = [states.new_zeros(0, dtype=torch.float32)]
    for pair, rows in zip(pairs, states.split([len(pair.completion) for pair in pairs]), strict=True):
        ids = index_tensor(pair.prompt + pair.completion, states.device)
        columns = torch.arange(pair.length, device=states.device)
        for start in range(0, len(rows), _CHUNK_ROWS):
            places = columns[len(pair.prompt) + start :][:_CHUNK_ROWS]
            history = torch.where(columns < places.unsqueeze(-1), ids, ids[0])  # padded with a token that it has
            values.append(score(to_logits(rows[start : start + _CHUNK_ROWS]), history, ids[places]))
    return torch.cat(values)
