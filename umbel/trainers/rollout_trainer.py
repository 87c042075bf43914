"""The loop that on-policy trainers share: prompts to rollouts, rollouts to steps. It leaves five hooks open."""

import warnings
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from umbel.modeling.head import linear_head
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.traits import context_length
from umbel.scoring import Scorer
from umbel.trainers.base import BaseTrainer
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.feed import PromptFeed, check_datasets
from umbel.trainers.grpo_config import GRPOConfig
from umbel.trainers.judge import Judge
from umbel.trainers.objective import EntropyControl, Objective, router_coefficient
from umbel.trainers.passes import Passes
from umbel.trainers.policy import Reference
from umbel.trainers.progress import REFERENCE_FILE, Progress
from umbel.trainers.rollout_metrics import rollout_metrics
from umbel.trainers.rollouts import RolloutMaker, replace_flat_groups
from umbel.trainers.sampler import Sampler, prompt_encoder
from umbel.trainers.schedule import Rollout, Schedule, Slot
from umbel.trainers.step import Pack, StepPlanner
from umbel.types import Group, MicroBatch, Prompt, Sample, TokenPair
from umbel.utils.models import base_model, inference, vocabulary_size
from umbel.utils.rows import NumberedRow, all_rows, is_stream
from umbel.utils.seeds import derive_seed

_FILLER = TokenPair(prompt=(0,), completion=(0,))
_SILENT_ROLLOUTS_TO_WARN = 10


class RolloutTrainer(BaseTrainer[Pack]):
    """Runs the hooks that a subclass defines.

    Attributes:
        is_evaluating: Whether the hooks are running for an evaluation.
    """

    args: GRPOConfig
    is_evaluating = False

    def __init__(
        self,
        model: nn.Module,
        args: GRPOConfig,
        tokenizer: Any,
        judge: Judge,
        reference: Reference | None,
        **options: Any,
    ) -> None:
        self._encoder = prompt_encoder(model, tokenizer, args)
        check_datasets(options["train_dataset"], options["eval_dataset"], self._encoder, args)
        router_coef = router_coefficient(model, args)
        if args.cast_lm_head_to_fp32:
            _require_linear_heads(model, reference)
        super().__init__(model, args, **options)

        def scorer(of: nn.Module) -> Scorer:
            made = Scorer(of, args.temperature, args.cast_lm_head_to_fp32)
            # Each rank cuts the step for all, so all must cut alike even if a probe was close on one.
            made.packer = replace(made.packer, shares_prompts=all(self._ranks.gather(lambda: [made.shares_prompts])))
            return made

        self._judge, self._reference = judge, reference
        self._scorer = scorer(self.model)
        self._sampler = Sampler(self._scorer, tokenizer, args, self._ranks, self._metrics)
        self._close_backend = weakref.finalize(self, self._sampler.backend.close)
        base = base_model(self.model)
        self._rollouts = RolloutMaker(
            self, judge, self._ranks, self._stopwatch, vocabulary_size(base), context_length(base)
        )
        entropy = EntropyControl(args, self._ranks)
        self._objective = Objective(args, lambda batch: self.token_loss(batch), self._metrics, entropy, router_coef)
        passes = Passes(args, self._ranks, self._stopwatch, self.accelerator.autocast)
        self._planner = StepPlanner(
            args, self._scorer, scorer(reference.model) if reference else None, passes, self._metrics
        )
        self._silent_rollouts = 0

    @abstractmethod
    def generate(self, prompts: list[Prompt]) -> list[Sample]: ...

    @abstractmethod
    def compute_rewards(self, samples: list[Sample]) -> Tensor: ...

    @abstractmethod
    def compute_advantages(self, groups: list[Group]) -> Tensor | Sequence[Sequence[Tensor | float]]: ...

    @abstractmethod
    def select_samples(self, groups: list[Group]) -> list[Sample]: ...

    @abstractmethod
    def token_loss(self, batch: MicroBatch) -> Tensor: ...

    @abstractmethod
    def _drop_threshold(self) -> float | None:
        """The largest |advantage| that is not trained on, or None to train on all."""

    def close(self) -> None:
        """Shut the generation engine down. That also happens when the trainer is collected, or the program ends."""
        self._close_backend()

    def end(self) -> None:
        self.close()
        super().end()

    def _sample_groups(self, prompts: list[Prompt], size: int) -> list[Group]:
        with self._stopwatch.phase("syncing"), self.accelerator.autocast():
            self._ranks.run(lambda: self._sampler.sync(prompts[0]))
        return self._rollouts.sample_groups(prompts, size, self.state.global_step)

    def _finish_rollout(self, groups: list[Group], rows: int) -> Rollout:
        self._sampler.rest()
        rollout = self._rollouts.finish(groups, select=not self.is_evaluating)
        self._planner.align_sampler(rollout, self._sampler.renormalize, rows)
        return rollout

    # Training

    def _tickets_per_epoch(self) -> int | None:
        if is_stream(self.train_dataset):
            return None
        rollouts = len(self.train_dataset) // self.args.prompts_per_rollout
        return rollouts * self.args.slots_per_rollout * self.args.num_iterations

    def _plan_step(self, tickets: int) -> list[Pack]:
        slots = self._schedule.deal(tickets, self._new_rollout)
        self._planner.prepare_reuse(self._schedule.upcoming())
        # Only now are the weighted advantages known, so `select_samples` has left this to us.
        threshold = self._drop_threshold() if self.args.importance_weighted_advantages else None
        rows = self.args.per_device_train_batch_size
        return self._planner.plan(slots, self.state.global_step, rows, rows, threshold)

    def _new_rollout(self) -> Rollout:
        args, sampled = self.args, []

        def sample(count: int) -> list[Group]:
            prompts = self._ranks.agree(lambda: self._feed.take(count))  # a stream may differ between ranks
            groups = self._sample_groups(prompts, args.num_generations)
            sampled.extend(groups)
            return groups

        rounds = args.dynamic_sampling_max_rounds if args.dynamic_sampling else 0
        groups = replace_flat_groups(sample(args.prompts_per_rollout), sample, rounds)
        rollout = self._finish_rollout(groups, args.per_device_train_batch_size)

        self._tokens += sum(sample.tokens.length for group in sampled for sample in group.samples)
        for name, value in rollout_metrics(sampled, self._judge.names).items():
            self.log_metric(name, value)
        if args.dynamic_sampling:
            self.log_metric("dynamic_sampling/sampled_ratio", len(sampled) / len(groups))
        self._watch_signal(rollout)
        return rollout

    def _watch_signal(self, rollout: Rollout) -> None:
        if self._silent_rollouts >= _SILENT_ROLLOUTS_TO_WARN or not self._judge.names:
            return
        has_signal = any(sample.advantage.any() for sample in rollout.samples)
        self._silent_rollouts = 0 if has_signal else self._silent_rollouts + 1
        if self._silent_rollouts == _SILENT_ROLLOUTS_TO_WARN:
            warnings.warn(
                f"For {_SILENT_ROLLOUTS_TO_WARN} rollouts running, all completions of a prompt got the same reward, so "
                "there is nothing to learn from. Read some completions and check the reward function; then try a "
                "larger `max_completion_length`, `num_generations` or `temperature`, or prompts of another difficulty.",
                stacklevel=2,
            )

    def _pack_loss(self, model: nn.Module, pack: Pack) -> Tensor:
        pairs = [sample.tokens for sample in pack.samples] or [_FILLER]
        with self.accelerator.autocast():
            scores = self._scorer.score(pairs, model, router_loss=bool(self._objective.router_coef and pack.entries))
        return self._objective(pack, scores)

    def _pack_tokens(self, pack: Pack) -> int:
        return self._scorer.packer.tokens([sample.tokens for sample in pack.samples] or [_FILLER])

    def _training_context(self) -> AbstractContextManager[None]:
        return self._scorer.active()

    def _end_step(self) -> None:
        args, entropy = self.args, self._objective.entropy
        entropy.end_step()
        if args.use_adaptive_entropy:
            self.log_metric("entropy_coef", entropy.coef)
        if self._reference and args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            self._reference.move_towards(self.model, args.ref_model_mixup_alpha)
        self._metrics.extreme("num_tokens", "max", self._tokens)
        if args.max_prompt_length is not None:
            self._metrics.extreme("prompts/cut", "max", self._encoder.cut)
        super()._end_step()

    # Checkpoints

    def _batch_shape(self) -> dict[str, int]:
        args = self.args
        names = ("generation_batch_size", "num_generations", "num_iterations", "gradient_accumulation_steps")
        return {name: getattr(args, name) for name in names} | {"batch size × processes": args.slot_size}

    def _start_run(self, checkpoint: Path | None) -> None:
        args, entropy = self.args, self._objective.entropy
        progress = Progress(self._batch_shape(), entropy_coef=args.entropy_coef)
        if checkpoint is not None:
            progress = Progress.load(checkpoint, self._batch_shape())
            if args.ignore_data_skip:
                progress = replace(progress, cursor=(0, 0), dealt=0, rollout=None)
            if self._reference and args.sync_ref_model and (checkpoint / REFERENCE_FILE).exists():
                self._reference.load(checkpoint / REFERENCE_FILE)
        self._feed = PromptFeed(self.train_dataset, self._encoder, args, progress.cursor, progress.prompts)
        self._schedule = Schedule(args.slots_per_rollout, args.num_iterations, progress.dealt, progress.rollout)
        self._tokens = progress.tokens
        if args.use_adaptive_entropy:
            entropy.coef, entropy.is_low = progress.entropy_coef, progress.entropy_is_low

    def _save_progress(self, folder: Path) -> None:
        feed, schedule, entropy = self._feed, self._schedule, self._objective.entropy
        Progress(
            self._batch_shape(),
            cursor=feed.position,
            prompts=feed.taken,
            tokens=self._tokens,
            dealt=schedule.dealt,
            entropy_coef=entropy.coef,
            entropy_is_low=entropy.is_low,
            rollout=schedule.rollout,
        ).save(folder)
        if self._reference and self.args.sync_ref_model:
            self._reference.save(self.model, folder / REFERENCE_FILE)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Batches of numbered rows, the same on every rank."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        rows: Any = [] if dataset is None else self._ranks.agree(lambda: list(enumerate(all_rows(dataset))))
        if not rows:
            raise ValueError("There is nothing to evaluate on. Pass an `eval_dataset` with at least one row.")
        # Sampling bounds its own memory, so it need never take less at once than it does in training.
        completions = self.args.per_device_eval_batch_size * self._ranks.size
        size = max(completions // self._eval_group_size, self.args.prompts_per_rollout)
        return DataLoader(rows, batch_size=size, collate_fn=list, generator=torch.Generator())

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """Treat the whole data set as one on-policy step, so that no result depends on the batch size."""
        if callable(getattr(self.optimizer, "eval", None)):  # schedule-free optimizers swap in their average
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        with self._evaluating():
            groups = [group for batch in dataloader for group in self._eval_groups(batch)]
            rows = self.args.per_device_eval_batch_size
            rollout = self._finish_rollout(groups, rows)
            slots = [Slot(rollout, rollout.samples)]
            packs = self._planner.plan(slots, self.state.global_step, rows, self._eval_group_size)
            with inference(self.model), self._scorer.active():
                self.log_metric("loss", sum(self._pack_loss(self.model, pack) for pack in packs) * self._ranks.size)
            metrics = self._metrics.flush() | rollout_metrics(rollout.groups, self._judge.names)

        prediction = RolloutPrediction(rollout.groups)
        if self.compute_metrics is not None:
            metrics |= self.compute_metrics(prediction)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(prediction.predictions, prediction.label_ids, metrics, num_samples=len(groups))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.is_evaluating = True
        try:
            with self._metrics.apart():
                yield
        finally:
            self.is_evaluating = False

    def _eval_groups(self, rows: list[NumberedRow]) -> list[Group]:
        # Each evaluation draws the same random numbers, so a change in its metrics is the policy's.
        seed = derive_seed(self.args.seed, "evaluation")
        prompts = [replace(self._encoder.encode(row, index), seed=derive_seed(seed, index)) for index, row in rows]
        groups = self._sample_groups(prompts, self._eval_group_size)
        self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        return groups

    @property
    def _eval_group_size(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations


def _require_linear_heads(policy: nn.Module, reference: Reference | None) -> None:
    try:
        for model in (policy, *([reference.model] if reference else [])):
            linear_head(base_model(model))
    except UnsupportedModelError as reason:
        raise ValueError(f"`cast_lm_head_to_fp32` cannot serve this model, because {reason}. Turn it off.") from reason
