"""The losses of DPO (arXiv 2305.18290) and its variants, computed from each completion's total log-probability."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

DPOLossType: TypeAlias = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "exo_pair",
    "robust",
    "udpo",
    "discopop",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "aot",
    "aot_unpaired",
    "sft",
]
FDivergence: TypeAlias = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]

SORTING = ("aot", "aot_unpaired")
SMOOTHED = ("exo_pair", "robust", "udpo", *SORTING)
_LOG_RATIO_LOSSES = ("nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
_LARGEST_EXPONENT = 80.0  # fp32 overflows at 88


@dataclass(frozen=True)
class DPOLoss:
    """One of the DPO losses. The fields have the same meanings as the options of `DPOConfig` with the same names."""

    loss_type: DPOLossType = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    f_divergence_type: FDivergence = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    discopop_tau: float = 0.05

    def __post_init__(self) -> None:
        kind, smoothing = self.loss_type, self.label_smoothing
        for name, choices in (("loss_type", get_args(DPOLossType)), ("f_divergence_type", get_args(FDivergence))):
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Choose from {', '.join(map(repr, choices))}.")
        if kind in (*_LOG_RATIO_LOSSES, *SORTING) and self.f_divergence_type != "reverse_kl":
            raise ValueError(f"The loss {kind!r} is defined for the reverse KL only. Remove `f_divergence_type`.")
        if kind == "exo_pair" and not 0 < smoothing < 1:
            raise ValueError(
                f"The loss 'exo_pair' needs a `label_smoothing` above 0 and below 1, not {smoothing}. Try 1e-3."
            )
        if kind in ("robust", "udpo") and not 0 <= smoothing < 0.5:
            raise ValueError(f"Under {kind!r}, `label_smoothing` is the share of wrong labels. Set it below 0.5.")

    def __call__(self, logprobs: Tensor, ref_logprobs: Tensor, lengths: Tensor) -> Tensor:
        """Return one value per pair. The loss of the batch is the mean of these values.

        With 'aot', 'aot_unpaired' and 'sft', a pair's value also depends on the other pairs.

        Args:
            logprobs: The policy's total log-probabilities of the chosen and the rejected completion, with shape
                `[pairs, 2]`.
            ref_logprobs: The same totals under the reference model.
            lengths: The number of tokens in each completion, with the same shape.
        """
        log_ratios = logprobs - ref_logprobs.detach()
        if self.loss_type == "sft":
            return -logprobs[:, 0] / lengths[:, 0].float().mean()
        if self.loss_type in _LOG_RATIO_LOSSES:
            return self._loss_from_log_ratios(*log_ratios.unbind(-1))
        if self.loss_type == "aot":
            return self._loss_from_gap(_gap(logprobs).sort().values - _gap(ref_logprobs.detach()).sort().values)
        if self.loss_type == "aot_unpaired":
            return self._loss_from_gap(_gap(log_ratios.sort(0).values))
        scores = self._scores(log_ratios)
        return self._loss_from_gap(_gap(scores / lengths if self.loss_type in ("ipo", "sigmoid_norm") else scores))

    def _scores(self, log_ratios: Tensor) -> Tensor:
        """Return f′(ratio) − f′(1) for the selected f-divergence (arXiv 2309.16240)."""
        if self.f_divergence_type == "js_divergence":
            return logsigmoid(log_ratios) + math.log(2)
        alpha = {"reverse_kl": 1, "forward_kl": 0}.get(self.f_divergence_type, self.f_alpha_divergence_coef)
        if alpha == 1:
            return log_ratios
        return ((alpha - 1) * log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / (alpha - 1)

    def _loss_from_gap(self, gap: Tensor) -> Tensor:
        margin, flips = self.beta * gap, self.label_smoothing
        right, wrong = logsigmoid(margin), logsigmoid(-margin)
        match self.loss_type:
            case "hinge":
                return (1 - margin).relu()
            case "ipo":
                return (gap - 0.5 / self.beta).square()
            case "exo_pair":
                return right.exp() * (right - math.log1p(-flips)) + wrong.exp() * (wrong - math.log(flips))
            case "robust":
                return (flips * wrong - (1 - flips) * right) / (1 - 2 * flips)
            case "udpo" if flips:
                odds = flips / (1 - flips)
                return -torch.logaddexp(right, wrong + math.log(odds)) * (1 + odds**0.5) / (1 - odds**0.5)
            case "discopop":
                share = (margin / self.discopop_tau).sigmoid()
                return share * (-margin).clamp(max=_LARGEST_EXPONENT).exp() - (1 - share) * right
            case "aot" | "aot_unpaired":
                return -(1 - flips) * right - flips * wrong
        return -right

    def _loss_from_log_ratios(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta = self.beta
        match self.loss_type:
            case "nca_pair":
                return -logsigmoid(beta * chosen) - (logsigmoid(-beta * chosen) + logsigmoid(-beta * rejected)) / 2
            case "bco_pair":
                return -logsigmoid(beta * chosen) - logsigmoid(-beta * rejected)
            case "sppo_hard":
                return (chosen - 0.5 / beta).square() + (rejected + 0.5 / beta).square()
            case "apo_zero":
                return (-beta * chosen).sigmoid() + (beta * rejected).sigmoid()
        return (beta * chosen).sigmoid() + (beta * (rejected - chosen)).sigmoid()


def aligned_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return WPO's log(p(target) / Σ p²) for each row of `[tokens, vocabulary]` logits (arXiv 2406.11827)."""
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, targets.unsqueeze(-1)).squeeze(-1) - (2 * logprobs).logsumexp(-1)


def _gap(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
