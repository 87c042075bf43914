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
    """TRL's `DPOConfig`, by the same names and defaults."""

    _fixed_once_built = RowConfig._fixed_once_built | PreferenceConfig._fixed_once_built

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"], metadata={"help": "One loss or several, which are added up."}
    )
    loss_weights: list[float] | None = option(None, "The weight of each of those. By default, 1.", _ALL_FINITE)
    label_smoothing: float = option(
        0.0, "The share of pairs that are taken to be labelled wrongly.", FRACTION, _with_loss(*SMOOTHED)
    )
    ld_alpha: float | None = option(
        None, "The weight of a completion's tokens past the length of the other in its pair.", FRACTION
    )
    f_divergence_type: FDivergence = option("reverse_kl", "The divergence that holds the policy to its reference.")
    f_alpha_divergence_coef: float = option(0.5, "Its α. 0 is the forward KL, and 1 the reverse.", _FINITE, _ALPHA)
    use_weighting: bool = option(False, "Weigh each pair by how likely the policy is to write it, as in WPO.")
    discopop_tau: float = option(0.05, "The temperature of DiscoPOP's blend.", POSITIVE, _with_loss("discopop"))
    disable_dropout: bool = option(True, "Turn the model's dropout off in the training pass too.")

    def check(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if not self.loss_type:
            raise ValueError("`loss_type` is empty. Name at least one loss, such as 'sigmoid'.")
        super().check()
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(f"`loss_weights` is {self.loss_weights}. Give one weight for each of {self.loss_type}.")
        if any(loss.loss_type in SORTING and self.use_weighting for loss, _ in self.losses):
            raise ValueError("The AOT losses sort the pairs apart, so none has a weight. Turn `use_weighting` off.")

    @property
    def losses(self) -> list[tuple[DPOLoss, float]]:
        """Each with its weight."""
        names: list[DPOLossType] = self.loss_type  # type: ignore[assignment]
        shared = self.beta, self.label_smoothing, self.f_divergence_type, self.f_alpha_divergence_coef
        weights = self.loss_weights or [1.0] * len(names)
        return [(DPOLoss(name, *shared, self.discopop_tau), each) for name, each in zip(names, weights, strict=True)]
