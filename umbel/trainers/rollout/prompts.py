"""The supply of training prompts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from umbel.data.prompts import PromptEncoder
from umbel.data.rows import RowCursor, all_rows, is_stream, require_rows
from umbel.trainers.base.config import BaseConfig
from umbel.types import Prompt
from umbel.utils.seeds import derive_seed


class PromptFeed:
    """Gives every rank the same prompts. Each has a seed that depends only on `seed` and how many came before it."""

    def __init__(
        self, dataset: Any, encoder: PromptEncoder, args: BaseConfig, position: tuple[int, int], taken: int
    ) -> None:
        self._cursor = RowCursor(dataset, args.shuffle_seed, *position)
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


def named_datasets(eval_dataset: Any) -> Mapping[str, Any]:
    if eval_dataset is None:
        return {}
    return eval_dataset if isinstance(eval_dataset, Mapping) else {"eval_dataset": eval_dataset}


def check_datasets(
    train_dataset: Any, eval_dataset: Any, check: Callable[[Iterable[Any]], None], args: BaseConfig, prompts: int = 1
) -> None:
    """Refuse bad data before any model runs. A stream's rows are checked as they arrive.

    Args:
        check: Raises on the first bad row.
        prompts: How many a rollout needs.
    """
    if isinstance(train_dataset, Mapping | str):
        raise TypeError(
            f"`train_dataset` is a {type(train_dataset).__name__}. Pass the rows themselves: one split of a loaded "
            "data set, such as `dataset['train']`, or a list of dicts."
        )
    if train_dataset is not None and not is_stream(train_dataset):
        require_rows(len(train_dataset), prompts)
    elif train_dataset is not None and args.max_steps <= 0:
        raise ValueError("A streamed training set has no length to count epochs by. Set `max_steps`.")

    for name, dataset in [("train_dataset", train_dataset), *named_datasets(eval_dataset).items()]:
        if dataset is None or is_stream(dataset):
            continue
        try:
            check(all_rows(dataset))
        except Exception as error:
            error.add_note(f"The row is in {name!r}.")
            raise
