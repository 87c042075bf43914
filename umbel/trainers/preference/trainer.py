"""`PreferenceTrainer`, the base of the trainers that compare whole completions with a reference model."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from umbel.data.rows import is_stream
from umbel.learning.learner import Role
from umbel.learning.models import Models
from umbel.learning.pack import Pack, Scores
from umbel.scoring import RowScore
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.evaluation import FeedbackPrediction, HeldOutValues
from umbel.trainers.preference.config import PreferenceConfig
from umbel.trainers.preference.precomputed import PrecomputedReference
from umbel.types import Sample

# This maps a pack's samples and their scores to the sum of their losses, and to each sample's implicit reward.
RowLoss: TypeAlias = Callable[[list[Sample], Scores], tuple[Tensor, Tensor]]


class PreferenceTrainer(BaseTrainer):
    """A trainer that scores whole completions under the policy and a reference, whose scores may be precomputed.

    Every rank holds all of a step's samples and passes the same samples to each method. The ranks share the work. An
    evaluation collects each sample's implicit reward.

    Attributes:
        samples_per_row: The number of samples that one row of a batch holds. It sets the size of the forward passes.
    """

    args: PreferenceConfig
    needs_reference = True
    samples_per_row: ClassVar[int] = 1

    def __init__(self, models: Models, args: PreferenceConfig, train_dataset: Any, *more: Any, **keywords: Any) -> None:
        if args.precompute_ref_log_probs and train_dataset is not None and is_stream(train_dataset):
            raise ValueError("A stream's rows are not known ahead. Turn `precompute_ref_log_probs` off.")
        super().__init__(models, args, train_dataset, *more, **keywords)
        self._began_as_reference = keywords.get("ref_model") is None
        self._precomputed: PrecomputedReference | None = None
        self._held_out = HeldOutValues()

    def policy_totals(self, samples: list[Sample], of_logits: RowScore | None = None) -> list[float]:
        """Return each completion's total log-probability under the policy, without gradient.

        If `of_logits` is given, return the sum of its values over the completion's tokens instead.
        """
        with self._batches():
            return self._totals(samples, "policy", of_logits)

    def reference_totals(self, samples: list[Sample]) -> list[float]:
        """Return each completion's total log-probability under the reference.

        Adjacent samples with the same prompt share its computation.
        """
        if self._precomputed is None:
            with self._batches():
                return self._totals(samples, "reference")
        if self._began_as_reference and not self._has_trained and not self._precomputed.knows(samples):
            self._precomputed.add(samples, self.policy_totals(samples))
        return self._precomputed.totals(samples)

    def precompute_reference(self, batches: Callable[[], Iterable[list[Sample]]]) -> None:
        """Score every sample that `reference_totals` will be asked for, and free the reference model.

        The scores are read from the cache on disk if it has them.
        """
        args, reference = self.args, self._learner.reference
        assert reference is not None
        folder = Path(args.precompute_ref_cache_dir or Path(args.output_dir) / "_reference_cache")
        with self._runnable("reference"), self._batches(args.precompute_ref_batch_size):
            identity = f"{reference.checksum()} {args.mixed_precision}"
            self._precomputed, self._scored_at = (
                PrecomputedReference(identity, batches, folder, self.ranks),
                self._date.now,
            )
            self._precomputed.fill(lambda samples: self._totals(samples, "reference"))
        self._learner.reference = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state, and refresh the precomputed scores if the chat template writes the date.

        A resumed run goes back to its original date, which changes the tokens of its prompts.
        """
        super().load_state_dict(state)
        if self._precomputed and self._date.is_written and self._date.now != self._scored_at:
            with self._runnable(), self._batches(self.args.precompute_ref_batch_size):
                self._precomputed.fill(self._totals_before_training)
            self._scored_at = self._date.now

    def _totals_before_training(self, samples: list[Sample]) -> list[float]:
        if not self._began_as_reference or self._has_trained:
            raise ValueError(
                "The chat template writes the date, and the reference's scores for the day on which this run began are "
                "not in the cache. Set `precompute_ref_cache_dir` to the earlier run's `_reference_cache` folder."
            )
        return self._totals(samples, "policy")

    def pack_rows(self, units: Iterable[Any], loss: RowLoss, rows: int, read: Collection[str]) -> list[Pack]:
        """Build packs as `pack` does, for a loss that is averaged over the step's `rows`.

        This also adds the router loss and logs the entropy.
        """

        def whole(samples: list[Sample], scores: Scores) -> Tensor:
            total, rewards = loss(samples, scores)
            assert scores.entropy is not None
            self.log_metric("entropy", scores.entropy, scores.mask)
            if self.is_evaluating:
                self._held_out.add(samples, rewards)
            return (total + self.router_term(scores) * len(samples) / self.samples_per_row) / rows

        with self._batches():
            return self.pack(units, whole, [*read, "entropy", *self.router_reads])

    def evaluate_samples(self, samples: list[Sample], step: Any) -> FeedbackPrediction:
        """Evaluate `step`, and return the implicit reward of each sample.

        `step` holds `samples` in the form that `plan_step` takes.
        """
        rewards = self._held_out.collect(samples, lambda: self.evaluate_step(step), self.ranks)
        return FeedbackPrediction(samples, rewards)

    def _batches(self, rows: int | None = None) -> AbstractContextManager[None]:
        usual = self.args.per_device_eval_batch_size if self.is_evaluating else self.args.per_device_train_batch_size
        return self._learner.batch_size_limit((rows or usual) * self.samples_per_row, binds=bool(rows))

    def _totals(self, samples: list[Sample], role: Role, of_logits: RowScore | None = None) -> list[float]:
        mine = [sample for (sample,) in self._learner.own_share([[sample] for sample in samples])]
        name = "row_scores" if of_logits else "logprobs"
        return self.ranks.gather(
            lambda: [each[name].sum().item() for each in self._learner.score_by_name(mine, role, row_score=of_logits)]
        )
