"""The sources of KTO's labeled rows: a dataset, or the policy's own completions with their rewards."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from umbel.data.encoder import LABEL, Encoder
from umbel.data.image_spans import released
from umbel.data.images import undecoded
from umbel.data.reader import Example
from umbel.data.rows import NumberedRow, all_rows, is_stream
from umbel.rollouts.groups import SampleInfo, whole_groups
from umbel.rollouts.metrics import log_rollout
from umbel.rollouts.rollouts import Rollouts
from umbel.trainers.base.source import MappedStream, RowSource, check_rows, check_train_dataset
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.data import advise_on_balance
from umbel.trainers.rollout.source import RolloutSource
from umbel.types import Sample
from umbel.utils.distributed import Ranks


class LabeledData:
    """The checked datasets of offline KTO, in which each preference pair counts as two rows."""

    def __init__(self, train_dataset: Any, eval_dataset: Any, encoder: Encoder, args: KTOConfig) -> None:
        self.train_dataset, self._encoder, self._args = train_dataset, encoder, args
        check_train_dataset(train_dataset, args)
        check_rows(train_dataset, eval_dataset, encoder.check)
        self._dataset: Any = MappedStream(undecoded(train_dataset), self._sides)
        if train_dataset is not None and not is_stream(train_dataset):
            self._dataset = _Sides(undecoded(train_dataset), encoder)
            advise_on_balance(self._dataset.labels, args)

    def source(self, ranks: Ranks) -> RowSource:
        return RowSource(self._dataset, self._args, ranks, self._sample, self._args.reshuffles)

    def steps(self, ranks: Ranks) -> Iterator[list[Sample]]:
        """Yield the rows of each step in the first epoch, and of the first step in the second."""
        source = self.source(ranks)
        while source.epoch == 0:
            yield source.take(0, self._args.gradient_accumulation_steps)

    def held_out(self, dataset: Any) -> list[Sample]:
        return [released([self._sample(side)])[0] for side in MappedStream(dataset, self._sides)]

    def _sides(self, rows: Iterator[NumberedRow]) -> Iterator[Example]:
        for index, row in rows:
            yield from self._encoder.read(row, index).sides()

    def _sample(self, side: Example, _index: int = 0) -> Sample:
        return self._encoder.samples(side)[0]


class _Sides:
    """A dataset's labeled completions, of which a preference pair has two."""

    def __init__(self, rows: Any, encoder: Encoder) -> None:
        self._rows, self._encoder = rows, encoder
        labels = [encoder.reader.read(row, index).labels for index, row in enumerate(all_rows(rows))]
        self.labels = [label for each in labels for label in each]
        self._positions = [(index, side) for index, each in enumerate(labels) for side in range(len(each))]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: int) -> Example:
        index, side = self._positions[position]
        return self._encoder.read(self._rows[index], index).sides()[side]


class OnlineSource(RolloutSource):
    """The source that gives each step one whole rollout, as labeled samples."""

    def take(self, version: int, batches: int) -> list[Sample]:  # type: ignore[override]
        (rollout,) = super().take(version, batches).fresh
        self._rollouts.completions.keep(rollout.groups)
        return labeled(rollout.groups, self._rollouts)


def labeled(groups: list[list[SampleInfo]], rollouts: Rollouts) -> list[Sample]:
    """Label the completions that have a reward. Groups are interleaved, so that neighbors have different prompts."""
    log_rollout(rollouts.learner.metrics, groups, rollouts.task.rewards.names)
    turns = zip_longest(*(group.samples for group in whole_groups(rollouts.learner.ranks, groups)))
    rewarded = [(sample, sample.reward) for turn in turns for sample in turn if sample and sample.reward is not None]
    for sample, reward in rewarded:
        sample.extras[LABEL] = reward >= rollouts.args.reward_threshold and not sample.is_penalized
    return [sample for sample, _ in rewarded]


def check_prompts(train_dataset: Any, eval_dataset: Any, encoder: Encoder, args: KTOConfig) -> None:
    check_train_dataset(train_dataset, args, args.prompts_per_step)
    check_rows(train_dataset, eval_dataset, lambda rows: encoder.check(map(_require_unlabeled, rows)))


def _require_unlabeled(row: Any) -> Any:
    if isinstance(row, Mapping) and ({"completion", LABEL} <= row.keys() or {"chosen", "rejected"} <= row.keys()):
        raise ValueError(
            "With `reward_funcs`, the trainer samples and labels completions itself, but these rows have their own. "
            "Remove those columns, or `reward_funcs`."
        )
    return row
