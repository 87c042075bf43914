"""The loss of a DPO step, as a sum over its pairs.

Anything that couples the pairs, such as AOT's sorting, is computed before the first training pass. The pairs can
therefore be split into packs in any way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from umbel.learning.pack import Scores
from umbel.losses.dpo import SORTING, aligned_logprobs
from umbel.trainers.dpo.config import DPOConfig
from umbel.trainers.preference.trainer import PreferenceTrainer
from umbel.types import Sample

Pair = list[Sample]  # [chosen, rejected]


class DPOObjective:
    """The loss function of one step. Every rank builds it from all the step's pairs, and calls it on its own packs."""

    reads = ("mean_logits", "is_top")

    def __init__(self, trainer: PreferenceTrainer, args: DPOConfig, pairs: list[Pair]) -> None:
        self._trainer, self._args, self._pairs = trainer, args, pairs
        self._places = {chosen: place for place, (chosen, _) in enumerate(pairs)}
        self._lengths = _table([_length(each) for pair in pairs for each in pair])
        self._reference = self._totals(trainer.reference_totals)
        self._weights = self._wpo_weights() if args.use_weighting else torch.ones(len(pairs))
        self._sorted_loss, self._slopes = self._linearized_sorting()
        # The 'sft' loss is a mean over the step's chosen tokens, which WPO scales by the mean of its weights.
        self._sft_scale = self._weights.sum().item() / max(self._lengths[:, 0].sum().item(), 1)

    def __call__(self, samples: list[Sample], scores: Scores) -> tuple[Tensor, Tensor]:
        places = [self._places[chosen] for chosen in samples[::2]]
        lengths, reference, weights, slopes = (
            each[places].to(scores.mask.device, non_blocking=True)
            for each in (self._lengths, self._reference, self._weights, self._slopes)
        )
        tokens = scores.logprobs.unflatten(0, (-1, 2))
        logprobs = tokens.sum(-1)
        if self._args.ld_alpha is not None:
            is_shared = scores.mask.unflatten(0, (-1, 2)).cumsum(-1) <= lengths.amin(-1).view(-1, 1, 1)
            logprobs = (tokens * is_shared).sum(-1).lerp(logprobs, self._args.ld_alpha)

        losses = self._sorted_loss + (slopes * (logprobs - logprobs.detach())).sum(-1)
        for loss, weight in self._args.losses:
            if loss.loss_type == "sft":
                losses = losses - weight * self._sft_scale * tokens[:, 0].sum(-1)
            elif loss.loss_type not in SORTING:
                losses = losses + weight * weights * loss(logprobs, reference, lengths)
        rewards = self._args.beta * (logprobs.detach() - reference)
        self._log(scores, logprobs, rewards)
        return losses.sum(), rewards.flatten()

    def _totals(self, score: Callable[[list[Sample]], list[float]]) -> Tensor:
        """Return each completion's total log-probability as `[pairs, 2]`, with `ld_alpha` applied to excess tokens."""
        samples = to_score(self._pairs, self._args)
        totals = torch.tensor(score(samples))
        if self._args.ld_alpha is None:
            return totals.view(-1, 2)
        whole, start_of_longer = totals.view(-1, 3).split([2, 1], -1)
        is_longer = self._lengths > self._lengths.flip(-1)
        return torch.where(is_longer, start_of_longer.lerp(whole, self._args.ld_alpha), whole)

    def _wpo_weights(self) -> Tensor:
        samples = [each for pair in self._pairs for each in pair]
        totals = self._trainer.policy_totals(samples, lambda logits, _, targets: aligned_logprobs(logits, targets))
        return (_table(totals) / self._lengths).sum(-1).exp()

    def _linearized_sorting(self) -> tuple[float, Tensor]:
        """Return the AOT losses' mean over the step, and their sum's gradient for each total log-probability."""
        losses = [(loss, weight) for loss, weight in self._args.losses if loss.loss_type in SORTING]
        if not losses or not self._pairs:
            return 0.0, torch.zeros_like(self._reference)
        logprobs = self._totals(self._trainer.policy_totals).requires_grad_()
        with torch.enable_grad():
            total = torch.stack(
                [weight * loss(logprobs, self._reference, self._lengths) for loss, weight in losses]
            ).sum()
        return total.item() / len(self._pairs), torch.autograd.grad(total, logprobs)[0]

    def _log(self, scores: Scores, logprobs: Tensor, rewards: Tensor) -> None:
        assert scores.mean_logits is not None and scores.is_top is not None
        log = self._trainer.log_metric
        for side, name in enumerate(("chosen", "rejected")):
            log(f"logps/{name}", logprobs[:, side])
            log(f"rewards/{name}", rewards[:, side])
            log(f"logits/{name}", scores.mean_logits[side::2], scores.mask[side::2])
        log("rewards/margins", rewards[:, 0] - rewards[:, 1])
        log("rewards/accuracies", rewards[:, 0] > rewards[:, 1])
        log("mean_token_accuracy", scores.is_top[::2], scores.mask[::2])


def to_score(pairs: list[Pair], args: DPOConfig) -> list[Sample]:
    """Return the samples whose total log-probabilities the loss needs, pair by pair.

    With `ld_alpha`, each pair is followed by its longer completion, truncated to the length of the shorter one. That is
    a prefix of a sample in the pair, so it adds no token to the prefix tree.
    """
    if args.ld_alpha is None:
        return [each for pair in pairs for each in pair]
    ordered = (sorted(pair, key=_length) for pair in pairs)
    return [
        each
        for pair, (shorter, longer) in zip(pairs, ordered, strict=True)
        for each in (*pair, longer.first_tokens(int(longer.mask_array.nonzero()[0][_length(shorter) - 1]) + 1))
    ]


def _length(sample: Sample) -> int:
    return int(sample.mask_array.sum())


def _table(values: list[int] | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 2)
