"""The options of `DPOTrainer`."""

import math
from dataclasses import dataclass, field

from umbel.config.options import FRACTION, POSITIVE, Rule, option
from umbel.config.rows import RowConfig
from umbel.losses.dpo import SMOOTHED, SORTING, DPOLoss, DPOLossType, FDivergence
from umbel.trainers.preference.config import PreferenceConfig

_FINITE = Rule(math.isfinite, "finite")
_ALL_FINITE = Rule(lambda weights: all(map(math.isfinite, weights)), "a list of finite numbers")
_ALPHA = Rule(lambda config: config.f_divergence_type == "alpha_divergence", "`f_divergence_type='alpha_divergence'`")


def _with_loss(*names: str) -> Rule:
    return Rule(lambda config: any(name in config.loss_type for name in names), f"a `loss_type` among {list(names)}")


@dataclass
class DPOConfig(RowConfig, PreferenceConfig):
    """The options of `DPOTrainer`, with the names and defaults of TRL's `DPOConfig`."""

    _fixed_once_built = RowConfig._fixed_once_built | PreferenceConfig._fixed_once_built

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"],
        metadata={
            "help": "The preference loss, such as 'sigmoid' (standard DPO), 'ipo' or 'hinge'. If several are given, "
            "they are summed with `loss_weights`."
        },
    )
    loss_weights: list[float] | None = option(
        None, "The weight of each loss in `loss_type`. By default, every weight is 1.", _ALL_FINITE
    )
    label_smoothing: float = option(
        0.0,
        "The assumed fraction of pairs whose preference label is wrong. Only the 'exo_pair', 'robust', 'udpo', 'aot' "
        "and 'aot_unpaired' losses use it.",
        FRACTION,
        _with_loss(*SMOOTHED),
    )
    ld_alpha: float | None = option(
        None,
        "The weight, as in LD-DPO, of the tokens by which the longer completion of a pair exceeds the shorter one. 0 "
        "ignores those tokens, and 1 or None counts them in full.",
        FRACTION,
    )
    f_divergence_type: FDivergence = option(
        "reverse_kl",
        "The f-divergence that keeps the policy close to the reference model. 'reverse_kl' is standard DPO.",
    )
    f_alpha_divergence_coef: float = option(
        0.5,
        "The α of `f_divergence_type='alpha_divergence'`. 0 gives the forward KL, and 1 gives the reverse KL.",
        _FINITE,
        _ALPHA,
    )
    use_weighting: bool = option(
        False, "Whether to weight each pair's loss by how likely the policy is to generate its completions, as in WPO."
    )
    discopop_tau: float = option(
        0.05,
        "The temperature τ with which the 'discopop' loss blends its logistic and exponential terms.",
        POSITIVE,
        _with_loss("discopop"),
    )
    disable_dropout: bool = option(True, "Whether to disable dropout in the model during training.")

    def check(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if not self.loss_type:
            raise ValueError("`loss_type` is empty. Name at least one loss, such as 'sigmoid'.")
        super().check()
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(f"`loss_weights` is {self.loss_weights}. Give one weight for each of {self.loss_type}.")
        if any(loss.loss_type in SORTING and self.use_weighting for loss, _ in self.losses):
            raise ValueError("Sorting in the AOT losses breaks up the pairs. Turn `use_weighting` off.")

    @property
    def losses(self) -> list[tuple[DPOLoss, float]]:
        """The configured losses, each paired with its weight."""
        names: list[DPOLossType] = self.loss_type  # type: ignore[assignment]
        shared = self.beta, self.label_smoothing, self.f_divergence_type, self.f_alpha_divergence_coef
        weights = self.loss_weights or [1.0] * len(names)
        return [(DPOLoss(name, *shared, self.discopop_tau), each) for name, each in zip(names, weights, strict=True)]
