"""The overrides of Trainer's methods for saving and loading. `Saver` handles the checkpoint files themselves."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from umbel.data.replies import reply_stop_ids
from umbel.data.template import RunDate
from umbel.learning.adapters import load_named_adapters
from umbel.learning.logs import RunLog
from umbel.learning.memory import MemoryPlan
from umbel.learning.parallelism import Parallelism
from umbel.learning.policy import load_options
from umbel.learning.processor import StoredProcessor
from umbel.modeling.own_heads import head_weights, load_heads
from umbel.report.record import UNSAVED_RECORD_FILE
from umbel.report.text import visible
from umbel.saving.folder import replace_card
from umbel.saving.model import SavedModel, card_text, write_model
from umbel.saving.verify import probe_ids, probe_logprobs
from umbel.trainers.base.callbacks import attached_callbacks
from umbel.trainers.base.pushing import PushingTrainer
from umbel.trainers.base.safeguards import Snapshot, Termination
from umbel.trainers.base.settings import Settings, require_model
from umbel.trainers.checkpoints.inputs import follow_options, hyperparameters, inherit_state
from umbel.trainers.checkpoints.record import RunRecord
from umbel.trainers.checkpoints.saver import Saver
from umbel.trainers.checkpoints.weights import as_text_class, is_text_only, load_weights
from umbel.utils.distributed import Ranks
from umbel.utils.models import base_model

CHANGES, MEMORY, DATE = "umbel/changes", "umbel/memory", "umbel/date"


class SavingTrainer(PushingTrainer):
    """The part of `BaseTrainer` that writes and reads models and checkpoints, also when a run ends early."""

    algorithm: ClassVar[str | None] = None
    control: TrainerControl
    memory_plan: MemoryPlan
    ranks: Ranks
    _date: RunDate
    _log: RunLog
    _parallelism: Parallelism
    _processor: StoredProcessor | None
    _record: RunRecord
    _saver: Saver
    _settings: Settings
    _termination: Termination
    _before_loading: Callable[[], None] | None = None
    _card: Mapping[str, Any] = {}
    _head_weights: dict[str, Tensor]
    _checkpoint: Path | None = None  # This is set while the checkpoint is being written.
    _last_saved: Path | None = None
    _to_save: Snapshot | None = None

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Create the scheduler, and run `_before_loading`.

        This is Trainer's last call after FSDP2 or DeepSpeed has wrapped the model and before a checkpoint is loaded.
        """
        scheduler = super().create_scheduler(*args, **kwargs)
        if self._before_loading:
            self._before_loading()
        return scheduler

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save a model that `from_pretrained` can load, and verify it.

        Any other model in the folder is moved to the subfolder `_earlier`. If the model is sharded, every rank must
        call this.
        """
        require_model(self)
        self._head_weights = head_weights(self.model)
        if self._parallelism.shards_weights:
            self._save(output_dir, self._parallelism.whole_state(self.model, keeps=self.args.should_save))
        else:
            super().save_model(output_dir, _internal_call=True)
        if not _internal_call and Path(output_dir or self.args.output_dir) == Path(self.args.output_dir):
            self.create_model_card()  # A subclass may override this method.
        if self.args.push_to_hub and not _internal_call:
            self._is_just_saved = Path(output_dir or self.args.output_dir) == Path(self.args.output_dir)
            try:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
            finally:
                self._is_just_saved = False

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **_: Any
    ) -> None:
        """Write the model card to README.md in `output_dir`.

        `save_model` and `push_to_hub` also write the card, and reuse the arguments given here.
        """
        given = {"name": model_name, "dataset": dataset_name, "tags": [tags] if isinstance(tags, str) else tags}
        self._card = {**self._card, **{name: value for name, value in given.items() if value}}
        if self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            replace_card(folder, card_text(self._run_record(), folder, self._card_keywords()), self._writer)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print metrics as Trainer does, but escape control characters, because the names may come from the dataset."""
        super().log_metrics(split, {visible(name): value for name, value in metrics.items()})

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if not self.args.should_save:
            return
        folder, record = Path(output_dir or self.args.output_dir), self._run_record()
        if hasattr(self.model, "peft_config"):
            if str(folder.resolve()) == record["model"].get("base", {}).get("path"):
                raise ValueError(f"{folder} holds this adapter's base model. Save the adapter in another folder.")
            record["probe"] = self._probe()
        saved = SavedModel(
            self.model,
            [each for each in (self.processing_class, self._processor) if each is not None],
            self._stop_ids(),
            record,
            state_dict,
            self.__dict__.pop("_head_weights", {}),
            self.args,
            load_options(self.args),
            self._card_keywords(),
            self._last_saved,
        )
        is_checkpoint = folder == self._checkpoint
        write_model(saved, folder, None if is_checkpoint else self._writer, verifies=not is_checkpoint)
        (folder / UNSAVED_RECORD_FILE).unlink(missing_ok=True)

    def _stop_ids(self) -> tuple[int, ...]:
        """Return the token ids that end a reply during training."""
        options = getattr(self.args, "chat_template_kwargs", None)
        return reply_stop_ids(base_model(self.model), self._tokenizer, options)

    def _user_code(self) -> dict[str, Any]:
        """Return the user's reward functions, tools and other code for the run record, as a list for each kind."""
        return {}

    def _run_record(self) -> dict[str, Any]:
        if not self._record.has_begun:
            self._record.begin(self, self._user_code())
        return self._record.as_dict(self, self._log.writer.attempt)

    def _probe(self) -> dict[str, Any] | None:
        """Score a short text, so that a merged model can later be compared with this one.

        Return None for a sharded model, which one rank cannot run alone.
        """
        if not self._parallelism.shards_weights:
            with suppress(torch.OutOfMemoryError), self._parallelism.autocast():
                ids = probe_ids(self._tokenizer)
                is_fp32 = not self._parallelism.precision and self._record.models["model"]["dtype"] == "float32"
                return {"ids": ids, "logprobs": probe_logprobs(self.model, ids), "is_fp32": is_fp32}
        return None

    def _card_keywords(self) -> dict[str, Any]:
        name = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        tags = [*self._card.get("tags", ()), *(base_model(self.model).model_tags or ())]
        return {"name": name, **self._card, "tags": tags}

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    @cached_property
    def _writer(self) -> str:
        """An id that distinguishes this trainer's saves from all others, even from those of the run that it resumes."""
        return uuid.uuid4().hex

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        is_ending, control = self._termination.is_due(), self.control
        # The process may be killed soon after a signal, so save first, unless the evaluation picks the best checkpoint.
        evaluates_after = is_ending and control.should_evaluate and not self.args.metric_for_best_model
        control.should_evaluate &= not evaluates_after
        with self._saving_on_error(lambda: self.control.should_evaluate):
            super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)
        if is_ending:
            self._save_now()
            if evaluates_after:
                self.evaluate()
            # Exit here, because Trainer's normal ending may delete all checkpoints but the best.
            self._termination.exit()
        if self._globalstep_last_logged == self.state.global_step:
            tr_loss.zero_()  # Trainer resets the loss by subtraction, which would keep a NaN forever.

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self.args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        # Trainer saves an epoch's last step twice, and rewriting it would risk the only checkpoint.
        if folder == self._last_saved:
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(folder)
            return
        before = self._to_save
        state = (before.state if before else self.ranks.run(self.state_dict)) | {CHANGES: self._settings.changes(self)}
        state[MEMORY] = self.ranks.gather(lambda: [before.budgets if before else self.memory_plan.state_dict()])
        state[DATE] = self._date.now.isoformat()
        state |= {key: own for key, each in attached_callbacks(self).items() if (own := each.state_dict())}
        self._checkpoint = folder
        try:
            with self._saver.saving(folder, state, self.state.best_global_step):
                super()._save_checkpoint(model, trial)
        finally:
            self._checkpoint = None
        self._saver.prune(folder, self.state.best_model_checkpoint)
        self._last_saved, self._saver.step = folder, self.state.global_step

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the random state, which is the last file that every rank writes, and seal the checkpoint.

        No older checkpoint is deleted until all ranks have finished.
        """
        self.ranks.run(lambda: Trainer._save_rng_state(self, output_dir))
        self._saver.seal(Path(output_dir))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if not resume_from_checkpoint:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
            if self.args.inherit_optimizer_state:
                inherit_state(self.optimizer, self._record.models["model"]["path"])
            return prepared
        # Trainer has loaded the checkpoint's intervals, so apply the config's again.
        self.state.compute_steps(self.args, max_steps)
        fresh: list[dict[str, Any]] = []
        with ExitStack() as stack:

            def before_loading() -> None:
                if hasattr(self.optimizer, "param_groups"):  # DeepSpeed's own optimizer may not be built yet.
                    fresh[:] = hyperparameters(self.optimizer)
                if is_text_only(Path(resume_from_checkpoint), self.model):
                    stack.enter_context(as_text_class(self.model))

            self._before_loading = before_loading
            stack.callback(setattr, self, "_before_loading", None)
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if fresh:
            follow_options(self.optimizer, self.lr_scheduler, fresh, self._saver.changed)
        if {"metric_for_best_model", "greater_is_better"} & self._saver.changed:
            self._choose_best_again()
        return prepared

    def _choose_best_again(self) -> None:
        """Find the best of the checkpoints that still exist, by the metric that the config now names."""
        state, name = self.state, f"eval_{(self.args.metric_for_best_model or '').removeprefix('eval_')}"
        values = {entry["step"]: entry[name] for entry in state.log_history if name in entry}
        folders = {step: Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}") for step in values}
        kept = [step for step in values if folders[step].is_dir()]
        best = (max if self.args.greater_is_better else min)(kept, key=values.__getitem__, default=None)
        state.best_global_step, state.best_metric = best, values.get(best)
        state.best_model_checkpoint = None if best is None else str(folders[best])

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        if self.is_fsdp_enabled:  # Under FSDP2, this call comes from within `_prepare_for_training`.
            load()
        else:
            load_weights(self.model, Path(resume_from_checkpoint), load, is_plain=True)

    def _load_best_model(self) -> None:
        best, is_plain = Path(self.state.best_model_checkpoint), not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if not (is_plain and load_named_adapters(self.model, best)):
            load_weights(self.model, best, super()._load_best_model, is_plain)
        load_heads(self.model, best)
        self._record.best_step = self.state.best_global_step

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self._saver.keeping_all():
            output = super()._finalize_training(*args, **kwargs)
        if self.state.best_model_checkpoint and self.args.save_total_limit == 1:
            self._saver.prune(self.state.best_model_checkpoint)
        return output

    @property
    def _algorithm(self) -> str:
        return self.algorithm or type(self).__name__

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.ranks.run(self.state_dict), self.memory_plan.state_dict(), self.args.device)

    @contextmanager
    def _saving_on_error(self, can_save: Callable[[], bool], before: Snapshot | None = None) -> Iterator[None]:
        """Save a checkpoint if the block raises, so that finished steps are not lost.

        The run must be between two steps, or `before` must be a snapshot from such a moment.
        """
        try:
            yield
        except Exception as error:
            if can_save() and self.ranks.all_raised(error) and self.state.global_step > self._saver.step:
                if before:
                    before.restore_generators()
                self._to_save = before
                try:
                    self._save_now()
                finally:
                    self._to_save = None
                error.add_note(f"Step {self.state.global_step} is saved. Resume with `resume_from_checkpoint=True`.")
            raise

    def _save_now(self) -> None:
        if self.state.global_step > self._saver.step:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
