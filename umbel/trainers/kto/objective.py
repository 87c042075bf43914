"""From one KTO forward pass to its rows' losses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.data.encoder import LABEL
from umbel.losses import FusedLinearKTOLoss
from umbel.trainers.base.pack import Scores
from umbel.trainers.kto.config import KTOConfig
from umbel.types import Sample


@dataclass
class KTOObjective:
    """The fused loss in two halves: its head has run inside the forward pass, where sharded weights are whole.

    Attributes:
        reference: Each row's total log-probability under the reference.
    """

    args: KTOConfig
    reference: Mapping[Sample, float]
    baseline: float
    log_ratio: Callable[[str, Tensor, Tensor], None]

    reads = ("mean_logits",)

    def __call__(self, samples: list[Sample], scores: Scores) -> tuple[Tensor, Tensor]:
        args = self.args
        assert scores.mean_logits is not None
        table = torch.tensor([(each.extras[LABEL], self.reference[each]) for each in samples])
        labels, reference = table.to(scores.mask.device, non_blocking=True).T
        logprobs, lengths = scores.logprobs.sum(-1), scores.mask.sum(-1)
        loss = FusedLinearKTOLoss(args.beta, args.desirable_weight, args.undesirable_weight, args.loss_type)
        logits = scores.mean_logits.sum(-1) / lengths
        losses, sums = loss.of_rows(logprobs, logits, labels.bool(), reference, self.baseline)

        for side in ("chosen", "rejected"):
            for name in ("logps", "logits", "rewards"):
                self.log_ratio(f"{name}/{side}", getattr(sums, f"{side}_{name}"), getattr(sums, f"{side}_count"))
        return losses.sum(), args.beta * (logprobs.detach() - reference)
