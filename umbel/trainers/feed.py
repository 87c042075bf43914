"""The supply of training prompts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from umbel.trainers.grpo_config import GRPOConfig
from umbel.types import Prompt
from umbel.utils.prompts import PromptEncoder
from umbel.utils.rows import RowCursor, all_rows, is_stream, require_rows
from umbel.utils.seeds import derive_seed


class PromptFeed:
    """Gives every rank the same prompts. Each has a seed that depends only on `seed` and how many came before it."""

    def __init__(
        self, dataset: Any, encoder: PromptEncoder, args: GRPOConfig, position: tuple[int, int], taken: int
    ) -> None:
        data_seed = args.seed if args.data_seed is None else args.data_seed
        self._cursor = RowCursor(dataset, data_seed if args.shuffle_dataset else None, *position)
        self._encoder = encoder
        self._seed = args.seed
        self.taken = taken

    @property
    def position(self) -> tuple[int, int]:
        return self._cursor.epoch, self._cursor.offset

    def take(self, count: int) -> list[Prompt]:
        rows = enumerate(self._cursor.take(count), start=self.taken)
        self.taken += count
        return [
            replace(self._encoder.encode(row, index), seed=derive_seed(self._seed, number))
            for number, (index, row) in rows
        ]


def check_datasets(train_dataset: Any, eval_dataset: Any, encoder: PromptEncoder, args: GRPOConfig) -> None:
    """Refuse bad data before any model runs. A stream's rows are checked as they arrive."""
    if isinstance(train_dataset, Mapping | str):
        raise TypeError(
            f"`train_dataset` is a {type(train_dataset).__name__}. Pass the rows themselves: one split of a loaded "
            "data set, such as `dataset['train']`, or a list of dicts."
        )
    if train_dataset is not None and not is_stream(train_dataset):
        require_rows(len(train_dataset), args.prompts_per_rollout)
    elif train_dataset is not None and args.max_steps <= 0:
        raise ValueError("A streamed training set has no length to count epochs by. Set `max_steps`.")

    evaluation = eval_dataset if isinstance(eval_dataset, Mapping) else {"eval_dataset": eval_dataset}
    for name, dataset in [("train_dataset", train_dataset), *evaluation.items()]:
        if dataset is None or is_stream(dataset):
            continue
        try:
            encoder.check(all_rows(dataset))
        except Exception as error:
            error.add_note(f"The row is in {name!r}.")
            raise
