"""Routing replay, which makes a forward pass use the experts that the sampler chose for each token."""

import logging
from collections import abc

import numpy as np
import torch
from transformers import PreTrainedModel

from umbel.modeling.routers import force_experts, take_changed_counts
from umbel.modeling.routing import Routing
from umbel.routes import experts_along
from umbel.tree import Integers
from umbel.types import Sequence, joined_keys
from umbel.utils.metrics import Metrics

logger = logging.getLogger(__name__)


class Replay:
    """Routing replay for one model. Creating it runs the start-up check."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.routing = Routing.of(model)
        self._model, self._routers = model, self.routing.routers(model)
        self._forced = self._replayed = self._predicting = 0
        self._has_warned = False

    def force(
        self, sequences: list[Sequence], places: abc.Sequence[Integers], predicting: Integers, tokens: int, rank: int
    ) -> None:
        """Set the routes of the next forward pass and of its backward pass.

        A token that several sequences share gets the route of the first that has one.

        Args:
            places: The indices of each sequence's tokens in the whole row.
            predicting: The indices of the tokens that predict a completion token.
            tokens: The number of tokens that each rank of a context-parallel group computes.
            rank: This rank's index in that group.
        """
        size = max((rank + 1) * tokens, *(each.max() + 1 for each in places))
        table = np.full((size, len(self._routers), self.routing.top_k), -1, dtype=np.int16)
        is_known = np.zeros(size, dtype=bool)
        for sequence, own in zip(sequences, places, strict=True):
            start = int(is_known[own].sum())  # The known tokens are always a prefix.
            if (experts := experts_along(sequence.routes, joined_keys(sequence), start)) is not None:
                new = own[start : start + len(experts)]
                table[new], is_known[new] = experts, True
        part = slice(rank * tokens, (rank + 1) * tokens)
        # Each layer gets a tensor of its own, because Dynamo would specialize on a view's offset.
        routes = (torch.from_numpy(each.copy()) for each in table[part].swapaxes(0, 1))
        device = self._model.device
        force_experts(self._routers, (each.to(device, non_blocking=True) for each in routes), self.routing.experts)
        self._forced = int(is_known[part].sum())
        self._replayed, self._predicting = int(is_known[predicting].sum()), len(predicting)

    def log(self, metrics: Metrics) -> None:
        """Record the metrics of the latest forward pass, without a host sync."""
        changed = torch.stack(take_changed_counts(self._routers)).sum()
        metrics.ratio("routing/changed_ratio", changed, self._forced * len(self._routers))
        metrics.ratio("routing/replayed_ratio", self._replayed, self._predicting)
        if self._replayed < self._predicting and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "`routing_replay` has no route for %d of a pack's %d completion tokens, so the trainer routes them "
                "freely. A hook may have changed tokens or built a `Completion` without its `routes`, or vLLM may have "
                "returned too few. The metric `routing/replayed_ratio` shows how often this happens.",
                *(self._predicting - self._replayed, self._predicting),
            )
