"""Readers, which compute per-token values from a model's output head.

A reader runs inside the forward pass, while sharded weights are gathered.
"""

from collections import abc
from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from umbel.losses.head import Head
from umbel.tree import Integers
from umbel.types import Sequence, joined
from umbel.utils.tensors import index_tensor

# Takes the head at the completion tokens, the ids of those tokens and the sequences. Returns tensors with one value
# per completion token, such as the log-probabilities and the entropies.
Reader: TypeAlias = Callable[[Head, Tensor, list[Sequence]], abc.Sequence[Tensor]]
# Takes `[rows, vocabulary]` logits, each row's preceding ids as `[rows, length]` and the targets. Returns `[rows]`.
RowScore: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_ROWS = 128


def row_scores(score: RowScore, head: Head, sequences: list[Sequence], tokens: Integers) -> Tensor:
    """Apply `score` to each token's full logits at temperature 1, a few tokens at a time.

    `tokens` are the ascending indices of the head's tokens among the sequences' completion tokens.
    """
    plain, device = head.at(1.0), head.hidden.device
    starts = np.cumsum([0, *(len(sequence.completion) for sequence in sequences)])
    values = [torch.zeros(0, device=device)]
    for sequence, start, (first, last) in zip(
        sequences, starts, pairwise(np.searchsorted(tokens, starts)), strict=False
    ):
        ids, columns = index_tensor(joined(sequence), device), torch.arange(sequence.length, device=device)
        for row in range(first, last, _CHUNK_ROWS):
            rows = np.arange(row, min(row + _CHUNK_ROWS, last))
            places = index_tensor(tokens[rows] - start + len(sequence.prompt), device)
            history = torch.where(columns < places.unsqueeze(-1), ids, ids[0])  # pad with an id already in the history
            values.append(score(plain.of(index_tensor(rows, device)).logits(), history, ids[places]))
    return torch.cat(values)
