"""Planning an optimizer step: fix every token's weight, then drop, share out and cut the samples freely."""

from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from umbel.learning.learner import Learner, Units
from umbel.losses import loss_weights, top_entropy_mask
from umbel.rollouts.groups import Rollout, SampleInfo, hand_over, held_here
from umbel.scoring import RowScore
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.reweighting import Reweighter, log_weights, scored_members
from umbel.trainers.rollout.source import Batch
from umbel.types import Sample
from umbel.utils.metrics import Metrics

Infos = list[SampleInfo]


@dataclass(eq=False)
class Entry:
    """A sample's part in one step.

    Attributes:
        stale: Whether the policy has moved since it was sampled.
        is_trained: If not, it is computed only for the sake of its unit, and none of its tokens count.
        weight: Of each of its tokens in the step's loss.
        uses: How often the step holds the sample. It is computed once all the same.
        shift: What importance weighting adds to its advantage.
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
        step_samples: The completions in the whole step, dropped ones included.
        entropy_tokens: The tokens over which the whole step's mean entropy is taken.
    """

    packs: list[Units]
    entries: dict[Sample, Entry]
    step_samples: int
    entropy_tokens: int


@dataclass
class StepPlanner:
    """Plans one step. Every rank weighs all samples by their infos, and gets the tokens of its own share alone.

    Attributes:
        version: Of the current policy.
        threshold: Importance-weighted advantages up to this size are dropped.
    """

    args: GRPOConfig
    learner: Learner
    metrics: Metrics
    version: int
    threshold: float | None
    _entries: dict[SampleInfo, Entry] = field(default_factory=dict)

    def plan(self, batches: list[Batch], reads: list[str]) -> StepPlan:
        infos = [info for batch in batches for info in batch.infos]
        self._weigh(batches)
        self._drop_small([entry for entry in self._entries.values() if not entry.stale])
        units = self._take_share()
        high_entropy_tokens = self._score_ahead()

        entries = {info.sample: entry for info, entry in self._entries.items() if info.sample is not None}
        packs = self.learner.split([unit for unit in units if unit[0] in entries], read=reads)
        self.metrics.ratio("samples/kept_ratio", 0, len(infos) / self.learner.ranks.size)
        if self.args.entropy_coef or self.args.use_adaptive_entropy:
            self.metrics.ratio("policy_loss", 0, 1 / self.learner.ranks.size)  # its packs add their parts
        all_tokens = sum(counted_tokens(info, self.args) for info in infos)
        return StepPlan(packs, entries, len(infos), high_entropy_tokens or all_tokens)

    def _weigh(self, batches: list[Batch]) -> None:
        """The step's denominators come from all its samples. Only then are any left out."""
        uses = [(info, batch.rollout) for batch in batches for info in batch.infos]
        for (info, rollout), weight in zip(uses, _token_weights(batches, self.args), strict=True):
            if (unit := rollout.unit_of.get(info)) is None:
                continue
            if info not in self._entries:
                group = rollout.groups[info.group]
                # Importance weights move a whole group's baseline, even if only some of its members are stale.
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
        """A unit goes once none of its samples is trained on."""
        for entry in settled:
            entry.is_trained &= exceeds(entry.info.advantage + entry.shift, self.threshold)
        needed = {entry.unit[0] for entry in self._entries.values() if entry.is_trained}
        self._entries = {info: entry for info, entry in self._entries.items() if entry.unit[0] in needed}

    def _take_share(self) -> list[list[Sample]]:
        """This rank's units, whose tokens it gets from their owners."""
        units = self._units()
        shares = self.learner.shares(units, ([size for info in unit for size in info.sizes] for unit in units))
        hand_over(self.learner.ranks, [list(chain(*share)) for share in shares])
        return list(map(held_here, shares[self.learner.ranks.rank]))

    def _score_ahead(self) -> int | None:
        """Reweigh the stale groups. Mark the step's tokens of high entropy, and return their number."""
        needs_entropy, entries = self.args.top_entropy_quantile < 1, self._entries.values()
        weighs = self.args.importance_weighted_advantages
        stale = {each.group[0]: each.group for each in entries if weighs and each.stale and scored_members(each.group)}
        members = [info for group in stale.values() for info in scored_members(group)]
        samples = held_here([*members, *(self._entries if needs_entropy else ())])
        scores = {}
        if stale or needs_entropy:
            scores = dict(
                zip(samples, self.learner.score_by_name(samples, read=["entropy"] * needs_entropy), strict=True)
            )
        if stale:
            self._reweigh(list(stale.values()), members, scores)
        self._drop_small(list(entries))
        return self._mark_high_entropy(scores) if needs_entropy else None

    def _reweigh(self, groups: list[Infos], members: Infos, scores: dict[Sample, dict[str, Tensor]]) -> None:
        def own_weights() -> list[tuple[int, float]]:
            held = [(number, info.sample) for number, info in enumerate(members) if info.sample is not None]
            return [(n, log_weights([each], scores[each]["logprobs"][None], self.args).item()) for n, each in held]

        weights = torch.tensor([weight for _, weight in sorted(self.learner.ranks.gather(own_weights))])
        shifts = Reweighter(self.args, self.metrics).shifts(groups, members, weights, log=self.learner.ranks.is_main)
        for info, shift in zip(members, shifts.tolist(), strict=True):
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
    """Whether a sample with this advantage is trained on. Without a threshold, all are."""
    return threshold is None or bool((torch.as_tensor(advantage).abs() > threshold).any())


def counted_tokens(info: SampleInfo, args: GRPOConfig) -> int:
    return 0 if args.mask_truncated_completions and not info.finished else info.own_tokens


def is_trained(info: SampleInfo, rollout: Rollout, args: GRPOConfig) -> bool:
    return info in rollout.unit_of and counted_tokens(info, args) > 0


def _token_weights(batches: list[Batch], args: GRPOConfig) -> list[float]:
    """For each sample of each batch. Only 'bnpo' averages within batches."""
    rows = [[counted_tokens(info, args) for info in batch.infos] for batch in batches if batch.infos]
    if not rows:
        return []
    rows = rows if args.loss_type == "bnpo" else [list(chain(*rows))]
    width = max(map(len, rows))
    lengths = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    weights = loss_weights(lengths, args.loss_type, args.max_completion_length).tolist()
    return [weight for padded, row in zip(weights, rows, strict=True) for weight in padded[: len(row)]]


def record_for_reuse(batches: list[Batch], args: GRPOConfig, learner: Learner) -> list[Sample]:
    """Set the `old_logprobs` that later steps need for `batches`. Return this rank's samples that those train on."""
    used = {info: each.rollout for each in batches for info in each.infos if is_trained(info, each.rollout, args)}
    needed = list(used)
    if args.importance_weighted_advantages:
        groups = {info.group: rollout.groups[info.group] for info, rollout in used.items()}
        needed += [info for group in groups.values() for info in scored_members(group)]
    missing = [sample for sample in held_here(needed) if sample.old_logprobs is None]
    for sample, scores in zip(missing, learner.score_by_name(missing), strict=True):
        sample.old_logprobs = scores["logprobs"]
    return held_here(used)


def align_sampler(
    rollout: Rollout, version: int, renormalize: RowScore | None, has_dropout: bool, args: GRPOConfig, learner: Learner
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
    for sample, scores in zip(samples, learner.score_by_name(samples, row_score=renormalize), strict=True):
        sample.old_logprobs = scores["logprobs"]
        if renormalize:
            aligned = torch.tensor(sample.completion.logprob_array) + scores["logprobs"] - scores["row_scores"]
            sample.completion = replace(sample.completion, logprobs=aligned.numpy())
