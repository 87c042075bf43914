"""The weight of the entropy bonus."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from umbel import losses
from umbel.trainers.base.settings import ConfigAttributes
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import Sample
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics


class EntropyControl:
    """The coefficient of the entropy bonus. Under `use_adaptive_entropy`, it adapts to the previous step's entropy."""

    _coef: float
    _given: float
    _is_low: bool

    def __init__(self, args: GRPOConfig, ranks: Ranks) -> None:
        self._args = args
        self._ranks, self._seen = ranks, dict[Sample, Tensor]()
        self.load_state_dict({})

    @property
    def coef(self) -> float:
        """The adapted coefficient. If a script has changed `entropy_coef`, it adapts from the new value."""
        if self._args.entropy_coef != self._given:
            self.restart()
        return self._coef if self._args.use_adaptive_entropy else self._given

    @property
    def weight(self) -> float:
        """The bonus's weight in this step. An adaptive bonus applies only while the entropy is at most its target."""
        return self.coef if self._is_low or not self._args.use_adaptive_entropy else 0.0

    def restart(self) -> None:
        """Restart the adaptation from the config's `entropy_coef`."""
        self._coef = self._given = self._args.entropy_coef

    def observe(self, samples: list[Sample], entropy: Tensor, mask: Tensor) -> None:
        """Record the entropy of a pack's samples.

        A sample counts once, even if its pack is retried for lack of memory.
        """
        if self._args.use_adaptive_entropy:
            sums = torch.stack([torch.where(mask, entropy.detach(), 0.0).sum(-1), mask.sum(-1)], dim=1)
            self._seen |= zip(samples, sums, strict=True)

    def end_step(self) -> None:
        args, step, seen, self._seen = self._args, Metrics(self._ranks), list(self._seen.values()), {}
        if seen:
            step.ratio("entropy", *torch.stack(seen).sum(0))
        if args.use_adaptive_entropy and (entropy := step.flush().get("entropy")) is not None:
            bounds = (args.entropy_coef_min, args.entropy_coef_max)
            self._coef = losses.adapt_entropy_coef(
                self.coef, entropy, args.entropy_target, args.entropy_coef_delta, bounds
            )
            self._is_low = entropy <= args.entropy_target

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "is_low": self._is_low}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._coef = state.get("coef", self._args.entropy_coef)
        self._given = self._args.entropy_coef
        self._is_low = state.get("is_low", False)


class AdaptiveEntropyAttribute(ConfigAttributes):
    """A mixin that makes `trainer.entropy_coef` the adapted coefficient, as in TRL.

    The config keeps the initial value.
    """

    _entropy: EntropyControl

    def _read_option(self, field: str) -> Any:
        return self._entropy.coef if field == "entropy_coef" else super()._read_option(field)

    def _write_option(self, field: str, value: Any) -> None:
        super()._write_option(field, value)
        if field == "entropy_coef":
            self._entropy.restart()
