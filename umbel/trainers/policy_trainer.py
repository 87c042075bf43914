"""What every algorithm needs around its policy: scoring, a reference, sampling, checkpoints, evaluation and logs."""

import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from umbel.data.prompts import PromptEncoder
from umbel.data.rows import NumberedRow, all_rows
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.sharding import reshard
from umbel.modeling.traits import context_length
from umbel.scoring import Scorer, TokenScores
from umbel.trainers.base.logs import RunLog
from umbel.trainers.base.model_card import Method, write_model_card
from umbel.trainers.base.passes import Passes, pairs_of
from umbel.trainers.base.reference import Reference
from umbel.trainers.base.state import REFERENCE_FILE, Progress
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.rollout.config import SamplingConfig
from umbel.trainers.rollout.groups import GroupMaker
from umbel.trainers.rollout.rewards import RewardFunctions
from umbel.trainers.rollout.sampler import Sampler
from umbel.types import Group, Prompt, Sample
from umbel.utils.models import base_model, inference, vocabulary_size
from umbel.utils.seeds import derive_seed


class HasSamples(Protocol):
    @property
    def samples(self) -> list[Sample]: ...


Pack = TypeVar("Pack", bound=HasSamples)


class PolicyTrainer(BaseTrainer[Pack]):
    """A subclass plans steps, and turns the scores of a pack into its loss.

    Attributes:
        is_evaluating: Whether the hooks are running for an evaluation.
    """

    args: SamplingConfig
    is_evaluating = False
    _method: ClassVar[Method]
    _scorer: Scorer
    _sampler: Sampler

    def __init__(
        self, model: nn.Module, args: SamplingConfig, encoder: PromptEncoder, judge: RewardFunctions, **options: Any
    ) -> None:
        super().__init__(model, args, **options)
        self._encoder, self._tokenizer, self._judge = encoder, encoder.tokenizer, judge
        target = self._parallelism.target(args.compiler)
        self._passes = Passes(args, self._ranks, self._stopwatch, self.accelerator.autocast, target)
        self._reference: Reference | None = None
        self._run_log = RunLog(args, encoder.tokenizer, judge.names)
        self._unlogged: list[Group] = []
        self._close_backend: Any = lambda: None
        self._tokens = 0

    @abstractmethod
    def _score_pack(self, model: nn.Module, pack: Pack) -> TokenScores:
        """The pack's forward pass, which runs even if it has no samples."""

    @abstractmethod
    def _scores_to_loss(self, pack: Pack, scores: TokenScores) -> Tensor: ...

    @abstractmethod
    def _batch_shape(self) -> dict[str, Any]:
        """The options without which a checkpoint's place in the data means nothing."""

    @abstractmethod
    def _progress(self, blank: Progress) -> Progress:
        """Where the run stands."""

    @abstractmethod
    def _resume(self, progress: Progress | None) -> None:
        """Go on from there, or start afresh."""

    @abstractmethod
    def _evaluate_rows(self, batches: DataLoader[Any], split: str) -> tuple[Any, dict[str, float]]:
        """The `EvalPrediction` for `compute_metrics`, and any metrics beyond those that `log_metric` has had."""

    @property
    def ref_model(self) -> nn.Module | None:
        return self._reference.model if self._reference else None

    @property
    def fast_paths(self) -> FastPaths:
        """For each fast path, whether it is on, and if not, why. Those of a second model begin with its role."""
        sampling = self._sampler.fast_paths if hasattr(self, "_sampler") else {}
        reference = self._reference.fast_paths.of("reference") if self._reference else {}
        return FastPaths({**self._scorer.fast_paths, **sampling, **reference})

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """One sample for each of this rank's prompts, which come repeated once for each completion."""
        with self.accelerator.autocast():
            return self._sampler(prompts)

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        """The raw rewards of this rank's samples, as `[samples, reward functions]`. NaN means "does not apply"."""
        return self._judge(samples, trainer_state=self.state, log_metric=self.log_metric)

    def close(self) -> None:
        """Shut the generation engine down. That also happens when the trainer is collected, or the program ends."""
        self._close_backend()

    def end(self) -> None:
        self.close()
        super().end()

    # Sampling

    def _build_sampler(self, scorer: Scorer) -> None:
        """`scorer` is the policy's, at the sampling temperature."""
        base, replica = base_model(self.model), self._parallelism.replica(self.model)
        self._sampler = Sampler(scorer, self._tokenizer, self.args, self._passes, self._metrics, replica)
        self._close_backend = weakref.finalize(self, self._sampler.backend.close)
        self._groups = GroupMaker(
            self, self._judge, self._ranks, self._stopwatch, vocabulary_size(base), context_length(base)
        )

    def _sample_groups(self, prompts: list[Prompt], size: int) -> list[Group]:
        """Call `self._sampler.rest()` after the last groups of these weights."""
        with self._stopwatch.phase("syncing"), self.accelerator.autocast():
            self._sampler.sync(prompts[0])
        return self._groups.sample(prompts, size, self.state.global_step)

    def _eval_groups(self, rows: list[NumberedRow], encoder: PromptEncoder, size: int) -> list[Group]:
        # Each evaluation draws the same random numbers, so a change in its metrics is the policy's.
        seed = derive_seed(self.args.seed, "evaluation")
        prompts = [replace(encoder.encode(row, index), seed=derive_seed(seed, index)) for index, row in rows]
        groups = self._sample_groups(prompts, size)
        self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        return groups

    # Training

    def _pack_loss(self, model: nn.Module, pack: Pack) -> Tensor:
        with self.accelerator.autocast():
            scores = self._score_pack(model, pack)
        # Every pack reaches every parameter, whatever its loss does, so that each rank's backward pass is the same.
        loss = scores.logprobs.sum() * 0
        with self._failure.deferred():
            if pack.samples:
                loss = loss + self._scores_to_loss(pack, scores)
        return loss

    def _pack_tokens(self, pack: Pack) -> int:
        return self._scorer.packer.tokens(pairs_of(pack.samples))

    def _training_context(self) -> AbstractContextManager[None]:
        return self._scorer.active()

    def _end_step(self) -> None:
        args = self.args
        if self._reference and args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            self._reference.move_towards_policy(args.ref_model_mixup_alpha)
        self._metrics.extreme("num_tokens", "max", self._tokens)
        if args.max_prompt_length is not None:
            self._metrics.extreme("prompts/cut", "max", self._encoder.cut)
        super()._end_step()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self._run_log.metrics(self.state.global_step, logs)
        if "loss" in logs and self.args.log_completions:
            self._run_log.completions(self.state.global_step, "train", self._unlogged)
            self._unlogged = []

    # Checkpoints

    def _run_shape(self) -> dict[str, Any]:
        return {"trainer": self._method, "engine": self._parallelism.checkpoint_kind} | self._batch_shape()

    def _start_run(self, checkpoint: Path | None) -> None:
        progress = Progress.load(checkpoint, self._run_shape()) if checkpoint else None
        if progress and self.args.ignore_data_skip:
            progress = replace(progress, cursor=(0, 0), dealt=0, rollout=None)
        if checkpoint and self._reference and self.args.sync_ref_model and (checkpoint / REFERENCE_FILE).exists():
            self._reference.load(checkpoint / REFERENCE_FILE)
        self._tokens = progress.tokens if progress else 0
        self._resume(progress)

    def _begin_training(self) -> None:
        super()._begin_training()
        self._run_log.start(self.state.global_step)

    def _save_progress(self, folder: Path) -> None:
        if self._reference and self.args.sync_ref_model:
            self._reference.save(folder / REFERENCE_FILE, writes=self.args.should_save)
        if self.args.should_save:
            self._progress(Progress(self._run_shape(), tokens=self._tokens)).save(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            write_model_card(self, self._method, Path(output_dir or self.args.output_dir))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **_: Any
    ) -> None:
        """Write README.md in `output_dir`. `save_model` and `push_to_hub` do so too."""
        if self.is_world_process_zero():
            write_model_card(self, self._method, Path(self.args.output_dir), model_name, dataset_name, tags)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Batches of numbered rows, the same on every rank."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        rows: Any = [] if dataset is None else self._ranks.from_main(lambda: list(enumerate(all_rows(dataset))))
        if not rows:
            raise ValueError("There is nothing to evaluate on. Pass an `eval_dataset` with at least one row.")
        return DataLoader(rows, batch_size=self._eval_batch_rows(), collate_fn=list, generator=torch.Generator())

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """Treat the whole data set as one step, so that no result depends on the batch size."""
        if callable(getattr(self.optimizer, "eval", None)):  # schedule-free optimizers swap in their average
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        with self._evaluating():
            prediction, further = self._evaluate_rows(dataloader, metric_key_prefix)
            metrics = self._flush_metrics() | further
        if self.compute_metrics is not None:
            metrics |= self.compute_metrics(prediction)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(prediction.predictions, prediction.label_ids, metrics, len(dataloader.dataset))  # type: ignore[arg-type]

    def _eval_batch_rows(self) -> int:
        return self.args.per_device_eval_batch_size * self._ranks.size

    def _log_eval_loss(self, packs: list[Pack]) -> None:
        with inference(self.model), self._scorer.active():
            self.log_metric("loss", sum(self._pack_loss(self.model, pack) for pack in packs) * self._ranks.size)
        reshard(self.model)
        self._failure.raise_on_every_rank()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.is_evaluating = True
        try:
            with self._metrics.apart(), self._runnable():
                yield
        finally:
            self.is_evaluating = False

    def _runnable(self) -> AbstractContextManager[None]:
        return nullcontext() if self._has_trained else self._parallelism.before_training(self.model)
