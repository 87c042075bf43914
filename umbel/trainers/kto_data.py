"""What KTO says about its data before and while it trains: the balance of classes, and what `max_length` cut."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from umbel.trainers.kto_config import KTOConfig
from umbel.types import Completion, Sample

# The paper's range for (desirable weight × rows) / (undesirable weight × rows), which is as good either way round.
_LARGEST_IMBALANCE = 4 / 3
_ROWS_TO_JUDGE = 128


def _warn_of_one_class(labels: list[bool]) -> None:
    warnings.warn(
        f"All {len(labels)} training rows seen are {'desirable' if labels[0] else 'undesirable'}. KTO can learn from "
        "one class, but nothing then pulls the other way. Check the labels, or in online KTO, `reward_threshold`.",
        stacklevel=3,
    )


def advise_on_balance(labels: Iterable[bool], args: KTOConfig) -> None:
    flags = list(labels)
    counts = {"desirable": sum(flags), "undesirable": len(flags) - sum(flags)}
    rare, common = sorted(counts, key=counts.__getitem__)
    if not counts[rare]:
        _warn_of_one_class(flags)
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
    """Warns once if rows that could not be counted ahead all have one label."""

    is_needed: bool
    _labels: list[bool] = field(default_factory=list)

    def observe(self, labels: Iterable[bool]) -> None:
        self._labels += labels if self.is_needed else ()
        if self.is_needed and len(self._labels) >= _ROWS_TO_JUDGE:
            self.is_needed = False
            if len(set(self._labels)) == 1:
                _warn_of_one_class(self._labels)


@dataclass
class LengthLimit:
    """Keeps the first `tokens` of a prompt and its completion together."""

    tokens: int | None
    _has_warned: bool = False

    def apply(self, sample: Sample) -> Sample:
        """A sample that is cut is no longer `finished`. Its completion may be left empty."""
        if self.tokens is None or sample.tokens.length <= self.tokens:
            return sample
        room = max(self.tokens - len(sample.prompt.ids), 0)
        return replace(sample, completion=Completion(sample.completion.ids[:room], finished=False), loss_mask=())

    def report_empty(self, rows: list[Sample]) -> None:
        sample = next((row for row in rows if not row.completion.ids), None)
        if sample is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The prompt of row {sample.prompt.index} has {len(sample.prompt.ids)} tokens, which leaves its "
                f"completion none within {self.tokens}. Such rows teach nothing, and the metric `rows/empty_ratio` "
                "counts them. Raise `max_length`, or set `max_prompt_length` to keep only the end of long prompts.",
                stacklevel=2,
            )
