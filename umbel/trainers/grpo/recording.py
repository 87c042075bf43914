"""What must be recorded about a fresh rollout while the policy that sampled it is still there."""

from dataclasses import replace

import torch

from umbel.scoring import RowScore
from umbel.trainers.base.passes import Passes
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.plan import is_trained
from umbel.trainers.grpo.reweighting import scored_members
from umbel.trainers.rollout.info import held_here
from umbel.trainers.rollout.schedule import Batch, Rollout
from umbel.types import Sample


def record_for_reuse(batches: list[Batch], args: GRPOConfig, passes: Passes) -> list[Sample]:
    """Set the `old_logprobs` that later steps need for `batches`. Return this rank's samples that those train on."""
    used = {info: each.rollout for each in batches for info in each.infos if is_trained(info, each.rollout, args)}
    needed = list(used)
    if args.importance_weighted_advantages:
        groups = {info.group: rollout.groups[info.group] for info, rollout in used.items()}
        needed += [info for group in groups.values() for info in scored_members(group)]
    missing = [sample for sample in held_here(needed) if sample.old_logprobs is None]
    for sample, scores in zip(missing, passes.score(missing), strict=True):
        sample.old_logprobs = scores["logprobs"]
    return held_here(used)


def align_sampler(
    rollout: Rollout, version: int, renormalize: RowScore | None, has_dropout: bool, args: GRPOConfig, passes: Passes
) -> None:
    """Put the sampler's log-probabilities on the same footing as the trainer's, if the loss reads them.

    An engine reports them over the tokens that survive top-k and the like. `renormalize` makes the same cut on the
    trainer's logits, and the difference that this makes there is taken off the engine's.
    """
    is_read = args.corrects_engine or args.off_policy_mask_threshold is not None
    if not (renormalize and is_read) and not (args.corrects_engine and has_dropout):
        return
    trained = held_here(info for info in rollout.infos if info.version == version and is_trained(info, rollout, args))
    samples = [sample for sample in trained if sample.completion.logprob_array is not None]
    for sample, scores in zip(samples, passes.score(samples, row_score=renormalize), strict=True):
        sample.old_logprobs = scores["logprobs"]
        if renormalize:
            aligned = torch.tensor(sample.completion.logprob_array) + scores["logprobs"] - scores["row_scores"]
            sample.completion = replace(sample.completion, logprobs=aligned.numpy())
