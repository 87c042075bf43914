"""The teacher of self-distillation: the policy or its moving average, which sees a privileged prompt."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from umbel import types
from umbel.learning.parallelism import Parallelism
from umbel.learning.reference import Reference
from umbel.learning.teacher import Teacher
from umbel.losses import Head
from umbel.modeling.fast_paths import FastPaths
from umbel.scoring import Scorer
from umbel.tree import Integers
from umbel.utils.models import vocabulary_size


class SelfTeacher(Teacher):
    """A teacher that reads each completion after its `Prompt.teacher`.

    It has no weights of its own. It runs `reference` if there is one, and otherwise the policy.
    """

    def __init__(self, policy: Scorer, reference: Reference | None, parallelism: Parallelism) -> None:
        if parallelism.shards_weights and not parallelism.is_fsdp:
            raise NotImplementedError("Self-distillation does not run under DeepSpeed ZeRO-3. Use FSDP2 instead.")
        self._reference, self.scorer = reference, reference.scorer if reference else policy
        self.model, self.scorers = self.scorer.model, {"": self.scorer}
        self.summary, self.sampled_from, self.vocabulary = "", None, vocabulary_size(self.model)
        self._all_run = parallelism.passes_are_collective

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths()

    def longest_pairs(self, sample: types.Sample) -> list[types.Sequence]:
        return [max(*sample.pairs, _privileged(sample), key=lambda each: each.length)]

    def heads(
        self,
        sequences: Sequence[types.Sequence],
        samples: Sequence[types.Sample],
        tokens: Sequence[Integers],
        temperature: float,
    ) -> list[tuple[Head, Tensor]]:
        with self._reference.swapped_in() if self._reference else nullcontext():
            heads = super().heads(list(map(_privileged, samples)) or sequences, samples, tokens, temperature)
        # Autocast caches cast weights, and the student's pass must not reuse those that were cast without gradient.
        torch.clear_autocast_cache()
        return heads


def _privileged(sample: types.Sample) -> types.Sequence:
    if (prompt := sample.prompt.teacher) is None or sample.forks:
        raise ValueError(
            f"Self-distillation needs each sample to be one sequence with a teacher's prompt, which a sample of row "
            f"{sample.prompt.index} is not. Keep the `Prompt` that `generate` gets, or set its `teacher`."
        )
    return types.Sequence(prompt.id_array, sample.completion.id_array, images=prompt.images)
