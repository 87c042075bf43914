"""From one KTO forward pass to its part of the step's loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from umbel.data.feedback import LABEL
from umbel.losses import FusedLinearKTOLoss
from umbel.scoring import TokenScores
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.plan import KTOPack, reference_total
from umbel.utils.metrics import Metrics

PLACE = "place"


class KTOObjective:
    """The fused loss in two halves: its head has run inside the forward pass, where sharded weights are whole."""

    def __init__(self, args: KTOConfig, metrics: Metrics, router_coef: float) -> None:
        self._loss = FusedLinearKTOLoss(args.beta, args.desirable_weight, args.undesirable_weight, args.loss_type)
        self._metrics = metrics
        self._rewards: list[tuple[int, float]] | None = None
        self.router_coef = router_coef

    def __call__(self, pack: KTOPack, scores: TokenScores) -> Tensor:
        table = [(each.extras[LABEL], len(each.completion.ids), reference_total(each)) for each in pack.samples]
        labels, lengths, reference = torch.tensor(table).to(scores.logprobs.device, non_blocking=True).T
        logprobs, (logits,) = scores.logprobs.sum(-1), scores.further
        losses, sums = self._loss.of_rows(logprobs, logits.sum(-1) / lengths, labels.bool(), reference, pack.baseline)

        for side in ("chosen", "rejected"):
            for name in ("logps", "logits", "rewards"):
                self._metrics.ratio(f"{name}/{side}", getattr(sums, f"{side}_{name}"), getattr(sums, f"{side}_count"))
        self._metrics.ratio("entropy", scores.entropy.detach().sum(), lengths.sum())
        if self._rewards is not None:
            rewards = (self._loss.beta * (logprobs - reference)).tolist()
            self._rewards += zip((each.extras[PLACE] for each in pack.samples), rewards, strict=True)
        if scores.router_loss is not None:
            self._metrics.mean("aux_loss", scores.router_loss)
            losses = losses + self.router_coef * scores.router_loss
        return losses.sum() / pack.step_rows

    @contextmanager
    def recording(self) -> Iterator[list[tuple[int, float]]]:
        """Collect each row's `PLACE` and implicit reward meanwhile."""
        self._rewards = []
        try:
            yield self._rewards
        finally:
            self._rewards = None
