"""`BaseTrainer`, a `transformers.Trainer` that plans each optimizer step as a whole. Start reading at `run_step`."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DistributedDataParallelKwargs, TorchDynamoPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    EvalPrediction,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput

from umbel.config.base import BaseConfig
from umbel.data.rows import NumberedRow
from umbel.data.survey import Survey
from umbel.learning.adapters import require_savable
from umbel.learning.learner import Learner, Role
from umbel.learning.models import Models
from umbel.learning.pack import Loss, Pack, Scores
from umbel.learning.policy import require_optimized, router_coefficient
from umbel.learning.teacher import TeacherSource
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.own_heads import own_heads
from umbel.modeling.sharding import weights_summary
from umbel.modeling.towers import is_composite
from umbel.trainers.base.overrides import inputs_for, refuse_dead_overrides, require_pack, require_row_loader
from umbel.trainers.base.safeguards import GradientGuard, Termination
from umbel.trainers.base.saving_trainer import CHANGES, DATE, MEMORY, SavingTrainer
from umbel.trainers.base.search import ModelInit, SearchingTrainer, takes_model_init
from umbel.trainers.base.settings import AcceleratorStateCopy, ConfigAttributes, Settings
from umbel.trainers.base.source import (
    RowSource,
    Source,
    check_train_dataset,
    counting_loader,
    numbered_rows,
    row_loader,
    token_counts,
)
from umbel.trainers.checkpoints.inputs import run_summary
from umbel.trainers.checkpoints.record import RunRecord, model_source
from umbel.trainers.checkpoints.saver import ACCUMULATION, BATCH_SIZE, Saver
from umbel.types import Sample, Sequence
from umbel.utils.models import base_model


class BaseTrainer(ConfigAttributes, SearchingTrainer, SavingTrainer, ABC):
    """The base class of all trainers. A subclass needs to define only `plan_step`.

    The subclass inherits the fast paths, sharding, exact resuming and logging.

    Args:
        model: A causal language model, or its name or folder.
        processing_class: The tokenizer. Defaults to the one stored with the model.
        ref_model: A frozen reference model. If the class sets `needs_reference`, it defaults to a copy of the initial
            `model`.
        teacher_model: Another frozen model with the same tokenizer, or its name or folder. It may also be a dict of
            teachers, from which each row's `teacher_id` picks one.
        teacher_processing_class: The teacher's tokenizer, which is only compared with the student's. Defaults to the
            one stored with the teacher, if any.
        heads: Modules by name, which run on the hidden state of each completion token and train with the model.
        model_init: A function that returns a model or its name, to pass in place of `model`. It may take the trial of a
            `hyperparameter_search`. Each call of `train` then starts from a new model.

    Attributes:
        algorithm: The algorithm's name in checkpoints and in the model card. Defaults to the name of the class.
        memory_plan: How the run divides the memory of its GPU. `print` shows it as a table.
        is_evaluating: Whether the hooks are running for an evaluation.
        ranks: This process's rank among the data-parallel ones, with collective operations that raise instead of
            hanging.
    """

    args: BaseConfig
    needs_reference = False
    is_evaluating = False
    loss_is_scaled_for_ga = True
    row_survey: Survey | None = None
    _empty_step_has_loss: bool = False  # If True, a step without samples counts in the logged loss as 0.

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | Models | None = None,
        args: BaseConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        ref_model: str | Path | nn.Module | None = None,
        teacher_model: TeacherSource | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
        heads: Mapping[str, nn.Module] | None = None,
        model_init: ModelInit | None = None,
    ) -> None:
        args = BaseConfig.given(args)
        check_train_dataset(train_dataset, args)
        sources = processing_class, quantization_config, teacher_model, teacher_processing_class
        datasets = train_dataset, eval_dataset
        load = partial(Models.load, datasets=datasets, peft_config=peft_config)
        models = model if isinstance(model, Models) else load(model, args, *sources)
        router_coefficient(models.policy, args)  # This raises if the option is set but the model has no router.
        given, dtype = set(models.policy.parameters()), base_model(models.policy).get_input_embeddings().weight.dtype
        self._learner = learner = Learner(
            models,
            args,
            peft_config=peft_config,
            ref_model=ref_model,
            needs_reference=self.needs_reference,
            heads=heads,
            defers_placement=True,
        )
        policy, learner.get_state = learner.model, lambda: self.state
        learner.get_optimizers = lambda: [self.optimizer] if self.optimizer else []
        require_optimized(policy, given, optimizers[0])
        base_model(policy).add_model_tags(["umbel", self._algorithm.lower()])
        use_cache = getattr(policy.config, "use_cache", None)
        learner.plan_memory(optimizers[0])  # Trainer's constructor moves the model to the GPU.
        self.ranks, self.memory_plan, self._log, self._date = learner.ranks, learner.memory, learner.log, models.date
        folder_existed = Path(args.output_dir).exists()
        super().__init__(
            model=policy,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=models.processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
        )
        self._accelerator_state = AcceleratorStateCopy(self.accelerator)
        self.model_init = self._builder and self._builder.model_init
        # Trainer turns `use_cache` off, and the saved model would then generate without a KV cache.
        if use_cache is not None and not args.use_cache:
            self.model.config.use_cache = use_cache
        _refuse_untested_parallelism(self)

        learner.place(self.accelerator)
        self._parallelism, reference, teacher = learner.parallelism, learner.reference, learner.teacher
        self._processor = models.stored_processor
        self._record = RunRecord(self._algorithm, models.name, self.model, dtype)
        self._summaries = {"reference": reference and reference.summary, "teacher": teacher and teacher.summary}
        if reference:
            source = self._record.models["model"] if reference.is_copy else model_source(reference.scorer.model)
            self._record.models["reference"] = source | {
                "is_copy": reference.is_copy,
                "checksum": reference.exact_summary,
            }
        if teacher:
            self._record.models["teachers"] = {name: model_source(each.model) for name, each in teacher.scorers.items()}
        self._saver = Saver(args, self._learner, self._record, folder_existed)
        self._guard, self._termination = GradientGuard(self._log.metrics), Termination(self.ranks)
        is_fixed = {"teacher_model": teacher, "heads": heads, "sync_ref_model": not reference}
        self._settings = Settings(self, [name for name in is_fixed if is_fixed[name]])
        self._frozen_summary = weights_summary(each for each in self.model.parameters() if not each.requires_grad)
        self._has_trained, self._tokens_seen = False, 0
        # This callback comes first, so that the other callbacks see a complete step.
        self.callback_handler.callbacks.insert(0, _Events(self._begin_training, self._end_step))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_dead_overrides(cls)

    def run_step(self, model: nn.Module, batches: int) -> tuple[Tensor, list[Pack]]:
        """Compute the gradient of one optimizer step, which Trainer then applies. Return this rank's loss and packs."""
        packs = self._plan(self._take(batches))
        return self._train_on(packs, model), packs

    # Methods that a subclass defines

    @abstractmethod
    def plan_step(self, data: Any) -> list[Pack]:
        """Return this rank's packs for one step, given the `data` that the source supplied.

        Build them with `pack`. You can concatenate the results of several calls of `pack`.
        """

    def make_source(self) -> Source[Any]:
        """Return the source of each step's data.

        The trainer calls this at the start of each run. By default, a step gets a list of rows that is the same on
        every rank.
        """
        return RowSource(self.train_dataset, self.args, self.ranks)

    def end_step(self) -> None:
        """Run your own code after each optimizer step. The trainer calls this on every rank."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resumed run needs.

        It may hold JSON values, tensors, arrays and `Sample`s. Checkpoints store the main rank's state.
        """
        return {"source": self.source.state_dict()} | ({"tokens": self._tokens_seen} if self._tokens_seen else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state from `state_dict`.

        The trainer calls this at the start of each run, with an empty `state` unless the run resumes.
        """
        self._tokens_seen = state.get("tokens", 0)
        if state:
            self.source.load_state_dict(state["source"])

    def batch_shape(self) -> dict[str, Any]:
        """Return the options on which a checkpoint's position in the data depends.

        A resumed run must have the same values, except that it may split a step into other batches.
        """
        return {ACCUMULATION: self.args.gradient_accumulation_steps, BATCH_SIZE: self.args.global_batch_size}

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> EvalPrediction:
        """Log an evaluation's metrics, and return the input of `compute_metrics`.

        By default, all rows form one step.
        """
        self.evaluate_step([row for _, row in rows])
        return EvalPrediction([row for _, row in rows], None)

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return extra metrics to log, computed from the `metrics` that are about to be logged."""
        return {}

    def close(self) -> None:
        """Shut the generation backend down, if there is one.

        This also happens when the trainer is garbage-collected, or the program ends.
        """

    # Methods that a subclass calls

    def pack(
        self, units: Iterable[Any], loss: Loss, read: Collection[str] = (), temperature: float | None = None
    ) -> list[Pack]:
        """Split a step's samples into packs, and return this rank's share. Every rank passes the same units.

        Args:
            units: Each is a `Sample`, a `Sequence`, or a list of them that must stay in one pack, in order.
            loss: Maps a pack's samples and their `Scores` to that pack's part of the step's loss. The parts are summed,
                so divide by counts of the whole step.
            read: The fields of `Scores` that `loss` needs, besides `logprobs` and `mask`.
            temperature: Divides the policy's logits. Defaults to the config's sampling temperature, or 1.
        """
        return self._learner.pack(units, loss, read, temperature)

    def score(
        self,
        sequences: Iterable[Sample | Sequence],
        model: Role = "policy",
        read: Collection[str] = (),
        temperature: float | None = None,
        vocabulary: int | None = None,
    ) -> list[Scores]:
        """Score each completion on this rank, without gradient.

        Under sharding or context parallelism, every rank must call this.

        Args:
            model: "policy", "reference" or "teacher".
            read: The fields of `Scores` to compute, besides `logprobs` and `mask`.
            temperature: Divides the logits. Defaults to the temperature at which training scores that model.
            vocabulary: Normalize over only the token ids below this number.
        """
        with self._runnable(model):
            return self._learner.score(sequences, model, read, temperature, vocabulary)

    def evaluate_step(self, data: Any) -> None:
        """Pass `data` to `plan_step`, and log the loss of the resulting packs without training on them."""
        self._learner.evaluate_packs(self._plan(data))

    def _survey_rows(self) -> Survey | None:
        """Return statistics of some encoded training rows, or None for a stream."""
        return self.row_survey

    def log_metric(self, name: str, value: Tensor | float, mask: Tensor | None = None) -> None:
        """Add values to the metric `name`, whose mean over all ranks is written at the next log.

        Only the values where `mask` is true count. The call causes no host sync and no collective, so any hook may make
        it, on any subset of the ranks.
        """
        self._log.metrics.mean(name, value, mask)

    def log_ratio(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        """Add to a metric as `log_metric` does, but log the sum of all totals divided by the sum of all counts.

        The metric is left out of a log in which the counts sum to 0.
        """
        self._log.metrics.ratio(name, *(each.detach() if isinstance(each, Tensor) else each for each in (total, count)))

    def log_tokens(self, samples: Iterable[Sample]) -> None:
        """Add the tokens of a whole step's samples to the metric `num_tokens`.

        This does nothing during an evaluation.
        """
        if not self.is_evaluating:
            self._tokens_seen += sum(each.length for sample in samples for each in sample.pairs)
            self._log.tokens(self._tokens_seen, None)

    def router_term(self, scores: Scores) -> Tensor | float:
        """Return a pack's weighted router loss, and log the unweighted one as `aux_loss`.

        The result is 0 unless the pack's `read` includes `router_reads`.
        """
        if scores.router_loss is None:
            return 0.0
        self.log_metric("aux_loss", scores.router_loss)
        return self.router_coef * scores.router_loss

    @property
    def router_reads(self) -> list[str]:
        """The names to add to a pack's `read`, so that `router_term` gets the router loss."""
        return ["router_loss"] if self.router_coef else []

    @property
    def router_coef(self) -> float:
        """The weight of `Scores.router_loss`. It is 0 unless the model is a mixture of experts."""
        return router_coefficient(self.model, self.args)

    @cached_property
    def source(self) -> Source[Any]:
        """The current run's source of data, from `make_source`."""
        return self.make_source()

    @property
    def ref_model(self) -> nn.Module | None:
        """The reference model, or None if the trainer keeps no separate model for the reference."""
        return self._learner.reference.model if self._learner.reference else None

    @cached_property  # Unlike a property, this lets a subclass without a teacher assign its own model.
    def teacher_model(self) -> nn.Module | dict[str, nn.Module] | None:
        return self._learner.teacher.model if self._learner.teacher else None

    @cached_property
    def heads(self) -> Mapping[str, nn.Module]:
        return own_heads(self.model)

    @property
    def fast_paths(self) -> FastPaths:
        """For each fast path, whether it is on, and if not, why.

        The names for a reference or a teacher start with that role.
        """
        return self._learner.fast_paths

    # Trainer's public methods

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train the model, or resume from a checkpoint folder.

        True resumes from the last checkpoint in `output_dir`. "auto" does too, but starts a new run if that folder
        does not exist or nothing has been saved in it.
        """
        if self.train_dataset is None:
            raise ValueError("There is nothing to train on. Pass `train_dataset` to the trainer.")
        refuse_dead_overrides(self)
        self._prepare_new_run(kwargs.get("trial", args[0] if args else None))
        self._settings.begin_run(self)
        self._saver.require_own_folder()
        require_savable(self.model)
        with self._saver.locked(), self._termination.deferred(), self._accelerator_state.installed():
            checkpoint = self._saver.find(resume_from_checkpoint)
            self.source = self.make_source()
            self._record.begin(self, self._user_code())
            self._saver.shape, self._saver.inputs = self._run_shape(), self._run_inputs()
            state = self._saver.start(checkpoint, self.source)
            self._settings.restore(state.pop(CHANGES, {}))
            self._date.now = datetime.fromisoformat(state.pop(DATE)) if DATE in state else self._date.now
            plans = state.pop(MEMORY, None) or [{}]
            self.memory_plan.load_state_dict(plans[self.ranks.rank % len(plans)])
            self.load_state_dict(state)
            if checkpoint is None and "source" not in self.state_dict():
                raise ValueError(
                    "`state_dict` leaves out the position in the data. Add yours to `super().state_dict()`."
                )
            output = None
            try:
                return (output := super().train(checkpoint and str(checkpoint), *args, **kwargs))
            finally:
                if self.state.log_history:
                    self._log.summarize_health(self.state.log_history, has_finished=output is not None)

    def end(self) -> None:
        self.close()
        super().end()

    def get_train_dataloader(self) -> DataLoader[int]:
        return counting_loader(self.source.batches_per_epoch)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader[Any]) -> tuple[Any, ...]:
        """Adjust the run's length for rows that changed since the checkpoint. A finished run gets no further epoch."""
        epochs, steps_per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if args.max_steps <= 0 and (extra := self.ranks.from_main(lambda: self.source.extra_batches)):
            max_steps += math.ceil(extra / args.gradient_accumulation_steps)
            epochs = math.ceil(max_steps / steps_per_epoch)
        return epochs if self._saver.step < max_steps else 0, steps_per_epoch, *others, max_steps

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return len(dataloader) * self.args.global_batch_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[int], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], None]:
        """Return placeholder inputs for each batch of a step, as Trainer expects.

        The whole step runs in the last batch, in which Trainer lets gradients sync.
        """
        batches = sum(itertools.islice(epoch_iterator, num_batches))
        return [inputs_for(self, "training_step", batches=count) for count in [0] * (batches - 1) + [batches]], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not inputs["batches"]:
            inputs.update(token_counts(0))
            return torch.zeros((), device=self.args.device)
        with self._step(model):
            loss, packs = self.run_step(model, inputs["batches"])
        self._log.stopwatch.tokens["training"] = tokens = sum(
            self._learner.count_tokens(each.samples) for each in packs
        )
        inputs.update(token_counts(tokens))
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        require_pack(self, inputs, return_outputs=kwargs.get("return_outputs", args and args[0]))
        # The ranks average their gradients, but the step's loss is a sum.
        return self._learner.pack_loss(inputs["pack"], model) * self.ranks.size

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        is_periodic = "loss" in logs
        if is_periodic or "train_loss" in logs:  # These are Trainer's own logs, which all ranks make together.
            self._log.leave_out_empty_steps(logs)
            logs.update(self._flush_metrics())
        super().log(logs, start_time)
        self._log.write(self.state.global_step, logs)
        if is_periodic:
            self._log.check_health(self.state.log_history)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Return a loader of lists of `(index, row)` pairs, which are the same on every rank."""
        self._settings.follow(self, is_training=self.is_in_train)
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return row_loader(numbered_rows(dataset, self.ranks), self.args.eval_rows_at_once)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """Evaluate the whole dataset as one step, so that no result depends on the batch size."""
        refuse_dead_overrides(self)
        require_row_loader(dataloader)
        if callable(getattr(self.optimizer, "eval", None)):  # Schedule-free optimizers swap in their averaged weights.
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        rows = [row for batch in dataloader for row in batch]
        with self._accelerator_state.installed(), self._evaluating():
            prediction = self.evaluate_rows(rows, metric_key_prefix)
            metrics = self._flush_metrics()
        if self.compute_metrics is not None and not self.args.prediction_loss_only:
            metrics |= self.compute_metrics(prediction)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(prediction.predictions, prediction.label_ids, metrics, len(rows))

    # Overrides of Trainer's private methods

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Keep accelerate from compiling the whole model, which would recompile for each pack layout.

        Umbel compiles the layers one at a time instead.
        """
        built = super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": TorchDynamoPlugin(backend="no")}
        if self.args.ddp_find_unused_parameters is None and is_composite(self.model):
            for handler in built["kwargs_handlers"]:
                if isinstance(handler, DistributedDataParallelKwargs):
                    handler.find_unused_parameters = True  # A pack without images gives the vision tower no gradient.
        return built

    def _syncing_gradients(self, model: nn.Module, syncs: bool) -> AbstractContextManager[None]:
        state = self.accelerator.gradient_state
        state._set_sync_gradients(syncs)
        # Only DDP gets `no_sync`. FSDP2 would keep unsharded gradients under it, and DeepSpeed reads the state itself.
        waits = not (self.is_fsdp_enabled or self.is_deepspeed_enabled or state.plugin_kwargs.get("sync_each_batch"))
        return self.accelerator.no_sync(model) if waits and not syncs else nullcontext()

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        # Under fp16, overflows are expected, and the scaler handles them.
        is_ours = not self.is_deepspeed_enabled and self.accelerator.scaler is None
        if is_ours and not self._guard.allows(math.isfinite(norm)):
            model.zero_grad()  # An optimizer skips parameters that have no gradient.
        if norm is not None:
            self.log_metric("zero_gradient_ratio", norm == 0)
        return norm

    # Internals

    @contextmanager
    def _step(self, model: nn.Module) -> Iterator[None]:
        """Prepare for a step.

        If it fails on a GPU without FSDP2 or DeepSpeed, save the run as it was before the step.
        """
        self._accelerator_state.install()  # A callback may have made a config, which resets accelerate's state.
        self._settings.follow(self, is_training=True)
        if self._learner.reference:
            self._learner.reference.require_frozen()
        self._log.begin_step()
        model.train()  # A later change of mode would make transformers undo the `forward`s that the step replaces.
        before = self._snapshot() if self._parallelism.can_retry_after_oom else None
        with self._saving_on_error(lambda: before is not None and self.source.can_save_after_error, before):
            yield

    def _take(self, batches: int) -> Any:
        with self._saving_on_error(lambda: self.source.can_save_after_error):
            return self.ranks.run(lambda: self.source.take(self.state.global_step, batches))

    def _train_on(self, packs: list[Pack], model: nn.Module) -> Tensor:
        def run(pack: Pack, syncs: bool) -> Tensor:
            with self._syncing_gradients(model, syncs):
                inputs = inputs_for(self, "compute_loss", pack=pack)
                # This calls `compute_loss`, and then runs the backward pass.
                return super(BaseTrainer, self).training_step(model, inputs)

        self._log.begin_packs()
        return self._learner.forward_backward(packs, model, run)

    def _run_shape(self) -> dict[str, Any]:
        return {"trainer": self._algorithm, "engine": self._parallelism.checkpoint_kind} | self.batch_shape()

    def _run_inputs(self) -> dict[str, Any]:
        inputs = run_summary(self, self._settings.at_start, self._frozen_summary, **self._summaries)
        return inputs | self._record.code_summary()

    def _plan(self, data: Any) -> list[Pack]:
        """Call `plan_step`, and check that all ranks have the same number of packs."""
        packs = self.ranks.run(lambda: self.plan_step(data))
        own = packs if isinstance(packs, list) else []
        sizes = self.ranks.gather(lambda: [(len(own), any(pack.samples for pack in own))])
        counts = [count for count, _ in sizes]
        if not min(counts) or len(set(counts)) > 1:
            raise ValueError(
                f"`plan_step` must return a list of packs, as many on each rank, but the ranks have {counts}. Make "
                "them by `self.pack`, and return all of them."
            )
        if self.args.router_aux_loss_coef and not any("router_loss" in pack.read for pack in packs):
            warnings.warn("`router_aux_loss_coef` has no effect unless a loss reads 'router_loss'.", stacklevel=2)
        if not self.is_evaluating:
            self._log.count_step(is_empty=not self._empty_step_has_loss and not any(has for _, has in sizes))
        return packs

    def _begin_training(self) -> None:
        self._has_trained, self._last_saved = True, None
        if self.is_deepspeed_enabled:
            self._guard.watch_deepspeed(self.model_wrapped)
        self._log.start(self.state.global_step, self._saver.resumed_attempt)
        self._log.send_record(record := self._run_record())
        self.ranks.run(lambda: self._saver.write_record(record) if self.args.should_save else None)
        self._epochs = None if self.source.batches_per_epoch is not None else self._finished_epochs()

    def _end_step(self) -> None:
        args, reference = self.args, self._learner.reference
        if reference and args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            reference.move_towards_policy(args.ref_model_mixup_alpha)
        self.end_step()
        self._log.end_step()
        if self._epochs is not None:  # Trainer treats a stream as one endless epoch, unless it is told when to end it.
            before, self._epochs = self._epochs, self._finished_epochs()
            self.control.should_epoch_stop |= self._epochs > before
            within = 0.0 if self._epochs > before else self.state.epoch % 1
            self.state.epoch = self._epochs + within or self.state.epoch

    def _finished_epochs(self) -> int:
        return self.ranks.from_main(self.source.finished_epochs)

    def _flush_metrics(self) -> dict[str, float]:
        metrics = self._log.metrics.flush()
        return metrics | self.derived_metrics(metrics)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.is_evaluating = True
        try:
            with (
                self._log.metrics.apart(),
                self._learner.batch_size_limit(self.args.per_device_eval_batch_size),
                self._runnable(),
            ):
                yield
        finally:
            self.is_evaluating = False

    def _runnable(self, role: Role = "policy") -> AbstractContextManager[None]:
        is_ready = self._has_trained or self._learner.scorer(role).model is not self.model
        return nullcontext() if is_ready else self._parallelism.before_training(self.model)


class _Events(TrainerCallback):
    def __init__(self, on_begin: Callable[[], None], on_step_end: Callable[[], None]) -> None:
        self._on_begin, self._on_step_end = on_begin, on_step_end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._on_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._on_step_end()


def _refuse_untested_parallelism(trainer: Trainer) -> None:
    if trainer.args.n_gpu > 1:
        raise NotImplementedError(
            f"One process sees {trainer.args.n_gpu} GPUs, and Umbel does not use `DataParallel`. Start the script "
            "with `accelerate launch`, or choose one GPU with `CUDA_VISIBLE_DEVICES`."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise NotImplementedError(
            "Umbel does not use the tensor, context or sequence parallelism of `parallelism_config`. Remove it, and "
            "use FSDP2 to split the weights, or `context_parallel_size` to split long sequences."
        )
