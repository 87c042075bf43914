"""Planning a GRPO step. Each token's weight is fixed first, so dropping, dividing and packing cannot change it."""

from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from umbel.learning.learner import Learner, Units
from umbel.losses import loss_weights, top_entropy_mask
from umbel.rollouts.groups import Rollout, SampleInfo, local_samples, transfer_samples
from umbel.scoring import RowScore
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.reweighting import advantage_shifts, log_weight, scored_members
from umbel.trainers.rollout.source import Batch
from umbel.types import Sample
from umbel.utils.metrics import Metrics

Infos = list[SampleInfo]


@dataclass(eq=False)
class Entry:
    """The role of one sample in one step.

    Attributes:
        stale: Whether the policy has been updated since the sample was drawn.
        is_trained: If False, the sample is computed only because its unit needs it, and its tokens add no loss.
        weight: The weight of each of the sample's tokens in the step's loss.
        uses: How many times the sample occurs in the step. It is still computed only once.
        shift: The amount that importance weighting adds to the sample's advantage.
    """

    info: SampleInfo
    group: Infos
    unit: Infos
    stale: bool
    is_trained: bool
    weight: float = 0.0
    uses: int = 0
    shift: float = 0.0
    high_entropy: Tensor | bool = True


@dataclass
class StepPlan:
    """This rank's part of a step.

    Attributes:
        step_samples: The number of completions in the whole step, including dropped ones.
        entropy_tokens: The number of tokens over which the whole step's mean entropy is taken.
    """

    packs: list[Units]
    entries: dict[Sample, Entry]
    step_samples: int
    entropy_tokens: int


@dataclass
class StepPlanner:
    """The planner of one step.

    Every rank computes the weights of all samples from their infos, but receives only the tokens of its own share.

    Attributes:
        version: The version of the current policy.
        threshold: Samples whose importance-weighted advantage has at most this magnitude are dropped.
    """

    args: GRPOConfig
    learner: Learner
    metrics: Metrics
    version: int
    threshold: float | None
    _entries: dict[SampleInfo, Entry] = field(default_factory=dict)

    def plan(self, batches: list[Batch], reads: list[str]) -> StepPlan:
        infos = [info for batch in batches for info in batch.infos]
        self._compute_weights(batches)
        self._drop_small([entry for entry in self._entries.values() if not entry.stale])
        units = self._take_share()
        high_entropy_tokens = self._score_before_training()

        entries = {info.sample: entry for info, entry in self._entries.items() if info.sample is not None}
        packs = self.learner.split([unit for unit in units if unit[0] in entries], read=reads)
        self.metrics.ratio("samples/kept_ratio", 0, len(infos) / self.learner.ranks.size)
        if self.args.entropy_coef or self.args.use_adaptive_entropy:
            # This adds only the count. Each pack adds its part of the loss.
            self.metrics.ratio("policy_loss", 0, 1 / self.learner.ranks.size)
        all_tokens = sum(counted_tokens(info, self.args) for info in infos)
        return StepPlan(packs, entries, len(infos), high_entropy_tokens or all_tokens)

    def _compute_weights(self, batches: list[Batch]) -> None:
        """Compute each sample's weight.

        The denominators count all the step's samples, including those that are dropped.
        """
        uses = [(info, batch.rollout) for batch in batches for info in batch.infos]
        for (info, rollout), weight in zip(uses, _token_weights(batches, self.args), strict=True):
            if (unit := rollout.unit_of.get(info)) is None:
                continue
            if info not in self._entries:
                group = rollout.groups[info.group]
                # Importance weights change a whole group's baseline, even if only some of its members are stale.
                members = group if self.args.importance_weighted_advantages else [info]
                stale = any(member.version != self.version for member in members)
                self._entries[info] = Entry(info, group, unit, stale, counted_tokens(info, self.args) > 0)
            self._entries[info].weight += weight
            self._entries[info].uses += 1
        for unit in self._units():
            if not all(info in self._entries for info in unit):
                raise ValueError(
                    f"`select_samples` keeps a sample of row {unit[0].row} with one that another step trains on. "
                    "Form units within a group, and let a step's completions be a multiple of `num_generations`."
                )

    def _units(self) -> list[Infos]:
        return list({entry.unit[0]: entry.unit for entry in self._entries.values()}.values())

    def _drop_small(self, settled: list[Entry]) -> None:
        """Stop training on the entries with small advantages, and drop each unit that has no trained sample left."""
        for entry in settled:
            entry.is_trained &= exceeds(entry.info.advantage + entry.shift, self.threshold)
        needed = {entry.unit[0] for entry in self._entries.values() if entry.is_trained}
        self._entries = {info: entry for info, entry in self._entries.items() if entry.unit[0] in needed}

    def _take_share(self) -> list[list[Sample]]:
        """Divide the units among the ranks, move their tokens accordingly, and return this rank's units."""
        units = self._units()
        shares = self.learner.shares(units, ([size for info in unit for size in info.sizes] for unit in units))
        transfer_samples(self.learner.ranks, [list(chain(*share)) for share in shares])
        return list(map(local_samples, shares[self.learner.ranks.rank]))

    def _score_before_training(self) -> int | None:
        """Score the samples where needed, to reweight the stale groups and to mark the high-entropy tokens.

        Return the number of high-entropy tokens in the step, or None if `top_entropy_quantile` is 1.
        """
        needs_entropy, entries = self.args.top_entropy_quantile < 1, self._entries.values()
        weighs = self.args.importance_weighted_advantages
        stale = {each.group[0]: each.group for each in entries if weighs and each.stale and scored_members(each.group)}
        members = [info for group in stale.values() for info in scored_members(group)]
        samples = local_samples([*members, *(self._entries if needs_entropy else ())])
        scores = {}
        if stale or needs_entropy:
            scores = dict(
                zip(samples, self.learner.score_by_name(samples, read=["entropy"] * needs_entropy), strict=True)
            )
        if stale:
            self._reweight_groups(list(stale.values()), members, scores)
        self._drop_small(list(entries))
        return self._mark_high_entropy(scores) if needs_entropy else None

    def _reweight_groups(self, groups: list[Infos], members: Infos, scores: dict[Sample, dict[str, Tensor]]) -> None:
        def own_weights() -> list[tuple[int, float]]:
            held = [(number, info.sample) for number, info in enumerate(members) if info.sample is not None]
            return [(n, log_weight(each, scores[each]["logprobs"], self.args)) for n, each in held]

        weights = torch.tensor([weight for _, weight in sorted(self.learner.ranks.gather(own_weights))])
        metrics = self.metrics if self.learner.ranks.is_main else None  # Every rank computes the same values.
        for info, shift in zip(members, advantage_shifts(groups, members, weights, self.args, metrics), strict=True):
            if info in self._entries:
                self._entries[info].shift = shift

    def _mark_high_entropy(self, scores: dict[Sample, dict[str, Tensor]]) -> int:
        held = [entry for entry in self._entries.values() if entry.info.sample is not None and entry.is_trained]
        masks = {entry: torch.tensor(entry.info.held.mask_array) for entry in held}
        own = [scores[entry.info.held]["entropy"][masks[entry]].repeat(entry.uses) for entry in held]
        entropy = torch.cat(self.learner.ranks.gather(lambda: [torch.cat([torch.empty(0), *own])]))
        if not len(entropy):
            return 0
        high = entropy[top_entropy_mask(entropy, torch.ones_like(entropy), self.args.top_entropy_quantile)]
        for entry in held:
            entry.high_entropy = masks[entry] & (scores[entry.info.held]["entropy"] >= high.min())
        return len(high)


def exceeds(advantage: Tensor | float, threshold: float | None) -> bool:
    """Return whether a sample with this advantage is trained on. Without a threshold, every sample is."""
    return threshold is None or bool((torch.as_tensor(advantage).abs() > threshold).any())


def counted_tokens(info: SampleInfo, args: GRPOConfig) -> int:
    return 0 if args.mask_truncated_completions and not info.finished else info.own_tokens


def is_trained(info: SampleInfo, rollout: Rollout, args: GRPOConfig) -> bool:
    return info in rollout.unit_of and counted_tokens(info, args) > 0


def _token_weights(batches: list[Batch], args: GRPOConfig) -> list[float]:
    """Return the per-token weight of each sample of each batch. Only the "bnpo" loss averages within each batch."""
    rows = [[counted_tokens(info, args) for info in batch.infos] for batch in batches if batch.infos]
    if not rows:
        return []
    rows = rows if args.loss_type == "bnpo" else [list(chain(*rows))]
    width = max(map(len, rows))
    lengths = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    weights = loss_weights(lengths, args.loss_type, args.max_completion_length).tolist()
    return [weight for padded, row in zip(weights, rows, strict=True) for weight in padded[: len(row)]]


def record_for_reuse(batches: list[Batch], args: GRPOConfig, learner: Learner) -> list[Sample]:
    """Set the `old_logprobs` that later steps need for `batches`, and return this rank's samples that they train on."""
    used = {info: each.rollout for each in batches for info in each.infos if is_trained(info, each.rollout, args)}
    needed = list(used)
    if args.importance_weighted_advantages:
        groups = {info.group: rollout.groups[info.group] for info, rollout in used.items()}
        needed += [info for group in groups.values() for info in scored_members(group)]
    missing = [sample for sample in local_samples(needed) if sample.old_logprobs is None]
    for sample, scores in zip(missing, learner.score_by_name(missing), strict=True):
        sample.old_logprobs = scores["logprobs"]
    return local_samples(used)


def align_sampler(
    rollout: Rollout, version: int, renormalize: RowScore | None, has_dropout: bool, args: GRPOConfig, learner: Learner
) -> None:
    """Undo top-k and top-p renormalization in the sampler's log-probabilities, if the loss reads them.

    vLLM reports log-probabilities over only the tokens that survive filtering. `renormalize` applies the same filtering
    to the trainer's logits, and the difference that this makes is subtracted from the sampler's values.

    This also records `old_logprobs` without dropout, which the importance-sampling correction needs if the model uses
    dropout.
    """
    is_read = args.corrects_engine or args.off_policy_mask_threshold is not None
    if not (renormalize and is_read) and not (args.corrects_engine and has_dropout):
        return
    trained = local_samples(
        info for info in rollout.infos if info.version == version and is_trained(info, rollout, args)
    )
    samples = [sample for sample in trained if sample.completion.logprob_array is not None]
    for sample, scores in zip(samples, learner.score_by_name(samples, row_score=renormalize), strict=True):
        sample.old_logprobs = scores["logprobs"]
        if renormalize:
            aligned = torch.tensor(sample.completion.logprob_array) + scores["logprobs"] - scores["row_scores"]
            sample.completion = replace(sample.completion, logprobs=aligned.numpy())
