"""Group relative policy optimization (GRPO).

To follow a step from its prompts to its gradient, read `run_step`, `_next_rollout` and `plan_step` in that order. The
five hooks that they call come after them.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.config.options import warn_if_set
from umbel.data.rows import NumberedRow
from umbel.episodes.sequences import TURN_REWARDS
from umbel.learning.models import Models
from umbel.learning.pack import Pack, check_reads
from umbel.learning.teacher import TeacherSource, check_teacher_ids
from umbel.losses import group_advantages, normalized_sum_advantages
from umbel.modeling.fast_paths import FastPaths
from umbel.rollouts.advantages import Advantages, rollout_from_infos, rollout_from_samples
from umbel.rollouts.episodes import build_agent, rows_for
from umbel.rollouts.groups import Rollout, SampleInfo, renumbered, whole_groups
from umbel.rollouts.metrics import has_zero_variance, log_rollout
from umbel.rollouts.rewards import RewardSource
from umbel.rollouts.rollouts import Task
from umbel.trainers.base.overrides import if_overridden, is_replaced
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.base.source import Source, check_rows, check_train_dataset
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.entropy import AdaptiveEntropyAttribute, EntropyControl
from umbel.trainers.grpo.objective import Objective, surrogate_loss
from umbel.trainers.grpo.plan import StepPlanner, align_sampler, exceeds, record_for_reuse
from umbel.trainers.grpo.turns import turn_advantages
from umbel.trainers.rollout.rollout_func import Asked, read_rollout, rollout_keywords
from umbel.trainers.rollout.source import Batch, RolloutBuffer, RolloutSource, StepSamples
from umbel.trainers.rollout.trainer import SamplingTrainer
from umbel.types import Group, MicroBatch, Prompt, Sample
from umbel.utils.models import dropout_rates, inference

_HOOKS = ("generate", "compute_rewards", "compute_advantages", "select_samples", "token_loss")


class GRPOTrainer(AdaptiveEntropyAttribute, SamplingTrainer):
    """The trainer for group relative policy optimization (GRPO).

    It samples a group of completions for each prompt, and reinforces those with a higher reward than their group's
    mean. Each rollout passes through five hooks, which a subclass can override:

        generate → compute_rewards → compute_advantages → select_samples → token_loss

    Args:
        model: A causal language model, or its name or folder.
        reward_funcs: Reward functions (plain or async), sequence classifiers, or the names of classifiers. A function
            gets the keyword arguments `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric` and
            `log_extra`, and one for each other column. It returns a number or None for each completion.
        train_dataset: Rows with a `prompt`, which is a string or a list of messages, and optionally an `image` or
            `images`. The dataset may also be a list or a stream.
        eval_dataset: A dataset of the same kind, or a dict of several.
        processing_class: The tokenizer, or the processor if prompts have images. Defaults to the one stored with the
            model.
        reward_processing_classes: One entry for each reward function: its tokenizer if it is a model, or else None.
        tools: `MCPTools`, or functions that the policy may call, each with type hints and a docstring.
        environment_factory: A function that makes an environment for an episode, or a dict of such functions from which
            each row picks one.
        harness: A function that takes a row and a base URL for OpenAI's or Anthropic's API, plays an episode,
            and returns its reward. docs/agents.md describes tools, environments and harnesses.
        rollout_func: A function that replaces sampling, called as `rollout_func(prompts, trainer)`. It returns a dict
            of lists with the keys `prompt_ids` and `completion_ids`, and optionally `logprobs`, `env_mask` and keys of
            its own. If it has a further parameter named `rows` or `requests`, without a default, that parameter gets
            each prompt's columns or its `Prompt`.
        ref_model: The reference model of the KL term. Defaults to a copy of the initial `model`.
        compute_metrics: A function that computes extra metrics from an evaluation's `RolloutPrediction`.
        teacher_model, teacher_processing_class, heads: As for `BaseTrainer`. They are for use in your own hooks.
        model_init: As for `BaseTrainer`.

    Attributes:
        config_class: The class that `args` must have.
        reads: The optional fields that `token_loss` needs in its batch, out of "hidden_states", "teacher" and
            "top_logprobs".
        needs_reference: Whether to keep a reference model for the hooks, even if `beta` is 0.
        has_custom_loss: Whether `token_loss` may read `batch.ref_logprobs`, or rely on the units and extras that
            `select_samples` sets, also in evaluation. Defaults to whether `token_loss` is overridden.
        trains_on_zero_advantages: Whether a sample with an advantage of 0 can have a gradient. If not, such samples are
            skipped. Defaults to whether `token_loss` or `compute_loss` is overridden.
        needs_whole_samples: Whether `compute_advantages` or `select_samples` needs more of a sample than its `reward`,
            `rewards` and scalar `advantage`. If so, every rank gets all of a rollout's tokens while they run. Defaults
            to whether either is overridden.
    """

    args: GRPOConfig
    algorithm: ClassVar[str | None] = "GRPO"
    config_class: ClassVar[type[GRPOConfig]] = GRPOConfig
    reads: Sequence[str] = ()
    has_custom_loss: bool = if_overridden("token_loss")
    trains_on_zero_advantages: bool = if_overridden("token_loss", "compute_loss")
    needs_whole_samples: bool = if_overridden("compute_advantages", "select_samples")
    _empty_step_has_loss = True
    _own_source: RolloutSource | None = None  # A subclass may wrap it, or bring a source of its own.

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        ref_model: str | Path | nn.Module | None = None,
        compute_metrics: Callable[[RolloutPrediction], dict[str, float]] | None = None,
        teacher_model: TeacherSource | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
        heads: Mapping[str, nn.Module] | None = None,
        harness: Callable[..., Any] | None = None,
        model_init: ModelInit | None = None,
    ) -> None:
        args = self.config_class.given(args)
        if rollout_func is not None and (tools or environment_factory is not None or harness is not None):
            raise ValueError("`rollout_func` plays its own episodes. Remove it, or the tools, environment or harness.")
        agent = build_agent(tools, environment_factory, harness, args)
        self._given_code = {
            "rewards": reward_funcs,
            "tools": tools,
            "environment": environment_factory,
            "harness": harness,
        }
        train_dataset = rows_for(agent, train_dataset, eval_dataset, args)
        own_rewards = agent.reward_names if agent else ()
        self._check_inputs(args, bool(reward_funcs or own_rewards), rollout_func is not None)
        if TURN_REWARDS not in own_rewards:
            warn_if_set(args, ["turn_advantages"], "tools or an environment that reward single turns")
        check_train_dataset(train_dataset, args, args.prompts_per_rollout)
        if isinstance(teacher_model, Mapping):
            check_rows(train_dataset, eval_dataset, partial(check_teacher_ids, teacher_model))
        sources = processing_class, quantization_config, teacher_model, teacher_processing_class
        datasets = train_dataset, eval_dataset
        models = Models.load(
            model, args, *sources, datasets=datasets, samples=True, is_agent=bool(agent), peft_config=peft_config
        )
        self._task = Task.build(models, args, agent, reward_funcs, reward_processing_classes, samples=True)
        self._encoder = self._task.encoder
        check_rows(train_dataset, eval_dataset, self._encoder.check)
        self.needs_reference = self._wants_reference(args, ref_model)
        super().__init__(
            models,
            args,
            train_dataset,
            eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
            peft_config=peft_config,
            ref_model=ref_model if self.needs_reference else None,
            heads=heads,
        )
        self.rollout_func = rollout_func
        self._asked_by_rollout_func: Asked | None = None  # This is set only while `rollout_func` runs.
        self.sampler = self._rollouts.sampler  # Building it here reports a backend's errors before training.
        self._entropy = EntropyControl(args, self.ranks)

    # The step

    def run_step(self, model: nn.Module, batches: int) -> tuple[Tensor, list[Pack]]:
        # The source prefetches under `max_staleness`, and calls `_next_rollout` when its buffer is used up.
        samples: StepSamples = self._take(batches)
        packs = self._plan(samples)  # `plan_step`
        return self._train_on(packs, model), packs  # `Learner.forward_backward`, which calls `token_loss`

    def make_source(self) -> Source[StepSamples]:
        args = self.args
        self._check_inputs(args, bool(self.reward_func_names), self.rollout_func is not None)
        check_train_dataset(self.train_dataset, args, args.prompts_per_rollout)
        self._prompts = self.make_prompts(self.train_dataset, self._rollouts)
        sizes = args.prompts_per_rollout, args.num_generations, args.per_device_train_batch_size
        buffer = RolloutBuffer(*sizes, args.batches_per_rollout, args.num_iterations)
        self._own_source = RolloutSource(self._prompts, self._rollouts, buffer, self._next_rollout)
        return self._own_source

    def _next_rollout(self) -> Rollout:
        args = self.args
        groups = self._sample(self._prompts.take(args.prompts_per_rollout))  # `generate` and `compute_rewards`
        sampled = list(groups)
        for _ in range(args.dynamic_sampling_max_rounds if args.dynamic_sampling else 0):
            if not (zero_variance := [index for index, group in enumerate(groups) if has_zero_variance(group)]):
                break
            sampled += (more := self._sample(self._prompts.take_further(len(zero_variance))))
            for index, group in zip(zero_variance, more, strict=True):
                groups[index] = group
        rollout = self._with_advantages(renumbered(groups))  # `compute_advantages` and `select_samples`

        rollout.sampled_tokens = sum(info.length for group in sampled for info in group)
        log_rollout(self._log.metrics, sampled, self.reward_func_names)
        if args.dynamic_sampling:
            self._log.metrics.mean("dynamic_sampling/sampled_ratio", len(sampled) / len(groups))
        self._rollouts.completions.keep(rollout.groups)
        return rollout

    def plan_step(self, data: StepSamples) -> list[Pack]:
        args, learner, metrics, version = self.args, self._learner, self._log.metrics, self.state.global_step
        has_dropout, reads = bool(dropout_rates(self.model)), ["entropy", *self.reads, *self.router_reads]
        reads_reference = args.kl_loss_weight or (learner.reference and self.has_custom_loss)

        # Record what depends on the policy that drew the samples, before this step changes it.
        for rollout in data.fresh:
            align_sampler(rollout, version, self.sampler.renormalize, has_dropout, args, learner)
        if data.reused:
            self.before_reuse(reused := record_for_reuse(data.reused, args, learner))
            if reads_reference and args.sync_ref_model:
                learner.score_reference(reused)
        # Fix each token's weight, divide the samples among the ranks, and split them into packs. Importance-weighted
        # advantages are known only here, so in that case the plan drops the small ones in place of `select_samples`.
        threshold = self._drop_threshold() if args.importance_weighted_advantages else None
        plan = StepPlanner(args, learner, metrics, version, threshold).plan(data.batches, reads)
        if reads_reference:
            learner.score_reference(plan.entries)
        if args.top_logprobs and not self.is_evaluating:
            _warn_of_missing_top(plan.entries)
        loss = Objective(args, plan, self.token_loss, metrics, self._entropy, self.router_term)
        return learner.pad_across_ranks(plan.packs, Pack([], loss, reads))

    # The hooks

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """Return one sample for each of this rank's prompts. A prompt is repeated once for each of its completions.

        An override may return a list of samples in place of any one sample, even an empty list. Groups then differ in
        size.
        """
        if (asked := self._asked_by_rollout_func) is not None:
            samples = super().generate(prompts)
            asked.prompts.extend(prompts)
            asked.routes.extend(record for sample in samples for record in sample.completion.routes)
            return samples
        if self.rollout_func is None:
            return super().generate(prompts)
        self._asked_by_rollout_func = asked = Asked([], [])
        try:
            with self.accelerator.autocast(), inference(self.model):
                keywords = rollout_keywords(self.rollout_func, prompts)
                output = self.rollout_func([prompt.content for prompt in prompts], self, **keywords)
        finally:
            self._asked_by_rollout_func = None
        return read_rollout(prompts, output, self.sampler.sampling.stop_ids, *asked)

    def compute_advantages(self, groups: list[Group]) -> Advantages:
        """Return the advantage of each sample in each group.

        `groups` holds the whole rollout, from all ranks. An advantage is a scalar, or a tensor with one value for each
        completion token.
        """

        def padded(rows: list[list[Any]]) -> Tensor:
            tensors = [torch.tensor(row, dtype=torch.float64) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=torch.nan)

        if self._credits_turns:
            weight = self._task.rewards.weights[-1].item()
            return turn_advantages(groups, weight, str(self.args.scale_rewards))
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            rewards = padded([[sample.rewards for sample in group.samples] for group in groups])
            table = normalized_sum_advantages(rewards, self._task.rewards.weights_for(rewards.size(-1)))
        else:
            totals = [[torch.nan if each.reward is None else each.reward for each in group.samples] for group in groups]
            table = group_advantages(padded(totals), self.args.scale_rewards)  # type: ignore[arg-type]
        sizes = [len(group.samples) for group in groups]
        return table if min(sizes) == max(sizes) else [row[:size] for row, size in zip(table, sizes, strict=True)]

    def select_samples(self, groups: list[Group]) -> list[Sample]:
        """Return the samples to train on, out of the whole rollout.

        The other samples get no forward pass, but still count in the denominators of the loss. An override may return a
        list of samples in place of any one sample. Such a list is a unit, which stays together in one batch of
        `token_loss`.
        """
        threshold = self._drop_threshold()

        def matters(sample: Sample) -> bool:
            # Under unnormalized weights, equal rewards other than 0 get an advantage once they are stale.
            return exceeds(sample.advantage, threshold) or (self.args.weighs_rewards and bool(sample.reward))

        # Reweighting may enlarge a small advantage, unless all in its group are small.
        if self.args.importance_weighted_advantages:
            return [sample for group in groups if any(map(matters, group.samples)) for sample in group.samples]
        return [sample for group in groups for sample in group.samples if matters(sample)]

    def token_loss(self, batch: MicroBatch) -> Tensor:
        """Return the policy loss of each token, as `[samples, tokens]`.

        The trainer then applies the masks, adds the KL, entropy and router terms, and averages as `loss_type`
        specifies.
        """
        return surrogate_loss(batch, self.args, self._log.metrics)

    def before_reuse(self, samples: list[Sample]) -> None:
        """Receive this rank's samples that later steps will train on, before the policy is updated.

        Override this to `score` them under the policy that sampled them.
        """

    def encode_prompt(self, prompt: str | list[Any]) -> Prompt:
        """Tokenize a string or a list of messages like a row's prompt, for use with `generate` or `score`."""
        return self._encoder.encode({"prompt": prompt}, 0, with_teacher=False)

    # Evaluation and state

    def end_step(self) -> None:
        self._entropy.end_step()
        if self.args.use_adaptive_entropy:
            self.log_metric("entropy_coef", self._entropy.coef)
        if self._own_source:
            self._log.tokens(self._own_source.tokens, self._encoder.cut if self.args.max_prompt_length else None)

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> RolloutPrediction:
        rollout = self._with_advantages(self._sample_held_out(rows, self.args.eval_group_size))
        self.evaluate_step(StepSamples([Batch(rollout, group) for group in rollout.groups], fresh=[rollout]))
        log_rollout(self._log.metrics, rollout.groups, self.reward_func_names)
        self._rollouts.completions.write(self.state.global_step, split, rollout.groups)
        return RolloutPrediction(whole_groups(self.ranks, rollout.groups))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"entropy": self._entropy.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._entropy.load_state_dict(state.get("entropy", {}))

    def batch_shape(self) -> dict[str, Any]:
        names = ("generation_batch_size", "num_generations", "num_iterations")
        return {name: getattr(self.args, name) for name in names} | super().batch_shape()

    @property
    def fast_paths(self) -> FastPaths:
        return self._rollouts.fast_paths

    @property
    def _credits_turns(self) -> bool:
        agent = self._task.episodes and self._task.episodes.agent
        return bool(self.args.turn_advantages and agent and TURN_REWARDS in agent.reward_names)

    def _with_advantages(self, groups: list[list[SampleInfo]]) -> Rollout:
        hooks: Any = self
        # Only a custom loss may depend on the selection, so an evaluation otherwise keeps all samples.
        if self.is_evaluating and not self.has_custom_loss:
            keep_all = partial(GRPOTrainer.select_samples, self)
            hooks = SimpleNamespace(compute_advantages=self.compute_advantages, select_samples=keep_all)
        if self._credits_turns or self.needs_whole_samples:
            return rollout_from_samples(hooks, groups, self.ranks)
        return rollout_from_infos(hooks, groups)

    def _drop_threshold(self) -> float | None:
        """Return the largest absolute advantage that is not trained on, or None to train on all samples."""
        args = self.args
        if self.is_evaluating:
            return None
        if args.gradient_filtering:
            return args.gradient_filtering_threshold
        has_other_terms = args.kl_loss_weight or args.entropy_coef or args.use_adaptive_entropy or self.router_coef
        has_other_loss = "teacher" in self.reads or self.trains_on_zero_advantages
        if has_other_terms or has_other_loss or args.top_entropy_quantile < 1:
            return None
        return 0.0  # The loss is proportional to the advantage, so these samples have no gradient.

    def _check_inputs(self, args: GRPOConfig, has_rewards: bool, has_rollout_func: bool) -> None:
        check_reads(self.reads)
        has_baseline = is_replaced(self, "compute_advantages")
        has_loss = "teacher" in self.reads or self.has_custom_loss
        if not (has_rewards or has_baseline or has_loss or is_replaced(self, "compute_rewards")):
            raise ValueError("There is no reward to learn from. Pass `reward_funcs`.")
        if args.weighs_rewards and has_baseline:
            raise ValueError(
                "`importance_weight_estimator='unnormalized'` computes advantages from the rewards, and would discard "
                "those of your `compute_advantages`. Use 'self_normalized', which only shifts them."
            )
        if args.adaptive_prompts and not (has_rewards or is_replaced(self, "compute_rewards")):
            raise ValueError("`adaptive_prompts` chooses prompts by their rewards. Pass `reward_funcs`, or remove it.")
        if args.num_generations == 1 and not (has_baseline or has_loss):
            raise ValueError(
                "`num_generations` is 1, but an advantage compares completions of one prompt. Set it to at least 2, "
                "or give a baseline of your own in `compute_advantages`."
            )
        if args.num_generations == 1 and has_rewards and args.learns_from_rewards and not has_baseline:
            warnings.warn(
                "With `num_generations=1` every advantage is 0, so rewards count only if `token_loss` reads "
                "`sample.reward`. Give a baseline of your own in `compute_advantages`.",
                stacklevel=3,
            )
        if has_rollout_func and args.max_staleness:
            raise ValueError("`rollout_func` cannot run ahead of its step. Use a `harness`, or set `max_staleness=0`.")
        if has_rollout_func and args.sampling_mask_replay:
            raise ValueError(
                "`rollout_func` cannot return the tokens that the filters kept, which `sampling_mask_replay` needs. "
                "Override `generate` or use a `harness` instead, or remove the option."
            )
        if has_rollout_func and args.max_prompt_length is not None:
            raise ValueError(
                "`rollout_func` tokenizes its own prompts. Truncate them there, and remove `max_prompt_length`."
            )

    def _wants_reference(self, args: GRPOConfig, ref_model: Any) -> bool:
        may_read_it = "teacher" in self.reads or any(is_replaced(self, hook) for hook in _HOOKS)
        if args.uses_reference or self.needs_reference or (ref_model is not None and may_read_it):
            return True
        if ref_model is not None or args.sync_ref_model:
            warnings.warn("`ref_model` and `sync_ref_model` have no effect without `beta` above 0.", stacklevel=3)
        return False


def _warn_of_missing_top(samples: Iterable[Sample]) -> None:
    if any(sample.completion.top is None and sample.completion.length for sample in samples):
        warnings.warn(
            "Some samples do not list the sampler's likeliest tokens, so `score_centering` and `sampling_mask_replay` "
            "do not apply to them. Sample with Umbel's engine or vLLM, and keep `Completion.top` in your hooks.",
            stacklevel=2,
        )
