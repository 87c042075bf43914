"""What Umbel adds to Trainer's checkpoints, and the order in which every rank writes and reads it."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from umbel.modeling.own_heads import load_heads
from umbel.modeling.towers import beside_language_model
from umbel.trainers.base import checkpoints
from umbel.trainers.base.config import BaseConfig
from umbel.trainers.base.folder import RunFolder
from umbel.trainers.base.inputs import TRAINED, compare_inputs, model_summary
from umbel.trainers.base.passes import Passes
from umbel.trainers.base.source import PLACE
from umbel.trainers.base.state import load_state, save_state
from umbel.trainers.base.text_only import is_text_only, present_names

logger = logging.getLogger(__name__)

REFERENCE_FILE = "umbel_reference.safetensors"
_INPUTS, _TEXT_ONLY = "umbel/inputs", "umbel/text_only"
_WEIGHT_SUMMARIES = ("the reference", "the teacher", "the frozen part of the model")


@dataclass
class Saver:
    """Every rank calls each method together.

    Attributes:
        shape: The trainer, the engine and the batch sizes. A resume must have the same.
        inputs: What else the run was given. A resume says what differs.
        step: The last one that needs no saving.
        is_text_only: Whether the run began without the model's vision tower, so that its optimizer lacks that.
    """

    args: BaseConfig
    passes: Passes
    shape: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    is_text_only: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.args.output_dir)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as lock:
            ranks = self.passes.ranks
            ranks.run(lambda: lock.enter_context(self.folder.locked()) if ranks.is_main else None)
            yield

    def find(self, checkpoint: str | Path | bool | None) -> Path | None:
        """The folder that `resume_from_checkpoint` means."""
        if checkpoint is True:
            return self.passes.ranks.from_main(self.folder.last_whole_checkpoint)
        if not checkpoint:
            return None
        checkpoints.require_whole(Path(checkpoint))
        return Path(checkpoint)

    def start(self, folder: Path | None) -> dict[str, Any]:
        """Begin a run, from this checkpoint if any. Return the trainer's state."""
        state = self._load(folder) if folder else {}
        self.step = json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"] if folder else 0
        self._on_writers(lambda: self.folder.begin(folder))
        return state

    @contextmanager
    def saving(self, folder: Path, state: dict[str, Any], best_step: int | None) -> Iterator[None]:
        """Around Trainer's part, which ends by pushing the folder. So ours goes first."""
        if best_step:  # Trainer would take another run's checkpoint of that step for the best
            self._on_writers(lambda: self.folder.make_room(folder.with_name(f"{PREFIX_CHECKPOINT_DIR}-{best_step}")))
        reference = self.passes.reference
        self._on_writers(lambda: self.folder.make_room(folder))
        self._on_writers(lambda: checkpoints.unseal(folder))
        if reference and self.args.sync_ref_model:
            self.passes.ranks.run(lambda: reference.save(folder / REFERENCE_FILE, self.args.should_save))
        ours = {_INPUTS: self.inputs} | ({_TEXT_ONLY: True} if self.is_text_only else {})
        self._on_writers(lambda: save_state(folder, self.shape, state | ours))
        with self.keeping_all():
            yield

    def seal(self, folder: Path) -> None:
        self._on_writers(lambda: checkpoints.seal(folder))

    @contextmanager
    def keeping_all(self) -> Iterator[None]:
        """Trainer would delete other runs' checkpoints too, so it is not told the limit."""
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            yield
        finally:
            self.args.save_total_limit = limit

    def prune(self, *needed: str | Path | None) -> None:
        self._on_writers(lambda: self.folder.prune(self.args.save_total_limit, *needed))

    def _load(self, folder: Path) -> dict[str, Any]:
        """Restore the moving reference and the heads too."""
        shape, state = load_state(folder)
        if changed := [f"{name} = {value}" for name, value in shape.items() if self.shape.get(name) != value]:
            raise ValueError(
                f"{folder} was trained with {', '.join(changed)}, and its state means nothing otherwise. "
                "Restore that, or pass the folder as `model` and train afresh."
            )
        model, inputs, renamed = self.passes.policy.model, state.pop(_INPUTS, {}), {}
        if is_text_only(folder, model):
            renamed = present_names(model)
            inputs = {name: value for name, value in inputs.items() if name not in _WEIGHT_SUMMARIES}  # had no tower
        if state.pop(_TEXT_ONLY, False) or renamed:
            self._train_text_only(folder)
        compare_inputs(folder, inputs, self.inputs)
        if self.args.ignore_data_skip:
            state["source"].pop(PLACE, None)
        if self.passes.reference and self.args.sync_ref_model and (folder / REFERENCE_FILE).exists():
            self.passes.reference.load(folder / REFERENCE_FILE, renamed)
        load_heads(model, folder)
        return state

    def _train_text_only(self, folder: Path) -> None:
        model, self.is_text_only = self.passes.policy.model, True
        logger.warning("The run in %s trained the language model alone, so the vision tower stays frozen.", folder)
        for parameter in beside_language_model(model):
            parameter.requires_grad_(False)
        self.inputs[TRAINED] = model_summary(model, None)[TRAINED]

    def _on_writers(self, work: Any) -> None:
        self.passes.ranks.run(lambda: work() if self.args.should_save else None)
