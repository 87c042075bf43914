"""What Umbel adds to Trainer's checkpoints, and the order in which every rank writes and reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.modeling.own_heads import load_heads
from umbel.trainers.base import checkpoints
from umbel.trainers.base.config import BaseConfig
from umbel.trainers.base.passes import Passes
from umbel.trainers.base.source import PLACE
from umbel.trainers.base.state import load_state, save_state

REFERENCE_FILE = "umbel_reference.safetensors"


@dataclass
class Saver:
    """Every rank calls each method together."""

    args: BaseConfig
    passes: Passes

    def find(self, checkpoint: str | Path | bool | None) -> Path | None:
        """The folder that `resume_from_checkpoint` means."""
        if checkpoint is True:
            return self.passes.ranks.from_main(lambda: checkpoints.last_whole_checkpoint(Path(self.args.output_dir)))
        if not checkpoint:
            return None
        checkpoints.require_whole(Path(checkpoint))
        return Path(checkpoint)

    def load(self, folder: Path, shape: dict[str, Any]) -> dict[str, Any]:
        """Restore the moving reference and the heads, and return the trainer's state."""
        stored_shape, state = load_state(folder)
        if changed := [f"{name} = {value}" for name, value in stored_shape.items() if shape.get(name) != value]:
            raise ValueError(
                f"{folder} was trained with {', '.join(changed)}, and its state means nothing otherwise. "
                "Restore that, or pass the folder as `model` and train afresh."
            )
        if self.args.ignore_data_skip:
            state["source"].pop(PLACE, None)
        if self.passes.reference and self.args.sync_ref_model and (folder / REFERENCE_FILE).exists():
            self.passes.reference.load(folder / REFERENCE_FILE)
        load_heads(self.passes.policy.model, folder)
        return state

    def begin(self, folder: Path, shape: dict[str, Any], state: dict[str, Any]) -> None:
        """Ours goes first: Trainer's part ends by pushing the folder and deleting older ones."""
        ranks, reference, writes = self.passes.ranks, self.passes.reference, self.args.should_save
        ranks.run(lambda: checkpoints.unseal(folder) if writes else None)
        if reference and self.args.sync_ref_model:
            ranks.run(lambda: reference.save(folder / REFERENCE_FILE, writes))
        ranks.run(lambda: save_state(folder, shape, state) if writes else None)

    def finish(self, folder: Path) -> None:
        self.passes.ranks.run(lambda: checkpoints.seal(folder) if self.args.should_save else None)
