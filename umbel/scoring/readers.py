"""What a forward pass reads off the model's head. A reader runs inside that pass, while sharded weights are whole."""

from collections import abc
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from umbel.losses.head import Head
from umbel.types import Sequence, joined
from umbel.utils.tensors import index_tensor

# From the head at the completions' tokens, their ids and the sequences, to values for each of those tokens: the
# log-probability, the entropy, and any more.
Reader: TypeAlias = Callable[[Head, Tensor, list[Sequence]], abc.Sequence[Tensor]]
# From `[rows, vocabulary]` logits, the `[rows, length]` ids before each, and its target, to a value for each row.
RowScore: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_ROWS = 128


def row_scores(score: RowScore, head: Head, sequences: list[Sequence]) -> Tensor:
    """Apply `score` to each token's whole row of untempered logits, a few rows at a time."""
    plain, device = head.at(1.0), head.hidden.device
    values = [torch.zeros(0, device=device)]
    for sequence, rows in zip(
        sequences, head.hidden.split([len(sequence.completion) for sequence in sequences]), strict=True
    ):
        ids, columns = index_tensor(joined(sequence), device), torch.arange(sequence.length, device=device)
        for start in range(0, len(rows), _CHUNK_ROWS):
            places = columns[len(sequence.prompt) + start :][:_CHUNK_ROWS]
            history = torch.where(columns < places.unsqueeze(-1), ids, ids[0])  # padded with a token that it has
            logits = replace(plain, hidden=rows[start : start + _CHUNK_ROWS]).logits()
            values.append(score(logits, history, ids[places]))
    return torch.cat(values)
