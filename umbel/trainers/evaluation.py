"""The predictions that an evaluation passes to `compute_metrics`."""

from collections.abc import Callable, Mapping
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import EvalPrediction

from umbel.data.encoder import LABEL
from umbel.types import Group, Sample
from umbel.utils.distributed import Ranks

_PADDING = -100
_INDEX = "evaluation/index"


class HeldOutValues:
    """A collector of what a loss computes for each sample of an evaluation, in whichever pack and rank holds it."""

    def __init__(self) -> None:
        self._values: list[tuple[int, NDArray[np.float32]]] = []

    def add(self, samples: list[Sample], values: Tensor) -> None:
        self._values += zip((each.extras[_INDEX] for each in samples), values.float().cpu().numpy(), strict=True)

    def collect(
        self, samples: list[Sample], evaluate: Callable[[], object], ranks: Ranks
    ) -> dict[int, NDArray[np.float32]]:
        """Call `evaluate`, and return the values that all ranks added, by their sample's index in `samples`."""
        for index, sample in enumerate(samples):
            sample.extras[_INDEX] = index
        self._values.clear()
        evaluate()
        return dict(ranks.gather(self._values.copy))


class RolloutPrediction(EvalPrediction):
    """All the completions of an evaluation, in the order of its rows.

    Attributes:
        predictions: The token ids of the completions as `[completions, tokens]`, padded with -100.
        label_ids: The total reward of each completion, or NaN if no reward function applied.
        groups: The group of samples for each row.
    """

    def __init__(self, groups: list[Group]) -> None:
        rows = [sample.completion.id_array for group in groups for sample in group.samples]
        predictions = np.full((len(rows), max(map(len, rows))), _PADDING, dtype=np.int64)
        for padded, row in zip(predictions, rows, strict=True):
            padded[: len(row)] = row
        super().__init__(predictions, label_ids=np.concatenate([group.rewards.numpy() for group in groups]))
        self.groups = groups


class FeedbackPrediction(EvalPrediction):
    """All the labeled rows of a KTO, DPO or reward evaluation. A pair counts as two rows, with the chosen one first.

    Attributes:
        predictions: Each row's implicit reward, which is β times its log-ratio to the reference. It is 0 if truncation
            removed the whole completion. For a reward model, it is the score, and pairs over `max_length` are left out.
        label_ids: Whether each row is desirable.
        samples: The sample of each row.
    """

    def __init__(self, samples: list[Sample], rewards: Mapping[int, SupportsFloat]) -> None:
        predictions = np.array([float(rewards.get(index, 0.0)) for index in range(len(samples))])
        super().__init__(predictions, label_ids=np.array([sample.extras[LABEL] for sample in samples]))
        self.samples = samples


class TokenPrediction(EvalPrediction):
    """The per-token results of an SFT evaluation.

    Both arrays have the shape `[rows, tokens]`. Each row starts at its first target, which is a token that SFT trains
    on.

    Attributes:
        predictions: The log-probability of each target, and 0 for other tokens.
        label_ids: The id of each target, and -100 for other tokens.
        samples: The sample of each row.
    """

    def __init__(self, samples: list[Sample], logprobs: dict[int, NDArray[np.float32]]) -> None:
        shape = len(samples), max((sample.completion.length for sample in samples), default=0)
        predictions, labels = np.zeros(shape, dtype=np.float32), np.full(shape, _PADDING)
        for index, values in logprobs.items():
            sample, length = samples[index], samples[index].completion.length
            predictions[index, :length] = values[:length]
            labels[index, :length] = np.where(sample.mask_array, sample.completion.id_array, _PADDING)
        super().__init__(predictions, label_ids=labels)
        self.samples = samples
