"""Planning a KTO step: its rows, their mismatched pairs, the KL baseline from those pairs, and the loss."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from umbel.data.encoder import LABEL
from umbel.data.limit import LengthLimit
from umbel.learning.pack import Scores
from umbel.losses import FusedLinearKTOLoss
from umbel.trainers.kto.config import KTOConfig
from umbel.types import Sample


@dataclass
class KTOStep:
    """The rows of one step, truncated to `max_length`. Every rank holds all of them.

    Attributes:
        trained: The rows that still have a completion token to train on.
        mismatched: The prompt of each trained row, paired with the completion of the previous row, cyclically. If that
            row has several sequences, only its first is used.
        last: The row that supplies the mismatched completion if the next step has only one row.
    """

    trained: list[Sample]
    mismatched: list[Sample]
    last: Sample | None

    @classmethod
    def of(cls, rows: list[Sample], previous: Sample | None, limit: LengthLimit, args: KTOConfig) -> "KTOStep":
        """Build a step from its rows. `previous` is the previous step's `last`."""
        trained = [row for row in map(limit.apply, rows) if row.mask_array.any()]
        partners = [*trained[-1:], *trained[:-1]] if len(trained) != 1 else [previous]
        mismatched = [
            limit.apply(Sample(row.prompt, first.completion, first.mask_array))
            for row, partner in zip(trained, partners, strict=True)
            if partner and args.loss_type == "kto"
            for first in [partner.first_tokens(partner.forks[0].start) if partner.forks else partner]
        ]
        return cls(trained, mismatched, trained[-1] if trained else previous)

    @property
    def for_reference(self) -> list[Sample]:
        return side_by_side(self.trained + self.mismatched)

    def baseline(
        self, policy_totals: Callable[[list[Sample]], list[float]], reference: Mapping[Sample, float]
    ) -> float:
        """Return the KL baseline, which the paper calls z.

        `reference` holds each mismatched pair's total log-probability.
        """
        if not (pairs := side_by_side(self.mismatched)):
            return 0.0
        policy = policy_totals(pairs)
        return max(fmean(total - reference[pair] for pair, total in zip(pairs, policy, strict=True)), 0.0)


def with_same_prompt(samples: list[Sample]) -> list[list[Sample]]:
    groups: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.prompt.key].append(sample)
    return list(groups.values())


def side_by_side(samples: list[Sample]) -> list[Sample]:
    """Put samples with the same prompt next to each other, so that a forward pass computes each prompt once."""
    return [sample for group in with_same_prompt(samples) for sample in group]


@dataclass
class KTOObjective:
    """The second half of the fused KTO loss.

    The output head has already run inside the forward pass, where sharded weights are gathered.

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
