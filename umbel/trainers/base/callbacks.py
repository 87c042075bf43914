"""`AttachedCallback`, the base of the callbacks that need the trainer or a place in its checkpoints."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from umbel.learning.learner import Learner


class AttachedCallback(TrainerCallback):
    """A callback that gets the trainer at the start of each run. Checkpoints store the main rank's `state_dict`."""

    def attach(self, trainer: Any, learner: Learner) -> None:
        """Prepare for a run, or raise. This is called before the config is checked and the model is sharded."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state at the start of each run. It is empty unless the run resumes."""


def attached_callbacks(trainer: Trainer) -> dict[str, AttachedCallback]:
    """Return the trainer's attached callbacks, each by its key in a checkpoint's state."""
    found: dict[str, AttachedCallback] = {}
    for callback in (each for each in trainer.callback_handler.callbacks if isinstance(each, AttachedCallback)):
        key = f"umbel/callbacks/{type(callback).__name__}"
        found[f"{key}/{sum(each.startswith(f'{key}/') for each in found)}"] = callback
    return found
