"""Where KTO's labelled rows come from: a data set, or the policy's own completions and their rewards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from umbel.data.feedback import LABEL, FeedbackEncoder, unpaired
from umbel.data.prompts import PromptEncoder
from umbel.data.rows import RowCursor, all_rows, is_stream
from umbel.trainers.base.state import Progress
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.data import advise_on_balance
from umbel.trainers.rollout.prompts import PromptFeed, check_datasets
from umbel.types import Group, Prompt, Sample


class LabelledFeed:
    """Every row comes once in an epoch, so an epoch's last step may be short."""

    taken = 0

    def __init__(self, train_dataset: Any, eval_dataset: Any, encoder: PromptEncoder, args: KTOConfig) -> None:
        self._encoder, self._args = FeedbackEncoder(encoder), args
        labels: list[list[bool]] = []

        def read_labels(rows: Iterable[Any]) -> None:
            labels.append([self._encoder.label(row, index) for index, row in enumerate(unpaired(rows))])

        check_datasets(train_dataset, eval_dataset, read_labels, args)
        if train_dataset is not None and not is_stream(train_dataset):
            advise_on_balance(labels[0], args)
        self._dataset = unpaired(train_dataset)

    @property
    def tickets_per_epoch(self) -> int | None:
        return None if is_stream(self._dataset) else math.ceil(len(self._dataset) / self._args.slot_size)

    @property
    def position(self) -> tuple[int, int]:
        return self._cursor.epoch, self._cursor.offset

    def go_to(self, progress: Progress) -> None:
        args = self._args
        self._cursor = RowCursor(self._dataset, args.shuffle_seed, *progress.cursor, args.reshuffles)

    def take(self, count: int) -> list[Sample]:
        return [self._encoder.encode(row, index) for index, row in self._cursor.take_up_to(count)]

    def steps(self) -> Iterator[list[Sample]]:
        """The steps of the first epoch, and the first of the next."""
        size = self._args.slot_size * self._args.gradient_accumulation_steps
        self.go_to(Progress({}))
        while self._cursor.epoch == 0:
            yield self.take(size)

    def held_out(self, dataset: Any) -> list[Sample]:
        return [self._encoder.encode(row, index) for index, row in enumerate(unpaired(all_rows(dataset)))]


class OnlineFeed:
    """`sample` turns prompts into rewarded groups."""

    def __init__(
        self,
        train_dataset: Any,
        eval_dataset: Any,
        encoder: PromptEncoder,
        args: KTOConfig,
        sample: Callable[[list[Prompt]], list[Group]],
    ) -> None:
        self._dataset, self._encoder, self._args, self._sample = train_dataset, encoder, args, sample
        self._prompts_per_step = args.slot_size * args.gradient_accumulation_steps // args.num_generations

        def check(rows: Iterable[Any]) -> None:
            encoder.check(map(_require_unlabelled, rows))

        check_datasets(train_dataset, eval_dataset, check, args, self._prompts_per_step)

    @property
    def tickets_per_epoch(self) -> int | None:
        if is_stream(self._dataset):
            return None
        return len(self._dataset) // self._prompts_per_step * self._args.gradient_accumulation_steps

    @property
    def position(self) -> tuple[int, int]:
        return self._prompts.position

    @property
    def taken(self) -> int:
        return self._prompts.taken

    def go_to(self, progress: Progress) -> None:
        self._prompts = PromptFeed(self._dataset, self._encoder, self._args, progress.cursor, progress.prompts)

    def take(self, count: int) -> list[Sample]:
        return self.label(self._sample(self._prompts.take(count // self._args.num_generations)))

    def label(self, groups: list[Group]) -> list[Sample]:
        """The completions that have a reward. Groups take turns, so that a row's neighbour has another prompt."""
        turns = zip(*(group.samples for group in groups), strict=True)
        rewarded = [(sample, sample.reward) for turn in turns for sample in turn if sample.reward is not None]
        for sample, reward in rewarded:
            sample.extras[LABEL] = reward >= self._args.reward_threshold
        return [sample for sample, _ in rewarded]


def _require_unlabelled(row: Any) -> Any:
    if isinstance(row, Mapping) and ({"completion", LABEL} <= row.keys() or {"chosen", "rejected"} <= row.keys()):
        raise ValueError(
            "With `reward_funcs`, the trainer samples and labels completions itself, but these rows have their own. "
            "Remove those columns, or `reward_funcs`."
        )
    return row
