"""Planning a KTO step: the mismatched pairs and their baseline are those of the whole step, however it is cut."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from umbel.scoring import Scorer
from umbel.trainers.base.passes import Passes
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.data import LengthLimit
from umbel.types import Completion, Ids, Sample
from umbel.utils.metrics import Metrics


@dataclass
class KTOStep:
    """A step's rows, within `max_length`.

    Attributes:
        cut: How many of them that shortened.
        trained: Those that have a completion left.
        mismatched: Each of their prompts with the completion of the row before it, cyclically.
        last_completion: For the step after.
    """

    rows: list[Sample]
    cut: int
    trained: list[Sample]
    mismatched: list[Sample]
    last_completion: Ids | None

    @property
    def for_reference(self) -> list[Sample]:
        return _side_by_side(self.trained + self.mismatched)


@dataclass
class KTOPack:
    """One forward pass.

    Attributes:
        step_rows: How many rows the whole step has.
        baseline: The step's z.
    """

    samples: list[Sample]
    step_rows: int
    baseline: float


@dataclass
class KTOPlanner:
    """Every rank computes the same plan for all ranks, and takes its own part of it.

    Attributes:
        score_reference: Sets the `ref_logprobs` of samples, in passes of so many rows.
    """

    args: KTOConfig
    policy: Scorer
    score_reference: Callable[[Sequence[Sample], int], None]
    limit: LengthLimit
    passes: Passes
    metrics: Metrics

    def pair_up(self, rows: list[Sample], previous: Ids | None) -> KTOStep:
        """`previous` is the last completion of the step before, which is the partner of a step's only row."""
        limited = list(map(self.limit.apply, rows))
        trained = [row for row in limited if row.completion.ids]
        completions = [row.completion.ids for row in trained]
        partners = completions[-1:] + completions[:-1] if len(trained) != 1 else [previous or ()]
        mismatched = [
            self.limit.apply(Sample(row.prompt, Completion(ids)))
            for row, ids in zip(trained, partners, strict=True)
            if ids and self.args.loss_type == "kto"
        ]
        cut = sum(ours is not row for ours, row in zip(limited, rows, strict=True))
        return KTOStep(limited, cut, trained, mismatched, completions[-1] if completions else previous)

    def plan(self, step: KTOStep, batch_rows: int) -> list[KTOPack]:
        """This rank's packs, each no larger than `batch_rows` padded rows."""
        self.limit.report_empty(step.rows)
        self.metrics.ratio("rows/cut_ratio", step.cut, len(step.rows))
        self.metrics.ratio("rows/empty_ratio", len(step.rows) - len(step.trained), len(step.rows))

        self.score_reference(step.for_reference, batch_rows)
        scores = self.passes.score(self.policy, _side_by_side(step.mismatched), batch_rows)
        log_ratios = [scores[pair].logprobs.sum().item() - reference_total(pair) for pair in step.mismatched]
        baseline = max(fmean(log_ratios), 0.0) if log_ratios else 0.0
        self.metrics.mean("kl", baseline)
        shares = self.passes.cut(self.policy, _side_by_side(step.trained), batch_rows)
        return [KTOPack(batch, len(step.rows), baseline) for batch in self.passes.mine(shares)]


def reference_total(sample: Sample) -> float:
    assert sample.ref_logprobs is not None
    return sample.ref_logprobs.sum().item()


def with_same_prompt(samples: list[Sample]) -> list[list[Sample]]:
    groups: dict[Ids, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.prompt.ids].append(sample)
    return list(groups.values())


def _side_by_side(samples: list[Sample]) -> list[Sample]:
    """In this order, a forward pass computes each prompt once."""
    return [sample for group in with_same_prompt(samples) for sample in group]
