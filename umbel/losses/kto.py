"""The KTO loss (arXiv 2402.01306), computed from hidden states or from log-probabilities."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from umbel.losses.head import Head, LogitTransform, score_head

KTOLossType: TypeAlias = Literal["kto", "apo_zero_unpaired"]


class KTOStatistics(NamedTuple):
    """The statistics that `FusedLinearKTOLoss.__call__` returns, whose docstring describes the fields."""

    chosen_logps: Tensor
    rejected_logps: Tensor
    chosen_logits: Tensor
    rejected_logits: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    chosen_count: Tensor
    rejected_count: Tensor


@dataclass(frozen=True)
class FusedLinearKTOLoss:
    """The KTO loss fused with the output head. It materializes only one chunk of the logits at a time.

    Attributes:
        ignore_index: The target value that marks positions outside the completion.
        mean_logits: Whether to compute the mean logits for the statistics. The other statistics cost nothing extra.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    loss_type: KTOLossType = "kto"
    ignore_index: int = -100
    chunk_size: int | None = None
    mean_logits: bool = True

    def __post_init__(self) -> None:
        if self.loss_type not in get_args(KTOLossType):
            raise ValueError(f"`loss_type` is {self.loss_type!r}. Choose from {get_args(KTOLossType)}.")

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        labels: Tensor,
        ref_logprobs: Tensor,
        kl: Tensor | float = 0.0,
        bias: Tensor | None = None,
        transform: LogitTransform = LogitTransform(),
    ) -> tuple[Tensor, KTOStatistics]:
        """Return the mean loss over the rows, and their statistics.

        Args:
            hidden: The hidden states, with shape `[rows, tokens, width]`.
            weight: The weight of the output head, with shape `[vocabulary, width]`.
            targets: The token that each hidden state predicts, with shape `[rows, tokens]`.
            labels: One boolean per row, which is true if the completion is desirable.
            ref_logprobs: The total log-probability of each row's completion under the reference model.
            kl: The baseline z, which is the mean log-ratio of mismatched pairs. A negative value counts as 0.

        Returns:
            The loss and a named tuple of detached statistics. `chosen_logps`, `chosen_logits` and `chosen_rewards` are
                sums over the desirable rows, and `chosen_count` is the number of those rows. The four `rejected_`
                fields cover the undesirable rows, and a class without rows has zeros. A row's log-probability is summed
                over its completion, and its logit is averaged over those tokens and the vocabulary. Values that are not
                finite are left out of the sums.
        """
        if labels.dtype != torch.bool or not labels.shape == ref_logprobs.shape == targets.shape[:1]:
            raise ValueError(
                f"`labels` must be booleans, and like `ref_logprobs` have one entry for each of the {len(targets)} "
                f"rows. They are {labels.dtype} of shape {list(labels.shape)}, and {list(ref_logprobs.shape)}."
            )
        mask = targets != self.ignore_index
        head = Head(hidden[mask], weight, bias, transform)  # prompts and padding never reach the head
        scores = score_head(head, targets[mask], mean_logits=self.mean_logits, chunk_size=self.chunk_size)
        logprobs, logits = (
            values.new_zeros(mask.shape).masked_scatter(mask, values).sum(-1)
            for values in (scores.logprobs, scores.mean_logits)
        )
        losses, statistics = self.of_rows(logprobs, logits / mask.sum(-1).clamp(min=1), labels, ref_logprobs, kl)
        return losses.mean(), statistics

    def of_rows(
        self, logprobs: Tensor, logits: Tensor, labels: Tensor, ref_logprobs: Tensor, kl: Tensor | float = 0.0
    ) -> tuple[Tensor, KTOStatistics]:
        """Return each row's loss and the statistics, given each row's total log-probability and mean logit."""
        log_ratio = logprobs - ref_logprobs.detach()
        baseline = torch.as_tensor(kl).detach().clamp(min=0) if self.loss_type == "kto" else 0.0
        margin = self.beta * (log_ratio - baseline)
        losses = torch.where(
            labels, self.desirable_weight * (-margin).sigmoid(), self.undesirable_weight * margin.sigmoid()
        )
        values = torch.stack([logprobs, logits, self.beta * log_ratio, torch.ones_like(logprobs)]).detach()
        by_class = values.nan_to_num(0.0, 0.0, 0.0).unsqueeze(1) * torch.stack([labels, ~labels])
        return losses, KTOStatistics(*by_class.sum(-1).flatten())
