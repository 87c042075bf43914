"""What an evaluation hands to `compute_metrics`."""

import numpy as np
from numpy.typing import NDArray
from transformers import EvalPrediction

from umbel.data.encoder import LABEL
from umbel.types import Group, Sample

_PADDING = -100


class RolloutPrediction(EvalPrediction):
    """Every completion of an evaluation, in the order of its rows.

    Attributes:
        predictions: The completions' ids as `[completions, tokens]`, padded with -100.
        label_ids: Their total rewards, NaN where no function applied.
        groups: For each row, its samples.
    """

    def __init__(self, groups: list[Group]) -> None:
        rows = [sample.completion.id_array for group in groups for sample in group.samples]
        predictions = np.full((len(rows), max(map(len, rows))), _PADDING, dtype=np.int64)
        for padded, row in zip(predictions, rows, strict=True):
            padded[: len(row)] = row
        super().__init__(predictions, label_ids=np.concatenate([group.rewards.numpy() for group in groups]))
        self.groups = groups


class FeedbackPrediction(EvalPrediction):
    """Every labelled row of a KTO or DPO evaluation. A pair is two rows, its chosen side first.

    Attributes:
        predictions: Each row's implicit reward, β times its log-ratio. It is 0 if its completion was cut to nothing.
        label_ids: Whether it is desirable.
        samples: The rows themselves.
    """

    def __init__(self, samples: list[Sample], rewards: dict[int, float]) -> None:
        predictions = np.array([rewards.get(place, 0.0) for place in range(len(samples))])
        super().__init__(predictions, label_ids=np.array([sample.extras[LABEL] for sample in samples]))
        self.samples = samples


class TokenPrediction(EvalPrediction):
    """Every row of an SFT evaluation, from its first target on. Both arrays are `[rows, tokens]`.

    Attributes:
        predictions: Each target's log-probability, and 0 elsewhere.
        label_ids: Each target's id, and -100 elsewhere.
        samples: The rows themselves.
    """

    def __init__(self, samples: list[Sample], logprobs: dict[int, NDArray[np.float32]]) -> None:
        shape = len(samples), max((sample.completion.length for sample in samples), default=0)
        predictions, labels = np.zeros(shape, dtype=np.float32), np.full(shape, _PADDING)
        for place, values in logprobs.items():
            sample, length = samples[place], samples[place].completion.length
            predictions[place, :length] = values[:length]
            labels[place, :length] = np.where(sample.mask_array, sample.completion.id_array, _PADDING)
        super().__init__(predictions, label_ids=labels)
        self.samples = samples
