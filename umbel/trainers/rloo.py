"""REINFORCE with a leave-one-out baseline (RLOO, arXiv 2402.14740), implemented with `GRPOTrainer`'s hooks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from umbel.config.options import COUNT, NON_NEGATIVE, Rule, option
from umbel.losses import leave_one_out_advantages, token_sum
from umbel.losses.correction import CorrectionMode
from umbel.losses.importance import RatioLevel
from umbel.losses.reduction import LossType
from umbel.trainers.grpo.config import INEXACT, GRPOConfig
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.types import Group, MicroBatch, Sample

_MAX_LOG_RATIO = 20.0  # a product over many tokens could overflow, and would then make even a clipped gradient NaN
_RANGE = Rule(lambda bounds: len(bounds) == 2 and bounds[1] - bounds[0] > 0, "a minimum and a greater maximum")
_WHOLE = "RLOO treats a whole completion as one action. Use `GRPOTrainer` for a per-token loss."


@dataclass
class RLOOConfig(GRPOConfig):
    """The options of `RLOOTrainer`.

    It has the names and defaults of TRL's `RLOOConfig`, and also the options of `GRPOConfig` that apply to RLOO.
    """

    num_generations: int = option(
        2,
        "The number of completions to sample for each prompt. Each completion's baseline is the mean reward of the "
        "others.",
        COUNT,
    )
    beta: float = option(
        0.05,
        "The weight of the KL penalty, which RLOO subtracts from the reward. At 0, no reference model is loaded.",
        NON_NEGATIVE,
    )
    normalize_advantages: bool = option(
        False, "Whether to divide the advantages by their standard deviation over the generation batch."
    )
    reward_clip_range: list[float] | None = option(
        None,
        "The minimum and maximum to which each total reward is clipped, before the KL penalty is subtracted.",
        _RANGE,
    )
    vllm_importance_sampling_correction: bool = option(
        False,
        "Whether to apply the importance-sampling correction, which multiplies the loss by the ratio of the trainer's "
        "probability to the sampler's. RLOO uses one ratio for each completion.",
        needs=INEXACT,
    )
    loss_type: LossType = option(
        "grpo", "Cannot be changed in RLOO, whose loss is always the mean over completions.", refused=_WHOLE
    )
    importance_sampling_level: RatioLevel = option(
        "sequence",
        "Cannot be changed in RLOO, which always has one importance ratio for each completion.",
        refused=_WHOLE,
    )
    scale_rewards: str = option(
        "none",
        "Cannot be changed in RLOO. Use `normalize_advantages` to scale the advantages.",
        refused="Set `normalize_advantages`.",
    )

    def check(self) -> None:
        self.refuse(["top_entropy_quantile", "turn_advantages"], _WHOLE)
        self.refuse(["multi_objective_aggregation"], "RLOO compares summed rewards. Set `reward_weights`.")
        self.refuse(["use_bias_correction_kl"], "RLOO's KL penalty is in the reward, and has no ratio. Remove it.")
        self.refuse(["importance_weight_estimator"], "It would replace RLOO's baseline. Use `GRPOTrainer` for it.")
        if str(self.vllm_importance_sampling_mode).startswith("token"):
            self.refuse(["vllm_importance_sampling_mode"], _WHOLE)
        super().check()

    @property
    def usual_correction(self) -> CorrectionMode:
        return "sequence_mask"

    @property
    def kl_loss_weight(self) -> float:
        return 0.0


class RLOOTrainer(GRPOTrainer):
    """A trainer for REINFORCE with a leave-one-out baseline.

    A KL penalty is subtracted from each completion's reward. The advantage is that penalized reward minus the mean of
    the others in the group. The trainer has the same arguments and hooks as `GRPOTrainer`.
    """

    args: RLOOConfig
    algorithm = "RLOO"
    config_class = RLOOConfig
    needs_whole_samples = True

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        """Compute the rewards, and store each sample's policy and reference log-probabilities for the KL penalty.

        A later step that reuses a sample reads these log-probabilities instead of computing them again.
        """
        rewards = super().compute_rewards(samples)
        if self.args.beta:
            unscored = [sample for sample in samples if sample.old_logprobs is None]
            for sample, scores in zip(unscored, self.score(unscored), strict=True):
                sample.old_logprobs = scores.logprobs
            for sample, scores in zip(samples, self.score(samples, "reference"), strict=True):
                sample.ref_logprobs = scores.logprobs
        return rewards

    def compute_advantages(self, groups: list[Group]) -> list[Tensor]:
        rows = [torch.tensor(list(map(self._penalized, group.samples)), dtype=torch.float64) for group in groups]
        table = pad_sequence(rows, batch_first=True, padding_value=torch.nan)
        advantages = leave_one_out_advantages(table, self.args.normalize_advantages)
        return [row[: len(group.samples)] for row, group in zip(advantages, groups, strict=True)]

    def token_loss(self, batch: MicroBatch) -> Tensor:
        """Return RLOO's clipped loss for each token.

        Every token is given the log-ratio of its whole completion, so GRPO's mean over the tokens equals RLOO's loss
        for the completion.
        """
        log_ratio = token_sum(batch.logprobs - batch.old_logprobs, batch.mask).clamp(max=_MAX_LOG_RATIO) * batch.mask
        return super().token_loss(replace(batch, logprobs=log_ratio, old_logprobs=torch.zeros_like(log_ratio)))

    def _penalized(self, sample: Sample) -> float:
        args, reward = self.args, torch.nan if sample.reward is None else sample.reward
        if args.reward_clip_range is not None and sample.reward is not None:
            reward = min(max(reward, args.reward_clip_range[0]), args.reward_clip_range[1])
        if not args.beta or (args.mask_truncated_completions and not sample.completion.finished):
            return reward
        if sample.old_logprobs is None or sample.ref_logprobs is None:
            raise ValueError(
                "The log-probabilities for the KL penalty are missing. Call `super().compute_rewards` in your "
                "override, or set `beta=0`."
            )
        kl = (sample.old_logprobs - sample.ref_logprobs)[torch.tensor(sample.mask_array)]
        self.log_metric("kl", kl)
        return reward - args.beta * kl.sum().item()
