"""What a forward pass reads off the model's head. A reader runs inside that pass, while sharded weights are whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from umbel.losses.head import Head, score_head
from umbel.types import Tokens, joined
from umbel.utils.tensors import index_tensor

# From the head at the completions' tokens, their ids and the pairs, to values for each of those tokens: the
# log-probability, the entropy, and any more.
Reader: TypeAlias = Callable[[Head, Tensor, Sequence[Tokens]], Sequence[Tensor]]
# From `[rows, vocabulary]` logits, the `[rows, length]` ids before each, and its target, to a value for each row.
RowScore: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHUNK_ROWS = 128


def logprobs_and_entropy(head: Head, targets: Tensor, _pairs: Sequence[Tokens]) -> Sequence[Tensor]:
    return score_head(head, targets, entropy=True)[:2]


def logprobs_alone(head: Head, targets: Tensor, _pairs: Sequence[Tokens]) -> Sequence[Tensor]:
    """The entropy is left at 0."""
    return score_head(head, targets)[:2]


def with_mean_logits(head: Head, targets: Tensor, _pairs: Sequence[Tokens]) -> Sequence[Tensor]:
    return score_head(head, targets, entropy=True, mean_logits=True)[:3]


def with_row_scores(score: RowScore) -> Reader:
    """Also apply `score` to each token's whole row of untempered logits, a few rows at a time."""

    def read(head: Head, targets: Tensor, pairs: Sequence[Tokens]) -> Sequence[Tensor]:
        plain, values = head.at(1.0), [targets.new_zeros(0, dtype=torch.float32)]
        for pair, rows in zip(pairs, head.hidden.split([len(pair.completion) for pair in pairs]), strict=True):
            ids = index_tensor(joined(pair), targets.device)
            columns = torch.arange(pair.length, device=targets.device)
            for start in range(0, len(rows), _CHUNK_ROWS):
                places = columns[len(pair.prompt) + start :][:_CHUNK_ROWS]
                history = torch.where(columns < places.unsqueeze(-1), ids, ids[0])  # padded with a token that it has
                logits = replace(plain, hidden=rows[start : start + _CHUNK_ROWS]).logits()
                values.append(score(logits, history, ids[places]))
        return *logprobs_alone(head, targets, pairs), torch.cat(values)

    return read
