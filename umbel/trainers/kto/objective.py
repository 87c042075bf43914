"""From one KTO forward pass to its part of the step's loss."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.data.feedback import LABEL
from umbel.losses import FusedLinearKTOLoss
from umbel.trainers.base.pack import Scores
from umbel.trainers.kto.config import KTOConfig
from umbel.types import Sample
from umbel.utils.metrics import Metrics

PLACE = "place"


@dataclass
class KTOObjective:
    """The fused loss in two halves: its head has run inside the forward pass, where sharded weights are whole.

    Attributes:
        reference: Each row's total log-probability under the reference.
        step_rows: How many rows the whole step has.
        record: Gets each row's `PLACE` and implicit reward.
    """

    args: KTOConfig
    reference: Mapping[Sample, float]
    baseline: float
    step_rows: int
    router_coef: float
    metrics: Metrics
    record: Callable[[Iterable[tuple[int, float]]], None] | None

    @property
    def reads(self) -> list[str]:
        return ["entropy", "mean_logits", *(["router_loss"] if self.router_coef else [])]

    def __call__(self, samples: list[Sample], scores: Scores) -> Tensor:
        args, metrics = self.args, self.metrics
        assert scores.mean_logits is not None and scores.entropy is not None
        table = torch.tensor([(each.extras[LABEL], self.reference[each]) for each in samples])
        labels, reference = table.to(scores.mask.device, non_blocking=True).T
        logprobs, lengths = scores.logprobs.sum(-1), scores.mask.sum(-1)
        loss = FusedLinearKTOLoss(args.beta, args.desirable_weight, args.undesirable_weight, args.loss_type)
        logits = scores.mean_logits.sum(-1) / lengths
        losses, sums = loss.of_rows(logprobs, logits, labels.bool(), reference, self.baseline)

        for side in ("chosen", "rejected"):
            for name in ("logps", "logits", "rewards"):
                metrics.ratio(f"{name}/{side}", getattr(sums, f"{side}_{name}"), getattr(sums, f"{side}_count"))
        metrics.mean("entropy", scores.entropy, scores.mask)
        if self.record:
            rewards = (args.beta * (logprobs - reference)).tolist()
            self.record(zip((each.extras[PLACE] for each in samples), rewards, strict=True))
        if scores.router_loss is not None:
            metrics.mean("aux_loss", scores.router_loss)
            losses = losses + self.router_coef * scores.router_loss
        return losses.sum() / self.step_rows
