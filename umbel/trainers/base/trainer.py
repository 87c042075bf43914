"""The seams between `transformers.Trainer` and a trainer that plans each optimizer step as a whole.

The data loader yields only tickets, one for each nominal micro-batch, which keeps Trainer's arithmetic of steps and
epochs true. The real micro-batches are made in `get_batch_samples`, which sees a whole step at once.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from umbel.trainers.base.config import BaseConfig
from umbel.trainers.base.parallelism import Parallelism
from umbel.trainers.base.safeguards import GradientGuard, Termination
from umbel.trainers.base.trainer import checkpoints
from umbel.utils.distributed import DeferredFailure, Ranks
from umbel.utils.metrics import Metrics, Stopwatch

Pack = TypeVar("Pack")

_PHASES = ("syncing", "sampling", "rewarding", "scoring", "training")


class BaseTrainer(Trainer, ABC, Generic[Pack]):
    """A subclass plans a step as packs, one for each forward pass, and gives each pack's part of the step's loss."""

    loss_is_scaled_for_ga = True

    def __init__(self, model: nn.Module, args: BaseConfig, **options: Any) -> None:
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(model=model, args=args, **options)
        if use_cache is not None:  # Trainer turns it off, and the saved model would then generate without a cache
            self.model.config.use_cache = use_cache
        self._refuse_untested_parallelism()
        self._ranks = Ranks(args.process_index, args.world_size)
        self._parallelism = Parallelism(self.accelerator)
        self._parallelism.place_trained(self.model)
        self._metrics = Metrics(self._ranks)
        self._failure = DeferredFailure(self._ranks)
        self._guard = GradientGuard(self._metrics)
        self._termination = Termination(self._ranks)
        self._has_trained = False
        self._last_saved: Path | None = None
        self._stopwatch = Stopwatch(args.device)
        self._step_began = self._training_began = 0.0
        # First in line, so that other callbacks see the step complete.
        self.callback_handler.callbacks.insert(0, _Events(self._begin_training, self._end_step))

    @abstractmethod
    def _tickets_per_epoch(self) -> int | None:
        """Nominal micro-batches in an epoch, or None for a stream."""

    @abstractmethod
    def _plan_step(self, tickets: int) -> list[Pack]:
        """This rank's packs for the next step. Every rank must get the same number, and at least one."""

    @abstractmethod
    def _pack_loss(self, model: nn.Module, pack: Pack) -> Tensor:
        """The pack's part of the step's loss, which is the sum over all packs of all ranks."""

    @abstractmethod
    def _pack_tokens(self, pack: Pack) -> int:
        """How many tokens the pack's forward pass holds."""

    @abstractmethod
    def _training_context(self) -> AbstractContextManager[None]:
        """Held open over the forward and backward passes."""

    @abstractmethod
    def _save_progress(self, folder: Path) -> None:
        """Write what a resume needs beyond Trainer's own state. Every rank calls this."""

    @abstractmethod
    def _start_run(self, checkpoint: Path | None) -> None:
        """Begin afresh, or from what `_save_progress` wrote."""

    def log_metric(self, name: str, value: Tensor | float, mask: Tensor | None = None) -> None:
        """Log the mean of every value given for `name` until the next log, on any rank, where `mask` is true.

        It waits neither for the device nor for other ranks, so any hook may call it, and need not on every rank.
        """
        self._metrics.mean(name, value, mask)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, or resume from a checkpoint folder. True takes the last one in `output_dir`."""
        if self.train_dataset is None:
            raise ValueError("There is nothing to train on. Pass `train_dataset` to the trainer.")
        checkpoint = None
        if resume_from_checkpoint is True:
            checkpoint = self._ranks.from_main(lambda: checkpoints.last_whole_checkpoint(Path(self.args.output_dir)))
        elif resume_from_checkpoint:
            checkpoints.require_whole(checkpoint := Path(resume_from_checkpoint))
        self._start_run(checkpoint)
        with self._termination.deferred():
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save a model that `from_pretrained` loads. Under sharding, every rank must call this."""
        if not self._parallelism.shards_weights:
            super().save_model(output_dir, _internal_call)
            return
        state = self._parallelism.whole_state(self.model, keeps=self.args.should_save)
        if self.args.should_save:
            self._save(output_dir, state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def get_train_dataloader(self) -> DataLoader[int]:
        tickets = self._tickets_per_epoch()
        source: Any = _EndlessTickets() if tickets is None else range(tickets)
        # With a generator of its own, starting an epoch draws nothing from the global one.
        return DataLoader(source, collate_fn=len, generator=torch.Generator())

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return len(dataloader) * self.args.per_device_train_batch_size * self._ranks.size

    def get_batch_samples(
        self, epoch_iterator: Iterator[int], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], None]:
        """One slot for each ticket, as Trainer needs. All the work is in the last, where gradients may sync."""
        tickets = sum(itertools.islice(epoch_iterator, num_batches))
        self._stopwatch.seconds.clear()
        self._step_began = self._stopwatch.now()
        packs = self._plan_step(tickets)
        self._training_began = self._stopwatch.now()
        return [self._slot([]) for _ in range(tickets - 1)] + [self._slot(packs)], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        loss = torch.zeros((), device=self.args.device)
        packs, state = inputs["packs"], self.accelerator.gradient_state
        # Only DDP is told to wait: FSDP2 would hold whole gradients meanwhile, and DeepSpeed reads the state itself.
        defers = not (self.is_fsdp_enabled or self.is_deepspeed_enabled or state.plugin_kwargs.get("sync_each_batch"))
        with self._training_context():
            for number, pack in enumerate(packs, start=1):
                state._set_sync_gradients(number == len(packs))
                with nullcontext() if state.sync_gradients or not defers else self.accelerator.no_sync(model):
                    loss += super().training_step(model, {"pack": pack})
        if packs:
            self._failure.raise_on_every_rank()
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        # Ranks average their gradients, and the step's loss is a sum.
        return self._pack_loss(model, inputs["pack"]) * self._ranks.size

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:  # Trainer's own logs, which every rank makes together
            logs.update(self._flush_metrics())
        super().log(logs, start_time)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if is_ending := self._termination.is_due():
            self.control.should_evaluate, self.control.should_save = False, True
        super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)
        if is_ending:
            self._termination.exit()  # here, since Trainer's own ending may delete all checkpoints but the best
        if self._globalstep_last_logged == self.state.global_step:
            tr_loss.zero_()  # Trainer resets it by subtraction, which would keep one NaN for ever

    def _flush_metrics(self) -> dict[str, float]:
        return self._metrics.flush()

    def _begin_training(self) -> None:
        self._has_trained, self._last_saved = True, None
        if self.is_deepspeed_enabled:
            self._guard.watch_deepspeed(self.model_wrapped)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        is_ours = not self.is_deepspeed_enabled and self.accelerator.scaler is None  # fp16 overflows by design
        if is_ours and not self._guard.allows(math.isfinite(norm)):
            model.zero_grad()  # an optimizer passes over parameters without a gradient
        return norm

    def _end_step(self) -> None:
        now = self._stopwatch.now()
        self._stopwatch.seconds["training"] = now - self._training_began
        self.log_metric("step_time", now - self._step_began)
        for phase in _PHASES:
            self.log_metric(f"time/{phase}", self._stopwatch.seconds[phase])

    def _slot(self, packs: list[Pack]) -> dict[str, Any]:
        # Trainer counts tokens and operations by the size of these two.
        tokens = torch.ones((), dtype=torch.long).expand(sum(map(self._pack_tokens, packs)))
        return {"packs": packs, "input_ids": tokens, "attention_mask": tokens}

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # Ours goes first: Trainer's part ends by pushing the folder and deleting older ones.
        folder = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if folder == self._last_saved:  # a step that ends an epoch is saved twice, and the first may be the only one
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(folder)
            return
        self._ranks.run(lambda: checkpoints.unseal(folder) if self.args.should_save else None)
        self._ranks.run(lambda: self._save_progress(folder))
        super()._save_checkpoint(model, trial)
        self._last_saved = folder

    def _save_rng_state(self, output_dir: str) -> None:
        """The last thing that every rank writes. No older checkpoint is deleted until all have."""
        self._ranks.run(lambda: Trainer._save_rng_state(self, output_dir))
        self._ranks.run(lambda: checkpoints.seal(Path(output_dir)) if self.args.should_save else None)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Layers are compiled one at a time. The whole model would compile anew for each layout."""
        return super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": TorchDynamoPlugin(backend="no")}

    def _refuse_untested_parallelism(self) -> None:
        if self.args.n_gpu > 1:
            raise NotImplementedError(
                f"One process sees {self.args.n_gpu} GPUs, and Umbel does not use `DataParallel`. Start the script "
                "with `accelerate launch`, or choose one GPU with `CUDA_VISIBLE_DEVICES`."
            )
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise NotImplementedError(
                "Umbel does not train under tensor, context or sequence parallelism. Use FSDP2 or DeepSpeed, and "
                "`max_tokens_per_microbatch`, to save memory."
            )


class _EndlessTickets(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class _Events(TrainerCallback):
    def __init__(self, on_begin: Callable[[], None], on_step_end: Callable[[], None]) -> None:
        self._on_begin, self._on_step_end = on_begin, on_step_end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._on_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._on_step_end()
