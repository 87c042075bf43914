"""Combining several datasets into one, with the same interface as TRL's dataset mixtures."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets as hub
import numpy as np

from umbel.config.options import Rule, check_options, option
from umbel.data import Columns
from umbel.data.images import IMAGE_COLUMNS
from umbel.scripts.hub import load_split, with_decoding

_SPLIT_SEED = 0  # so that every rank, and a resumed run, holds the same rows out


@dataclass
class DatasetConfig:
    """One dataset of a mixture: the arguments of `datasets.load_dataset`, and which part of the result to keep.

    Attributes:
        columns: The columns to keep. By default, all are kept.
        fraction: The dataset's weight in the mixture. Each dataset contributes its first rows in proportion to its
            weight, until one of them runs out.
    """

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


@dataclass
class DatasetMixtureConfig:
    """The description of a dataset mixture for `get_dataset`. In YAML, `datasets` is a list of mappings."""

    datasets: list[str] = field(
        default_factory=list,
        metadata={"help": "The datasets, each a name, a path, or the fields of a `DatasetConfig`."},
    )
    streaming: bool = option(False, "Stream the datasets instead of downloading them.")
    test_split_size: float | None = option(
        None,
        "The fraction of rows to hold out as 'test', or the number of rows if it is 1 or more.",
        Rule(lambda x: x > 0, "above 0"),
    )

    def __post_init__(self) -> None:
        self.datasets = list(map(_as_config, self.datasets))
        check_options(self)


def _as_config(given: Any) -> Any:
    """Convert a name, path or JSON string from a flag, or a mapping from YAML, to a `DatasetConfig`."""
    if isinstance(given, str):
        given = json.loads(given) if given.startswith("{") else {"path": given}
    return DatasetConfig(**given) if isinstance(given, dict) else given


def get_dataset(mixture_config: DatasetMixtureConfig) -> hub.DatasetDict:
    """Load and concatenate the datasets. The result has a 'train' split, and a 'test' split if rows are held out."""
    return load_mixture(mixture_config, Columns())


def load_mixture(mixture_config: DatasetMixtureConfig, columns: Columns, label: str | None = None) -> hub.DatasetDict:
    """Load the mixture. A dataset that lacks the column `label` gets one that holds the dataset's name."""
    configs, held_out = list(map(_as_config, mixture_config.datasets)), mixture_config.test_split_size
    if not configs:
        raise ValueError("No datasets were loaded from the mixture, which lists none. Add one to `datasets`.")
    weights = [each.fraction for each in configs if each.fraction is not None]
    if weights and (len(weights) < len(configs) or min(weights) < 0 or not sum(weights)):
        raise ValueError("Give every dataset of the mixture a `fraction` of 0 or more, and not all 0, or give none.")
    if mixture_config.streaming and (weights or held_out):
        raise ValueError("A stream has no length for `fraction` or `test_split_size`. Remove those, or `streaming`.")

    parts = [_load(each, mixture_config.streaming, columns) for each in configs]
    if label:
        parts = [_labeled(part, label, name) for part, name in zip(parts, _names(configs), strict=True)]
    if weights:
        scale = min(len(part) / weight for part, weight in zip(parts, weights, strict=True) if weight)
        parts = [part.select(range(int(scale * weight + 1e-9))) for part, weight in zip(parts, weights, strict=True)]
    rows = with_decoding(hub.concatenate_datasets(parts), True, IMAGE_COLUMNS)
    if held_out is None:
        return hub.DatasetDict({"train": rows})
    return rows.train_test_split(test_size=held_out if held_out < 1 else int(held_out), seed=_SPLIT_SEED)


def split_rows(rows: Any, size: float) -> tuple[Any, Any]:
    """Return the rows to train on and those that `test_split_size` holds out, each in their original order."""
    count = math.ceil(round(size * len(rows), 9)) if size < 1 else size
    if not 0 < count < len(rows) or count % 1:
        raise ValueError(
            f"`test_split_size` is {size:g}, and the dataset has {len(rows):,} rows. Give a fraction or a whole "
            "number that leaves rows both to train on and to evaluate on."
        )
    order = np.random.RandomState(_SPLIT_SEED).permutation(len(rows)).tolist()  # NumPy never changes this stream.
    parts = sorted(order[int(count) :]), sorted(order[: int(count)])
    train, test = ([rows[index] for index in part] if isinstance(rows, list) else rows.select(part) for part in parts)
    return train, test


def _names(configs: list[DatasetConfig]) -> list[str]:
    """Return each dataset's file name without its suffix, or else whatever tells the datasets apart."""
    names = [Path(each.path).stem if Path(each.path).is_file() else each.path for each in configs]
    for part in ("path", "name", "data_files", "data_dir", "split"):
        if len(set(names)) < len(names):
            names = [str(getattr(each, part) or each.path) for each in configs]
    return names if len(set(names)) == len(names) else [str(number) for number in range(1, len(names) + 1)]


def _labeled(rows: Any, column: str, name: str) -> Any:
    if column in (rows.column_names or next(iter(rows))):
        return rows
    return (
        rows.add_column(column, [name] * len(rows))
        if isinstance(rows, hub.Dataset)
        else rows.map(lambda _: {column: name})
    )


def _load(config: DatasetConfig, streaming: bool, columns: Columns) -> Any:
    files = {"data_dir": config.data_dir, "data_files": config.data_files}
    return load_split(config.path, config.name, config.split, streaming, columns, config.columns, **files)
