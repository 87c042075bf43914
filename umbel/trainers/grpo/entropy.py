"""The weight of the entropy bonus."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from umbel import losses
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import Sample
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics


class EntropyControl:
    """Under `use_adaptive_entropy`, the weight adapts to the entropy of the step before."""

    coef: float
    _given: float
    _is_low: bool

    def __init__(self, args: GRPOConfig, ranks: Ranks) -> None:
        self._args = args
        self._ranks, self._seen = ranks, dict[Sample, Tensor]()
        self.load_state_dict({})

    @property
    def weight(self) -> float:
        if self._args.entropy_coef != self._given:  # a script has set it, so it adapts from there
            self.coef = self._given = self._args.entropy_coef
        if not self._args.use_adaptive_entropy:
            return self._args.entropy_coef
        return self.coef if self._is_low else 0.0

    def observe(self, samples: list[Sample], entropy: Tensor, mask: Tensor) -> None:
        """A sample counts once, even if its pack runs again after running out of memory."""
        if self._args.use_adaptive_entropy:
            sums = torch.stack([torch.where(mask, entropy.detach(), 0.0).sum(-1), mask.sum(-1)], dim=1)
            self._seen |= zip(samples, sums, strict=True)

    def end_step(self) -> None:
        args, step, seen, self._seen = self._args, Metrics(self._ranks), list(self._seen.values()), {}
        if seen:
            step.ratio("entropy", *torch.stack(seen).sum(0))
        if args.use_adaptive_entropy and (entropy := step.flush().get("entropy")) is not None:
            bounds = (args.entropy_coef_min, args.entropy_coef_max)
            self.coef = losses.adapt_entropy_coef(
                self.coef, entropy, args.entropy_target, args.entropy_coef_delta, bounds
            )
            self._is_low = entropy <= args.entropy_target

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "is_low": self._is_low}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.coef = state.get("coef", self._args.entropy_coef)
        self._given = self._args.entropy_coef
        self._is_low = state.get("is_low", False)
