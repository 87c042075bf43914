"""What KTO says about its data before and while it trains: the balance of classes, and what `max_length` cut."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from umbel.trainers.kto.config import KTOConfig
from umbel.types import Sample

# The paper's range for (desirable weight × rows) / (undesirable weight × rows), which is as good either way round.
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
    """Gives the same advice on the first rows of a run whose rows could not be counted ahead."""

    args: KTOConfig
    is_needed: bool
    _labels: list[bool] = field(default_factory=list)

    def observe(self, labels: Iterable[bool], is_last: bool) -> None:
        self._labels += labels if self.is_needed else ()
        if self.is_needed and len(self._labels) >= (1 if is_last else _ROWS_TO_JUDGE):
            self.is_needed = False
            advise_on_balance(self._labels, self.args)


@dataclass
class LengthLimit:
    """Keeps the first `tokens` of a prompt and its completion together."""

    args: KTOConfig
    context: int | None
    _has_warned: bool = False

    @property
    def tokens(self) -> int | None:
        return min(filter(None, (self.args.max_length, self.context)), default=None)

    def apply(self, sample: Sample) -> Sample:
        """A sample that is cut is no longer `finished`. Its completion may be left empty."""
        if self.tokens is not None and sample.forks:
            return self._apply_to_each(sample, self.tokens)
        if self.tokens is None or (room := self.tokens - len(sample.prompt.id_array)) >= sample.completion.length:
            return sample
        if any(span.stop > self.tokens for span in sample.prompt.images):
            raise ValueError(
                f"The images of row {sample.prompt.index} end at token {sample.prompt.images[-1].stop}, past the limit "
                f"of {self.tokens}. Raise `max_length` or set it to None, or use smaller images."
            )
        return sample.first_tokens(max(room, 0))

    def _apply_to_each(self, sample: Sample, tokens: int) -> Sample:
        """Each sequence of an episode has the limit to itself. Those whose prompt fills it go."""
        if all(each.length <= tokens for each in sample.pairs):
            return sample
        parts = [Sample.from_sequences(sample.prompt, [each]) for each in sample.sequences]
        kept = [self.apply(part) for part in parts if len(part.prompt.id_array) < tokens] or [self.apply(parts[0])]
        cut = Sample.from_sequences(sample.prompt, [part.sequences[0] for part in kept], finished=False)
        tokens_of_cut = {
            name: getattr(cut, name) for name in ("prompt", "completion", "loss_mask", "forks", "versions")
        }
        return replace(sample, **tokens_of_cut)

    def report_empty(self, rows: list[Sample]) -> None:
        sample = next((row for row in rows if not row.completion.length), None)
        if sample is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The prompt of row {sample.prompt.index} has {len(sample.prompt.ids)} tokens, which leaves its "
                f"completion none within {self.tokens}. Such rows teach nothing, and the metric `rows/empty_ratio` "
                "counts them. Raise `max_length`, or set `max_prompt_length` to keep only the end of long prompts.",
                stacklevel=2,
            )
