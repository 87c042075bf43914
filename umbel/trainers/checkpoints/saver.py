"""`Saver`, which writes and reads Umbel's part of a checkpoint and coordinates the ranks while it does."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from umbel.config.base import BaseConfig
from umbel.data.rows import PLACE
from umbel.learning.learner import Learner
from umbel.modeling.own_heads import load_heads
from umbel.modeling.towers import beside_language_model
from umbel.report.record import RECORD_FILE, UNSAVED_RECORD_FILE, read_record, write_record
from umbel.saving.folder import finish_replacing, holds_model
from umbel.trainers.base.source import Source
from umbel.trainers.checkpoints.folder import RunFolder, seal, unseal
from umbel.trainers.checkpoints.inputs import REFERENCE, TRAINED, compare_inputs, model_summary
from umbel.trainers.checkpoints.machines import Machines
from umbel.trainers.checkpoints.record import RunRecord
from umbel.trainers.checkpoints.state import load_state, save_state
from umbel.trainers.checkpoints.weights import is_text_only, names_from_text_class
from umbel.utils.files import explaining_full_disk

logger = logging.getLogger(__name__)

REFERENCE_FILE = "umbel_reference.safetensors"
ACCUMULATION, BATCH_SIZE = "gradient_accumulation_steps", "batch size × processes"
_INPUTS, _TEXT_ONLY = "umbel/inputs", "umbel/text_only"
_WEIGHT_SUMMARIES = (REFERENCE, "the teacher", "the frozen part of the model")


@dataclass
class Saver:
    """The writer and reader of Umbel's part of each checkpoint. Every rank calls each method together.

    Attributes:
        folder_existed: Whether `output_dir` existed before the trainer was built. If not, its name may be a typo.
        shape: The trainer, the distributed backend and the batch sizes. A resumed run must have the same.
        inputs: A summary of the run's other inputs. A resumed run reports those that differ.
        changed: The names of the inputs that differ from those of the resumed checkpoint.
        resumed_attempt: The id, in the run's logs, of the attempt that wrote that checkpoint, if it is known.
        step: The last step that does not need saving.
        is_text_only: Whether the run began without the model's vision tower, so that its optimizer lacks those
            parameters.
    """

    args: BaseConfig
    learner: Learner
    record: RunRecord
    folder_existed: bool
    shape: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    resumed_attempt: str | None = None
    step: int = 0
    is_text_only: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.args.output_dir)

    @cached_property
    def machines(self) -> Machines:
        return Machines.probe(self.learner.ranks, self.folder, self.args.local_process_index == 0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Check that the machines' storage suits the run, and lock `output_dir` on each."""
        vars(self).pop("machines", None)  # `output_dir` may have changed since the last run.
        self._require_usable_storage()
        with ExitStack() as lock:
            self._on_keepers(lambda: lock.enter_context(self.folder.locked()))
            yield

    def find(self, checkpoint: str | Path | bool | None) -> Path | None:
        """Return the checkpoint folder that `resume_from_checkpoint` refers to, or None to start a new run."""
        if checkpoint:
            self.machines.reconcile()
        if checkpoint == "auto":
            checkpoint = not self.learner.ranks.from_main(lambda: self.folder.is_unsaved)
        if checkpoint is True and self.learner.ranks.from_main(lambda: self.folder_existed and self.folder.is_unsaved):
            logger.warning("%s holds no checkpoint yet, so the run begins at its first step.", self.folder.path)
            return None
        if checkpoint is True:
            checkpoint = self.folder.path / self.learner.ranks.from_main(self.folder.last_whole_checkpoint).name
        if not checkpoint:
            return None
        self.machines.require_same(Path(checkpoint))
        return Path(checkpoint)

    def start(self, folder: Path | None, source: Source[Any]) -> dict[str, Any]:
        """Begin a run, from the checkpoint `folder` if there is one, and return the trainer's stored state."""
        self.changed, self.resumed_attempt = set(), None
        self.step = json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"] if folder else 0
        state = self._load(folder, source) if folder else {}
        self._on_keepers(lambda: finish_replacing(self.folder.path))
        self._on_keepers(lambda: self.folder.begin(folder))
        return state

    def write_record(self, record: dict[str, Any]) -> None:
        """Write the record of a run that has not saved a model yet. Only a rank that saves files calls this."""
        run = self.folder.path
        write_record(run / (UNSAVED_RECORD_FILE if holds_model(run) else RECORD_FILE), record)

    def require_own_folder(self) -> None:
        """Raise if saving in `output_dir` could replace a model that the run reads.

        Those files are still needed, as an adapter's base model or as the reference of a resumed run.
        """
        models, folder = self.record.models, self.folder.path.resolve()
        frozen = [models["model"].get("base", {}), *models.get("teachers", {}).values()]
        frozen += [models["reference"]] if not models.get("reference", {"is_copy": True})["is_copy"] else []
        paths = [Path(each["path"]) for each in frozen if each.get("path")]
        # A checkpoint may be moved if the run needs its name, or deleted under `save_total_limit`.
        is_in_checkpoint = any(each.parent == folder and each.name.startswith(PREFIX_CHECKPOINT_DIR) for each in paths)
        if is_in_checkpoint or folder in paths or str(folder) == models["model"]["path"]:
            raise ValueError(
                f"`output_dir` is {self.folder.path}, which holds a model that this run starts from or uses for "
                "scoring. Saving there would replace it. Choose another `output_dir`."
            )

    @contextmanager
    def saving(self, folder: Path, state: dict[str, Any], best_step: int | None) -> Iterator[None]:
        """Write Umbel's files, and then let Trainer write its own in this block.

        Umbel's come first because Trainer ends by pushing the folder to the Hub.
        """
        if best_step:  # Trainer would mistake another run's checkpoint of that step for the best one.
            self._on_keepers(lambda: self.folder.make_room(folder.with_name(f"{PREFIX_CHECKPOINT_DIR}-{best_step}")))
        reference = self.learner.reference
        self._on_keepers(lambda: self.folder.make_room(folder))
        self._on_keepers(lambda: unseal(folder))
        with explaining_full_disk(folder):
            if reference and reference.is_in_checkpoints:
                self.learner.ranks.run(lambda: reference.save(folder / REFERENCE_FILE, self.args.should_save))
            ours = {_INPUTS: self.inputs} | ({_TEXT_ONLY: True} if self.is_text_only else {})
            self._on_main(lambda: save_state(folder, self.shape, state | ours))
            with self.keeping_all():
                yield
        self.machines.distribute(folder)

    def seal(self, folder: Path) -> None:
        self.machines.collect(folder / f"rng_state_{self.args.process_index}.pth")
        self._on_main(lambda: seal(folder))

    @contextmanager
    def keeping_all(self) -> Iterator[None]:
        """Hide `save_total_limit` from Trainer, which would also delete the checkpoints of other runs."""
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            yield
        finally:
            self.args.save_total_limit = limit

    def prune(self, *needed: str | Path | None) -> None:
        self._on_keepers(lambda: self.folder.prune(self.args.save_total_limit, *needed))

    def _load(self, folder: Path, source: Source[Any]) -> dict[str, Any]:
        """Check a checkpoint against this run, restore the reference and the heads, and return the trainer's state."""
        shape, state = load_state(folder)
        sizes = {name: self.shape.get(name, 0) for name in (ACCUMULATION, BATCH_SIZE)}
        if shape.get(ACCUMULATION, 0) * shape.get(BATCH_SIZE, 0) == math.prod(sizes.values()) > 0:
            converted = source.for_other_batches(state["source"], Fraction(sizes[ACCUMULATION], shape[ACCUMULATION]))
            if converted is not None:
                shape, state["source"] = shape | sizes, converted
        if changed := [f"{name} = {value}" for name, value in shape.items() if self.shape.get(name) != value]:
            raise ValueError(
                f"{folder} was trained with {', '.join(changed)}, and its state is valid only with that. "
                "Restore that, or pass the folder as `model` and train afresh."
            )
        model, inputs, renamed = self.learner.model, state.pop(_INPUTS, {}), {}
        if is_text_only(folder, model):
            renamed = names_from_text_class(model)
            # These summaries were made without the vision tower.
            inputs = {name: value for name, value in inputs.items() if name not in _WEIGHT_SUMMARIES}
        if state.pop(_TEXT_ONLY, False) or renamed:
            self._train_text_only(folder)
        record = read_record(folder)
        self._restore_reference(folder, record or {}, inputs.get(REFERENCE), renamed)
        self.changed = compare_inputs(folder, inputs, self.inputs)
        self.record.resume(record, folder, self.step)
        self.resumed_attempt = record["attempt"] if record else None
        if self.args.ignore_data_skip:
            state["source"].pop(PLACE, None)
        load_heads(model, folder)
        return state

    def _restore_reference(
        self, folder: Path, record: dict[str, Any], summary: str | None, renamed: dict[str, str]
    ) -> None:
        """Restore the run's original reference, unless `ref_model` was passed.

        It is restored even if the trainer was built from another model, such as the checkpoint itself.
        """
        reference, ours, stored = self.learner.reference, self.record.models.get("reference"), record.get("reference")
        has_file = bool(reference and reference.is_in_checkpoints and (folder / REFERENCE_FILE).exists())
        if reference and has_file:
            reference.load(folder / REFERENCE_FILE, renamed)
        if not ours or not ours["is_copy"]:
            return
        is_own = ours["path"] == str(folder.resolve())
        differs = is_own or bool(stored and stored["checksum"] != ours["checksum"])
        is_known = has_file or (not is_own and summary in (None, self.inputs[REFERENCE]))
        if reference and stored and differs and not has_file and not hasattr(self.learner.model, "peft_config"):
            with suppress(OSError):
                if name := stored["path"] or stored["name"]:
                    reference.replace_by(name, stored["revision"])
                    is_known = reference.summary == summary
        if not is_known:
            original = f" ({stored['name']})" if stored and stored["name"] else ""
            raise ValueError(
                f"The run in {folder} used a different reference from the model that this trainer was built from, "
                f"and that reference{original} cannot be restored. Build the trainer from the run's original model, "
                "and pass the checkpoint only as `resume_from_checkpoint`. To change the reference, pass `ref_model`."
            )
        self.inputs[REFERENCE] = summary or self.inputs[REFERENCE]
        self.record.models["reference"] = stored if stored and differs else ours

    def _train_text_only(self, folder: Path) -> None:
        model, self.is_text_only = self.learner.model, True
        logger.warning("The run in %s trained the language model alone, so the vision tower stays frozen.", folder)
        for parameter in beside_language_model(model):
            parameter.requires_grad_(False)
        self.inputs[TRAINED] = model_summary(model, None)[TRAINED]

    def _require_usable_storage(self) -> None:
        machines, path = self.machines, self.folder.path
        if not machines.share_folder and self.learner.parallelism.shards_checkpoints:
            raise ValueError(
                f"The machines do not share `output_dir` ({path}). Under FSDP2 and DeepSpeed, each rank writes a part "
                "of every checkpoint, so no machine would hold one that can be resumed. Put `output_dir` on storage "
                "that all machines mount, or train with DDP, which needs no shared storage."
            )
        if self.args.save_on_each_node and len(machines.keepers) < machines.count:
            raise ValueError(
                f"Several machines share `output_dir` ({path}), and with `save_on_each_node` they would overwrite each "
                "other's files. Remove `save_on_each_node`."
            )

    def _on_main(self, work: Any) -> None:
        self.learner.ranks.run(lambda: work() if self.learner.ranks.is_main else None)

    def _on_keepers(self, work: Any) -> None:
        is_keeper = self.machines.is_keeper
        self.learner.ranks.run(lambda: work() if is_keeper else None)
