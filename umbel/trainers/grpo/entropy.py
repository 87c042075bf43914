"""The weight of the entropy bonus."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from umbel import losses
from umbel.trainers.grpo.config import GRPOConfig
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics


class EntropyControl:
    """Under `use_adaptive_entropy`, the weight adapts to the entropy of the step before."""

    coef: float
    _given: float
    _is_low: bool

    def __init__(self, args: GRPOConfig, ranks: Ranks) -> None:
        self._args = args
        self._step = Metrics(ranks)
        self.load_state_dict({})

    @property
    def weight(self) -> float:
        if self._args.entropy_coef != self._given:  # a script has set it, so it adapts from there
            self.coef = self._given = self._args.entropy_coef
        if not self._args.use_adaptive_entropy:
            return self._args.entropy_coef
        return self.coef if self._is_low else 0.0

    def observe(self, entropy: Tensor, mask: Tensor) -> None:
        if self._args.use_adaptive_entropy:
            self._step.mean("entropy", entropy, mask)

    def end_step(self) -> None:
        args = self._args
        if args.use_adaptive_entropy and (entropy := self._step.flush().get("entropy")) is not None:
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
