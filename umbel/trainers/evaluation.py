"""What an evaluation hands to `compute_metrics`."""

import numpy as np
from transformers import EvalPrediction

from umbel.types import Group

_PADDING = -100


class RolloutPrediction(EvalPrediction):
    """Every completion of an evaluation, in the order of its rows.

    Attributes:
        predictions: The completions' ids as `[completions, tokens]`, padded with -100.
        label_ids: Their total rewards, NaN where no function applied.
        groups: For each row, its samples.
    """

    def __init__(self, groups: list[Group]) -> None:
        rows = [sample.completion.ids for group in groups for sample in group.samples]
        width = max(map(len, rows))
        predictions = np.array([row + (_PADDING,) * (width - len(row)) for row in rows], dtype=np.int64)
        super().__init__(predictions, label_ids=np.concatenate([group.rewards.numpy() for group in groups]))
        self.groups = groups
