"""`SyncRefModelCallback`, which is TRL's other way to set `sync_ref_model`."""

from typing import Any

from torch import nn

from umbel.learning.learner import Learner
from umbel.trainers.base.callbacks import AttachedCallback


class SyncRefModelCallback(AttachedCallback):
    """A callback that sets `sync_ref_model` in the trainer's config when the run starts.

    Args:
        ref_model: The trainer's own `ref_model`.
        accelerator: Accepted for compatibility with TRL. The trainer's own is always used.
    """

    def __init__(self, ref_model: nn.Module | None, accelerator: Any = None) -> None:
        self.ref_model, self._is_attached = ref_model, False

    def attach(self, trainer: Any, learner: Learner) -> None:
        if learner.reference is None or self.ref_model is not trainer.ref_model:
            raise ValueError(
                "`SyncRefModelCallback` updates only the trainer's own reference model. Pass `trainer.ref_model`, or "
                "remove the callback. With a trainer that has a reference, you can set `sync_ref_model=True` instead."
            )
        learner.reference.synced_parameters()  # This raises now if they do not match the policy's.
        trainer.args.sync_ref_model = self._is_attached = True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._is_attached:
            raise TypeError("This `SyncRefModelCallback` works only with Umbel's trainers. Use one of those.")
