"""Keeping a long run alive: a step whose gradient is not finite is skipped."""

import logging
from typing import Any

import torch

from umbel.utils.metrics import Metrics

logger = logging.getLogger(__name__)

_SKIPS_TO_STOP = 10


class GradientGuard:
    """Decides whether an optimizer step may go ahead. Every rank must judge the same gradient."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._skipped = self._running = 0

    def allows(self, is_finite: bool) -> bool:
        self._running = 0 if is_finite else self._running + 1
        if is_finite:
            return True
        self._skipped += 1
        self._metrics.extreme("skipped_steps", "max", self._skipped)
        if self._running == _SKIPS_TO_STOP:
            raise FloatingPointError(
                f"The gradient was not finite for {_SKIPS_TO_STOP} steps running. None of them changed the weights. "
                "Check any loss of your own, or resume from an earlier checkpoint with a lower `learning_rate`."
            )
        logger.warning("The gradient is not finite, so this step leaves the weights as they are.")
        return False

    def watch_deepspeed(self, engine: Any) -> None:
        """DeepSpeed steps inside the backward pass, and looks for overflow only under fp16."""
        step, zero = engine.step, engine.optimizer
        if engine.fp16_enabled() or not hasattr(zero, "has_overflow"):
            return

        def drop_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            if self.allows(not zero.has_overflow()):
                return step(*args, **kwargs)
            with zero.optimizer.register_step_pre_hook(drop_gradients):  # the rest of its step still has to clean up
                return step(*args, **kwargs)

        engine.step = guarded_step
