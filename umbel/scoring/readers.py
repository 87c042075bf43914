"""Readers, which compute per-token values from a model's output head.

A reader runs inside the forward pass, while sharded weights are gathered.
"""

from collections import abc
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from umbel.losses.head import Head
from umbel.types import Sequence, joined
from umbel.utils.tensors import index_tensor

# Takes the head at the completion tokens, the ids of those tokens and the sequences. Returns tensors with one value
# per completion token, such as the log-probabilities and the entropies.
Reader: TypeAlias = Callable[[Head, Tensor, list[Sequence]], abc.Sequence[Tensor]]
# Takes `[rows, vocabulary]` logits, each row's preceding ids as `[rows, length]` and the targets. Returns `[rows]`.
RowScore: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_ROWS = 128


def row_scores(score: RowScore, head: Head, sequences: list[Sequence]) -> Tensor:
    """Apply `score` to each completion token's full logits at temperature 1, a few tokens at a time."""
    plain, device = head.at(1.0), head.hidden.device
    values = [torch.zeros(0, device=device)]
    rows = torch.arange(len(head.hidden), device=device).split([len(sequence.completion) for sequence in sequences])
    for sequence, own in zip(sequences, rows, strict=True):
        ids, columns = index_tensor(joined(sequence), device), torch.arange(sequence.length, device=device)
        for start in range(0, len(own), _CHUNK_ROWS):
            places = columns[len(sequence.prompt) + start :][:_CHUNK_ROWS]
            history = torch.where(columns < places.unsqueeze(-1), ids, ids[0])  # pad with an id already in the history
            logits = plain.of(own[start : start + _CHUNK_ROWS]).logits()
            values.append(score(logits, history, ids[places]))
    return torch.cat(values)
