"""Planning an optimizer step: fix every token's weight, then drop, cut and spread the samples freely."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from umbel.losses import loss_weights, top_entropy_mask
from umbel.scoring import RowScore, Scorer
from umbel.scoring.readers import logprobs_alone, logprobs_and_entropy, with_row_scores
from umbel.trainers.base.passes import Passes, SampleScores
from umbel.trainers.base.reference import Reference
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.reweighting import Reweighter, scored_samples
from umbel.trainers.rollout.schedule import Rollout, Slot
from umbel.types import Group, Sample, spread
from umbel.utils.metrics import Metrics
from umbel.utils.models import dropout_rates

_CPU = torch.device("cpu")


@dataclass
class Entry:
    """A sample's part in one step.

    Attributes:
        weight: Of each of its tokens in the step's loss.
        uses: How often the step holds the sample. It is computed once all the same.
        stale: Whether the policy has moved since it was sampled.
    """

    sample: Sample
    group: Group
    advantage: Tensor
    stale: bool
    weight: float = 0.0
    uses: int = 0
    high_entropy: Tensor | bool = True


@dataclass
class Pack:
    """One forward pass. An empty one only keeps its rank in step with the others.

    Attributes:
        reweigh: The groups whose importance weights come from this very pass.
        step_samples: The completions in the whole step, dropped ones included.
        entropy_tokens: The tokens over which the whole step's mean entropy is taken.
    """

    entries: list[Entry]
    reweigh: list[Group]
    step_samples: int
    entropy_tokens: int

    @property
    def samples(self) -> list[Sample]:
        return [entry.sample for entry in self.entries]


@dataclass
class StepPlanner:
    """Every rank computes the same plan for all ranks, and takes its own part of it."""

    args: GRPOConfig
    policy: Scorer
    reference: Reference | None
    passes: Passes
    metrics: Metrics

    def plan(
        self, slots: list[Slot], version: int, rows: int, nominal_size: int, threshold: float | None = None
    ) -> list[Pack]:
        """This rank's packs.

        Args:
            version: Of the current policy.
            rows: A pack holds no more tokens than this many padded rows.
            nominal_size: The completions in a nominal micro-batch.
            threshold: Importance-weighted advantages up to this size are dropped.
        """
        samples = [sample for slot in slots for sample in slot.samples]
        entries = self._weigh(slots, version, nominal_size)
        _drop_small(entries, [entry for entry in entries.values() if not entry.stale], threshold)
        shares = self.passes.cut(self.policy, list(entries), rows)
        inline = self._look_ahead(entries, [batch for share in shares for batch in share], rows, threshold)
        self._score_reference(list(entries), rows)

        if self.args.top_entropy_quantile < 1:
            entropy_tokens = sum(
                entry.uses * int(torch.as_tensor(entry.high_entropy).sum()) for entry in entries.values()
            )
        else:
            entropy_tokens = sum(map(self._counted_tokens, samples))
        self.metrics.ratio("samples/kept_ratio", 0, len(samples) / len(shares))

        def pack(kept: list[Entry]) -> Pack:
            groups = dict.fromkeys(entry.group for entry in kept if entry.group in inline)
            return Pack(kept, list(groups), len(samples), entropy_tokens)

        kept = [[[entries[sample] for sample in batch if sample in entries] for batch in share] for share in shares]
        return list(map(pack, self.passes.mine([list(filter(None, share)) for share in kept])))

    def prepare_reuse(self, slots: list[Slot]) -> None:
        """Before the policy moves, record what later steps will need to know of it about `slots`."""
        rows = self.args.per_device_train_batch_size
        used = {s: slot.rollout.group_of[s] for slot in slots for s in slot.samples if self._is_trained(s, slot)}
        needed = list(used)
        if self.args.importance_weighted_advantages:
            groups = dict.fromkeys(used.values())
            needed = [s for group in groups for s in group.samples if s in used or s.reward is not None]
        missing = [sample for sample in needed if sample.old_logprobs is None]
        for sample, scores in self.passes.score(self.policy, missing, rows).items():
            sample.old_logprobs = scores.logprobs
        if self.args.sync_ref_model:
            self._score_reference(list(used), rows)

    def align_sampler(self, rollout: Rollout, renormalize: RowScore | None, rows: int) -> None:
        """Put a fresh rollout's sampler log-probabilities on the same footing as the trainer's, if the loss reads them.

        An engine reports them over the tokens that survive top-k and the like. `renormalize` makes the same cut on
        the trainer's logits, and the difference that this makes there is taken off the engine's.
        """
        corrects = self.args.corrects_engine
        is_read = corrects or self.args.off_policy_mask_threshold is not None
        if not (renormalize and is_read) and not (corrects and self._has_dropout):
            return
        whole = Slot(rollout, rollout.samples)
        samples = [s for s in whole.samples if self._is_trained(s, whole) and s.completion.logprobs]
        read = with_row_scores(renormalize) if renormalize else logprobs_alone
        for sample, scores in self.passes.score(self.policy, samples, rows, read).items():
            sample.old_logprobs = scores.logprobs
            if scores.row_scores is not None:
                aligned = torch.tensor(sample.completion.logprobs) + scores.logprobs - scores.row_scores
                sample.completion = replace(sample.completion, logprobs=tuple(aligned.tolist()))

    @cached_property
    def _has_dropout(self) -> bool:
        return bool(dropout_rates(self.policy.model))

    def _counted_tokens(self, sample: Sample) -> int:
        return 0 if self.args.mask_truncated_completions and not sample.completion.finished else sum(sample.loss_mask)

    def _is_trained(self, sample: Sample, slot: Slot) -> bool:
        return sample in slot.rollout.kept and self._counted_tokens(sample) > 0

    def _weigh(self, slots: list[Slot], version: int, nominal_size: int) -> dict[Sample, Entry]:
        """The step's denominators come from all its samples. Only then are any left out."""
        uses = [(sample, slot) for slot in slots for sample in slot.samples]
        lengths = torch.tensor([self._counted_tokens(sample) for sample, _ in uses]).view(-1, nominal_size)
        weights = loss_weights(lengths, self.args.loss_type, self.args.max_completion_length)
        entries: dict[Sample, Entry] = {}
        for (sample, slot), weight in zip(uses, weights.flatten().tolist(), strict=True):
            if not self._is_trained(sample, slot):
                continue
            stale = sample.policy_version != version
            entry = entries.setdefault(sample, Entry(sample, slot.rollout.group_of[sample], sample.advantage, stale))
            entry.weight += weight
            entry.uses += 1
        return entries

    def _look_ahead(
        self, entries: dict[Sample, Entry], batches: list[list[Sample]], rows: int, threshold: float | None
    ) -> set[Group]:
        """Settle whatever needs the current policy's view of more than one pack, and return the other stale groups."""
        needs_entropy = self.args.top_entropy_quantile < 1
        stale: dict[Group, list[Entry]] = defaultdict(list)
        if self.args.importance_weighted_advantages:
            for entry in entries.values():
                if entry.stale and scored_samples(entry.group):
                    stale[entry.group].append(entry)
        batch_of = {sample: number for number, batch in enumerate(batches) for sample in batch}

        def fits_one_pack(group: Group) -> bool:
            members = [*scored_samples(group), *(entry.sample for entry in stale[group])]
            return len({batch_of.get(sample) for sample in members}) == 1

        # Under dropout the training pass is too noisy to weigh by: its noise would add up over a completion.
        inline = set() if needs_entropy or self._has_dropout else set(filter(fits_one_pack, stale))
        ahead = [group for group in stale if group not in inline]
        members = [sample for group in ahead for sample in scored_samples(group)]
        read = logprobs_and_entropy if needs_entropy else logprobs_alone
        scores = self.passes.score(self.policy, [*members, *(entries if needs_entropy else ())], rows, read)
        if ahead:
            self._reweigh(ahead, members, scores, entries)
        _drop_small(entries, [entry for entry in entries.values() if entry.group not in inline], threshold)
        if needs_entropy and entries:
            self._mark_high_entropy(list(entries.values()), scores)
        return inline

    def _reweigh(
        self,
        groups: list[Group],
        members: list[Sample],
        scores: dict[Sample, SampleScores],
        entries: dict[Sample, Entry],
    ) -> None:
        logprobs = spread(members, [scores[sample].logprobs for sample in members], _CPU)
        shifts = Reweighter(self.args, self.metrics).shifts(groups, members, logprobs, log=self.passes.ranks.is_main)
        for sample, shift in zip(members, shifts, strict=True):
            if sample in entries:
                entries[sample].advantage = sample.advantage + shift

    def _mark_high_entropy(self, entries: list[Entry], scores: dict[Sample, SampleScores]) -> None:
        uses = [entry for entry in entries for _ in range(entry.uses)]
        entropy = torch.cat([scores[entry.sample].entropy for entry in uses])
        mask = torch.tensor([flag for entry in uses for flag in entry.sample.loss_mask])
        high = top_entropy_mask(entropy, mask, self.args.top_entropy_quantile)
        for entry, flags in zip(uses, high.split([len(entry.sample.loss_mask) for entry in uses]), strict=True):
            entry.high_entropy = flags

    def _score_reference(self, samples: list[Sample], rows: int) -> None:
        if self.reference is not None:
            self.reference.score(samples, rows)


def exceeds(advantage: Tensor, threshold: float | None) -> bool:
    """Whether a sample with this advantage is trained on. Without a threshold, all are."""
    return threshold is None or bool((advantage.abs() > threshold).any())


def _drop_small(entries: dict[Sample, Entry], settled: list[Entry], threshold: float | None) -> None:
    for entry in settled:
        if not exceeds(entry.advantage, threshold):
            del entries[entry.sample]
