"""`BEMACallback`, which keeps a bias-corrected moving average of the weights."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from umbel.learning.learner import Learner
from umbel.modeling.sharding import assign, trained_tensors, whole
from umbel.trainers.base.callbacks import AttachedCallback


@dataclass(eq=False)
class BEMACallback(AttachedCallback):
    """A callback that averages the trained weights, and saves the result in `output_dir/bema` at the end of the run.

    At step t, with s = `lag` + `multiplier` · t, the moving average takes the share s^−`ema_power` of the current
    weights θ. The result is that average plus s^−`bias_power` · (θ − θ₀), where θ₀ is the weights at `update_after`.
    The main process holds three fp32 copies of the trained weights, and so does each checkpoint.

    Attributes:
        update_freq: The number of steps between two updates of the average.
        update_after: The step at which averaging starts.
        min_ema_multiplier: The smallest share that the current weights get in the moving average.
        device: The device that holds the copies.
    """

    update_freq: int = 400
    ema_power: float = 0.5
    bias_power: float = 0.2
    lag: int = 10
    update_after: int = 0
    multiplier: float = 1.0
    min_ema_multiplier: float = 0.0
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.update_freq < 1 or min(self.update_after, self.ema_power, self.bias_power, self.multiplier) < 0:
            raise ValueError(f"Give an `update_freq` of at least 1 and no negative values, unlike {self}.")
        if self.lag + self.multiplier * (self.update_after + self.update_freq) < 1 or self.min_ema_multiplier > 1:
            raise ValueError(
                "The current weights would get a share above 1. Raise `lag`, or lower `min_ema_multiplier`."
            )
        self._trainer: Any = None
        self._copies: dict[str, dict[str, Tensor]] = {}

    def attach(self, trainer: Any, learner: Learner) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return dict(self._copies)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keeps = self._trainer.args.should_save
        self._copies = {
            kind: {name: each.to(self.device) for name, each in tensors.items() if keeps}
            for kind, tensors in state.items()
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            raise TypeError("This `BEMACallback` works only with Umbel's trainers. Use one of those.")
        if state.max_steps < (first := self.update_after + self.update_freq):
            warnings.warn(
                f"`BEMACallback` first updates its average at step {first}, but the run has {state.max_steps} steps, "
                "so it will save nothing. Lower `update_freq` or `update_after`.",
                stacklevel=2,
            )
        if state.global_step >= self.update_after and not self._copies:
            if state.global_step > self.update_after:
                warnings.warn("The checkpoint has no average, so `BEMACallback` starts from its weights.", stacklevel=2)
            self._start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (steps := state.global_step - self.update_after) == 0:
            self._start()
        elif steps > 0 and steps % self.update_freq == 0:
            time = self.lag + self.multiplier * state.global_step
            share, correction = max(time**-self.ema_power, self.min_ema_multiplier), time**-self.bias_power
            self._copies["result"] = weights = self._weights()
            for name, weight in weights.items():
                average = self._copies["average"][name].lerp_(weight, share)
                weight.sub_(self._copies["start"][name]).mul_(correction).add_(average)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Save the result in the trainer's own way, by swapping it into the model for that time."""
        if (result := self._copies.get("result")) is None:
            return
        trainer, held = self._trainer, []
        try:
            for name, tensor in trained_tensors(trainer.model).items():
                held.append((tensor, whole(tensor).to("cpu", copy=True)))
                value = trainer.ranks.from_main(lambda name=name: result[name].cpu() if args.should_save else None)
                assign(tensor, value.to(tensor.device, tensor.dtype))
            trainer.save_model(str(Path(args.output_dir) / "bema"), _internal_call=True)
        finally:
            for tensor, value in held:
                assign(tensor, value.to(tensor.device))

    def _start(self) -> None:
        start = self._weights()
        self._copies = {"start": start, "average": {name: each.clone() for name, each in start.items()}}

    def _weights(self) -> dict[str, Tensor]:
        """Return a copy of the trained weights on each rank that saves files. Every rank must call this."""
        self._copies.pop("result", None)  # It is about to be replaced, and would be a fourth copy.
        gathering = ((name, whole(each)) for name, each in trained_tensors(self._trainer.model).items())
        keeps = self._trainer.args.should_save
        return {name: each.to(self.device, torch.float32, copy=True) for name, each in gathering if keeps}
