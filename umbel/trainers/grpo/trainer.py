"""Group relative policy optimisation, as five hooks that a new algorithm can override."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback

from umbel.losses import group_advantages, normalized_sum_advantages
from umbel.trainers.base.model_card import Method
from umbel.trainers.base.policy import load_policy, policy_tokenizer, prepare_policy
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.objective import surrogate_loss
from umbel.trainers.grpo.plan import exceeds
from umbel.trainers.rollout.rewards import RewardFunctions, RewardSource
from umbel.trainers.rollout.rollout_func import read_rollout
from umbel.trainers.rollout_trainer import RolloutTrainer
from umbel.types import Group, MicroBatch, Prompt, Sample
from umbel.utils.models import inference

# Methods of TRL's trainer that are never called here, so that an override would silently do nothing.
_REPLACEMENTS = {
    "_generate_and_score_completions": "`compute_advantages`, or `generate`, `compute_rewards` or `select_samples`",
    "_generate": "`generate`",
    "_generate_single_turn": "`generate`",
    "_calculate_rewards": "`compute_rewards`",
    "_compute_loss": "`token_loss`",
    "_get_per_token_logps_and_entropies": "`token_loss`, whose batch has the log-probabilities and entropies",
    "prediction_step": "`token_loss`, or pass `compute_metrics`",
    "_get_train_sampler": "nothing: order the rows yourself, or stream them, with `shuffle_dataset=False`",
    "_get_eval_sampler": "nothing: each row is evaluated once, in order",
}


class GRPOTrainer(RolloutTrainer):
    """Samples a group of completions for each prompt, and reinforces those that beat their group.

    Each rollout passes through five hooks:

        generate → compute_rewards → compute_advantages → select_samples → token_loss

    Args:
        model: A causal language model, or its name or folder.
        reward_funcs: Functions (plain or async), sequence classifiers or their names. A function is called with the
            keywords `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and each
            other column, and returns a number or None for each completion.
        train_dataset: Rows with a `prompt`, which is a string or a list of messages. It may be a list or a stream.
        eval_dataset: The same, or a dict of several.
        processing_class: The tokenizer. By default, the one stored with the model.
        reward_processing_classes: For each reward function, its tokenizer if it is a model, or else None.
        rollout_func: Called as `rollout_func(prompts, trainer)` in place of sampling. It returns a dict of lists,
            with `prompt_ids`, `completion_ids`, and optionally `logprobs`, `env_mask` and fields of its own.
        ref_model: The KL term's reference. By default, a copy of `model` as it was passed.
        compute_metrics: Turns an evaluation's `RolloutPrediction` into further metrics.
    """

    _method: ClassVar[Method] = "GRPO"

    def __init__(
        self,
        model: str | Path | nn.Module,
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
        rollout_func: Callable[[list[Any], "GRPOTrainer"], Mapping[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        ref_model: str | Path | nn.Module | None = None,
        compute_metrics: Callable[[RolloutPrediction], dict[str, float]] | None = None,
    ) -> None:
        args = GRPOConfig.given(args)
        if tools or environment_factory is not None:
            raise NotImplementedError(
                "`tools` and `environment_factory` are not supported. Run the turns in `rollout_func`, and return an "
                "`env_mask` that is 0 on the tokens which the model did not write."
            )
        if not reward_funcs and not self._overrides("compute_rewards", "compute_advantages", "token_loss"):
            raise ValueError("There is no reward to learn from. Pass `reward_funcs`.")
        if rollout_func is not None and args.max_prompt_length is not None:
            raise ValueError(
                "`rollout_func` tokenises its own prompts. Cut them there, and remove `max_prompt_length`."
            )

        model = load_policy(model, args, quantization_config)
        tokenizer = policy_tokenizer(processing_class, model, args)
        judge = RewardFunctions(reward_funcs, reward_processing_classes, args.reward_weights, tokenizer, args)
        model = prepare_policy(model, args, peft_config, ref_model)
        self.rollout_func = rollout_func
        super().__init__(
            model,
            args,
            tokenizer,
            judge,
            ref_model,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer if processing_class is None else processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for method, hook in _REPLACEMENTS.items():
            if getattr(cls, method, None) is not getattr(Trainer, method, None):
                raise TypeError(f"{cls.__name__} defines TRL's `{method}`, which Umbel never calls. Override {hook}.")

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """One sample for each of this rank's prompts, which come repeated once for each completion."""
        if self.rollout_func is None:
            return super().generate(prompts)
        with self.accelerator.autocast(), inference(self.model):
            output = self.rollout_func([prompt.content for prompt in prompts], self)
        return read_rollout(prompts, output, self._sampler.sampling.stop_ids)

    def compute_advantages(self, groups: list[Group]) -> Tensor | Sequence[Sequence[Tensor | float]]:
        """For each group of the whole rollout, each sample's advantage: a scalar, or a tensor over its tokens."""
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            rewards = torch.tensor([[sample.rewards for sample in group.samples] for group in groups])
            return normalized_sum_advantages(rewards, self._judge.weights_for(rewards.size(-1)))
        scale: Any = self.args.scale_rewards
        return group_advantages(torch.stack([group.rewards for group in groups]), scale)

    def select_samples(self, groups: list[Group]) -> list[Sample]:
        """The samples of the whole rollout to train on. The others cost nothing, but stay in the denominators."""
        threshold = self._drop_threshold()

        def matters(sample: Sample) -> bool:
            return exceeds(sample.advantage, threshold)

        if self.args.importance_weighted_advantages:  # a small advantage may yet grow, unless all in its group are
            return [sample for group in groups if any(map(matters, group.samples)) for sample in group.samples]
        return [sample for group in groups for sample in group.samples if matters(sample)]

    def token_loss(self, batch: MicroBatch) -> Tensor:
        """The policy loss of each token, as `[samples, tokens]`.

        The trainer then applies the masks, adds the KL, entropy and router terms, and averages as `loss_type` says.
        """
        return surrogate_loss(batch, self.args, self._metrics)

    def _drop_threshold(self) -> float | None:
        args = self.args
        if args.gradient_filtering:
            return args.gradient_filtering_threshold
        has_other_terms = args.beta or args.entropy_coef or args.use_adaptive_entropy or self._objective.router_coef
        if has_other_terms or args.top_entropy_quantile < 1 or self._overrides("token_loss", "compute_loss"):
            return None
        return 0.0  # the loss is the advantage times something, so these samples have no gradient

    def _overrides(self, *hooks: str) -> bool:
        return any(getattr(getattr(self, hook), "__func__", None) is not getattr(GRPOTrainer, hook) for hook in hooks)

    def _needs_reference(self, ref_model: Any) -> bool:
        if self.args.beta or (ref_model is not None and self._overrides("token_loss")):
            return True
        if ref_model is not None or self.args.sync_ref_model:
            warnings.warn("`ref_model` and `sync_ref_model` have no effect without `beta` above 0.", stacklevel=4)
        return False
