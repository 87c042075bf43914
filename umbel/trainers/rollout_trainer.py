"""The loop that on-policy trainers share: prompts to rollouts, rollouts to steps."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from umbel.data.rows import is_stream
from umbel.modeling.head import linear_head
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.traits import context_length
from umbel.scoring import TokenScores
from umbel.trainers.base.passes import pairs_of
from umbel.trainers.base.policy import router_coefficient
from umbel.trainers.base.reference import Reference
from umbel.trainers.base.state import Progress
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.objective import EntropyControl, Objective
from umbel.trainers.grpo.plan import Pack, StepPlanner
from umbel.trainers.policy_trainer import PolicyTrainer
from umbel.trainers.rollout.groups import finish_rollout, replace_flat_groups
from umbel.trainers.rollout.metrics import rollout_metrics
from umbel.trainers.rollout.prompts import PromptFeed, check_datasets
from umbel.trainers.rollout.rewards import RewardFunctions
from umbel.trainers.rollout.sampler import prompt_encoder
from umbel.trainers.rollout.schedule import Rollout, Schedule, Slot
from umbel.types import Group, MicroBatch, Sample
from umbel.utils.models import base_model

_SILENT_ROLLOUTS_TO_WARN = 10


class RolloutTrainer(PolicyTrainer[Pack]):
    """Runs the hooks that a subclass defines."""

    args: GRPOConfig

    def __init__(
        self, model: nn.Module, args: GRPOConfig, tokenizer: Any, judge: RewardFunctions, ref_model: Any, **options: Any
    ) -> None:
        encoder = prompt_encoder(model, tokenizer, args)
        check_datasets(options["train_dataset"], options["eval_dataset"], encoder.check, args, args.prompts_per_rollout)
        router_coef = router_coefficient(model, args)
        super().__init__(model, args, encoder, judge, **options)
        head = args.temperature, args.cast_lm_head_to_fp32
        if self._needs_reference(ref_model):
            self._reference = Reference(self.model, ref_model, self._passes, self._parallelism, *head)
        if args.cast_lm_head_to_fp32:
            _require_linear_heads(self.model, self.ref_model or self.model)
        self._scorer = self._passes.scorer(self.model, *head)
        self._build_sampler(self._scorer)
        entropy = EntropyControl(args, self._ranks)
        self._objective = Objective(args, lambda batch: self.token_loss(batch), self._metrics, entropy, router_coef)
        self._planner = StepPlanner(args, self._scorer, self._reference, self._passes, self._metrics)
        self._silent_rollouts = 0

    @abstractmethod
    def compute_advantages(self, groups: list[Group]) -> Tensor | Sequence[Sequence[Tensor | float]]: ...

    @abstractmethod
    def select_samples(self, groups: list[Group]) -> list[Sample]: ...

    @abstractmethod
    def token_loss(self, batch: MicroBatch) -> Tensor: ...

    @abstractmethod
    def _drop_threshold(self) -> float | None:
        """The largest |advantage| that is not trained on, or None to train on all."""

    @abstractmethod
    def _needs_reference(self, ref_model: Any) -> bool: ...

    def _fit_context_of(self, other: nn.Module) -> None:
        """Keep samples short enough for a second model too."""
        context, args = context_length(base_model(other)), self.args
        if context is None or context >= (self._groups.context or math.inf):
            return
        self._groups.context = context
        rooms = (self._encoder.room, prompt_encoder(other, self._tokenizer, args).room)
        self._encoder.room = min(filter(None, rooms))
        check_datasets(self.train_dataset, self.eval_dataset, self._encoder.check, args)
        sampling = self._sampler.sampling
        self._sampler.sampling = replace(sampling, max_tokens=min(sampling.max_tokens, context))

    def _finish_rollout(self, groups: list[Group], rows: int) -> Rollout:
        self._sampler.rest()
        rollout = finish_rollout(self, self._ranks, groups, select=not self.is_evaluating)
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
            prompts = self._ranks.from_main(lambda: self._feed.take(count))  # a stream may differ between ranks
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
        self._unlogged = rollout.groups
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

    def _score_pack(self, model: nn.Module, pack: Pack) -> TokenScores:
        return self._scorer.score(pairs_of(pack.samples), model, self._balances_router(pack))

    def _scores_to_loss(self, pack: Pack, scores: TokenScores) -> Tensor:
        return self._objective(pack, scores)

    def _balances_router(self, pack: Pack) -> bool:
        return bool(self._objective.router_coef and pack.entries)

    def _end_step(self) -> None:
        args, entropy = self.args, self._objective.entropy
        entropy.end_step()
        if args.use_adaptive_entropy:
            self.log_metric("entropy_coef", entropy.coef)
        super()._end_step()

    # Checkpoints

    def _batch_shape(self) -> dict[str, Any]:
        args = self.args
        names = ("generation_batch_size", "num_generations", "num_iterations", "gradient_accumulation_steps")
        return {name: getattr(args, name) for name in names} | {"batch size × processes": args.slot_size}

    def _resume(self, progress: Progress | None) -> None:
        args, entropy = self.args, self._objective.entropy
        progress = progress or Progress({}, entropy_coef=args.entropy_coef)
        self._feed = PromptFeed(self.train_dataset, self._encoder, args, progress.cursor, progress.prompts)
        self._schedule = Schedule(args.slots_per_rollout, args.num_iterations, progress.dealt, progress.rollout)
        if args.use_adaptive_entropy:
            entropy.coef, entropy.is_low = progress.entropy_coef, progress.entropy_is_low

    def _progress(self, blank: Progress) -> Progress:
        feed, schedule, entropy = self._feed, self._schedule, self._objective.entropy
        return replace(
            blank,
            cursor=feed.position,
            prompts=feed.taken,
            dealt=schedule.dealt,
            entropy_coef=entropy.coef,
            entropy_is_low=entropy.is_low,
            rollout=schedule.rollout,
        )

    # Evaluation

    def _evaluate_rows(self, batches: DataLoader[Any], split: str) -> tuple[RolloutPrediction, dict[str, float]]:
        size, rows = self._eval_group_size, self.args.per_device_eval_batch_size
        with self._sampler.unmixed():
            groups = [group for batch in batches for group in self._eval_groups(batch, self._encoder, size)]
        rollout = self._finish_rollout(groups, rows)
        self._log_eval_loss(self._planner.plan([Slot(rollout, rollout.samples)], self.state.global_step, rows, size))
        if self.args.log_completions:
            self._run_log.completions(self.state.global_step, split, rollout.groups)
        return RolloutPrediction(rollout.groups), rollout_metrics(rollout.groups, self._judge.names)

    def _eval_batch_rows(self) -> int:
        # Sampling bounds its own memory, so it need never take less at once than it does in training.
        return max(super()._eval_batch_rows() // self._eval_group_size, self.args.prompts_per_rollout)

    @property
    def _eval_group_size(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations


def _require_linear_heads(*models: nn.Module) -> None:
    try:
        for model in models:
            linear_head(base_model(model))
    except UnsupportedModelError as reason:
        raise ValueError(f"`cast_lm_head_to_fp32` cannot serve this model, because {reason}. Turn it off.") from reason
