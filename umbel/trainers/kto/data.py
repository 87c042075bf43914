"""Warnings about an imbalance between KTO's desirable and undesirable rows."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from umbel.trainers.kto.config import KTOConfig

# This is the paper's bound on the ratio of the two classes' weighted row counts. It is applied in both directions.
_LARGEST_IMBALANCE = 4 / 3
_ROWS_TO_JUDGE = 128


def advise_on_balance(labels: Iterable[bool], args: KTOConfig) -> None:
    flags = list(labels)
    counts = {"desirable": sum(flags), "undesirable": len(flags) - sum(flags)}
    rare, common = sorted(counts, key=counts.__getitem__)
    if not counts[rare]:
        warnings.warn(
            f"All {len(flags)} training rows seen are {common}. KTO can learn from one class, but nothing then pulls "
            "the other way. Check the labels, or in online KTO, `reward_threshold`.",
            stacklevel=2,
        )
        return
    weights = {name: getattr(args, f"{name}_weight") for name in counts}
    even = weights[common] * counts[common] / counts[rare]
    if not 1 / _LARGEST_IMBALANCE <= weights[rare] / even <= _LARGEST_IMBALANCE:
        warnings.warn(
            f"With {counts['desirable']} desirable and {counts['undesirable']} undesirable rows, one class outweighs "
            f"the other. Set `{rare}_weight` between {even:.3g} and {even * _LARGEST_IMBALANCE:.3g}.",
            stacklevel=2,
        )


@dataclass
class ClassWatch:
    """A check of the class balance on a run's first rows, for runs whose rows cannot be counted in advance."""

    args: KTOConfig
    is_needed: bool
    _labels: list[bool] = field(default_factory=list)

    def observe(self, labels: Iterable[bool], is_last: bool) -> None:
        self._labels += labels if self.is_needed else ()
        if self.is_needed and len(self._labels) >= (1 if is_last else _ROWS_TO_JUDGE):
            self.is_needed = False
            advise_on_balance(self._labels, self.args)
