"""Loading from the Hub or a folder with `datasets`, resolving images by the same rules as in a data file."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from umbel.data import Columns, Row
from umbel.data.image_cells import image_columns, with_full_paths
from umbel.data.images import image_blocks

_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}
ROWS_CHECKED = 1000  # the very first rows may lack values that later rows have


def load_split(
    path: str,
    name: str | None,
    split: str,
    streaming: bool,
    columns: Columns,
    kept: list[str] | None = None,
    **files: Any,
) -> Any:
    """Load one split without decoding its images.

    `kept` lists the columns to keep, and `files` holds `data_dir` and `data_files`.
    """
    path, saved = os.path.expanduser(path), None
    if Path(path).is_file() and (suffix := Path(path).suffix.lower()) in _BUILDERS:
        path, files = _BUILDERS[suffix], {"data_files": {split.partition("[")[0]: path}}
    elif any(Path(path, each).is_file() for each in ("state.json", "dataset_dict.json")):
        saved = _saved_split(path, name, split, streaming)
    dataset = datasets.load_dataset(path, name, split=split, streaming=streaming, **files) if saved is None else saved
    dataset = with_decoding(dataset, False, dataset.features or ())
    dataset = dataset if kept is None else dataset.select_columns(kept)
    features = dataset.features or {}
    embedded = [column for column, feature in features.items() if _is_image(feature)]
    is_local = saved is None and (os.path.isdir(path) or any(files.values()))
    folders = _folders(datasets.load_dataset_builder(path, name, **files), split) if is_local else set()
    folders = folders if saved is None else {Path(path).absolute()}
    count = ROWS_CHECKED if folders else int(not features)  # a stream may not know its columns
    head = list(islice(dataset.remove_columns(embedded), count))
    names = image_columns([dict.fromkeys(features) | dict.fromkeys(embedded, b""), *head], columns, folders)

    present = {*features, *(column for row in head for column in row)}
    if replaced := [column for column in names.values() if column in present - names.keys()]:
        dataset = dataset.remove_columns(replaced)
    if renamed := {old: new for old, new in names.items() if old != new}:
        dataset = dataset.rename_columns(renamed)
    paths = {new: [row.get(old) for row in head] for old, new in names.items() if old not in embedded}
    prompts = {column for row in head for column, cell in row.items() if image_blocks(cell)}
    if folders and (paths or prompts):
        dataset = _located(dataset, paths, prompts, folders, path)
    return with_decoding(dataset, True, set(embedded) - {*names, *names.values()})


def _saved_split(path: str, name: str | None, split: str, streaming: bool) -> Any:
    """Load the output of `save_to_disk`: a `DatasetDict`, or a single dataset that serves as the split 'train'."""
    saved = datasets.load_from_disk(path)
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if name is not None or split not in splits:
        wanted = f"the split {split!r}" if name is None else f"the subset {name!r}"
        raise ValueError(f"{path} holds only the splits {list(splits)}, and not {wanted}. Name one of those.")
    return splits[split].to_iterable_dataset() if streaming else splits[split]


def with_decoding(dataset: Any, decode: bool, names: Iterable[str]) -> Any:
    """Turn decoding on or off for a stream's image columns.

    Decoding can no longer be turned off once another operation, such as a renaming, has been applied to the stream.
    """
    features = (dataset.features or {}) if isinstance(dataset, datasets.IterableDataset) else {}
    for name in [name for name in names if _is_image(features.get(name))]:
        feature = copy.deepcopy(features[name])
        getattr(feature, "feature", feature).decode = decode
        dataset = dataset.cast_column(name, feature)
    return dataset


def _is_image(feature: Any) -> bool:
    return isinstance(getattr(feature, "feature", feature), datasets.Image)


def _folders(builder: Any, split: str) -> set[Path]:
    """Return the folders of the split's local files. `split` may be an expression such as "train[:10%]+test"."""
    by_split, words = builder.config.data_files or {}, re.findall(r"[\w.]+", str(split))
    files = [file for each in [key for key in by_split if key in words] or by_split for file in by_split[each]]
    return {Path(file).absolute().parent for file in files if os.path.isfile(file)}


def _located(
    dataset: Any, paths: Mapping[str, list[Any]], prompts: Collection[str], folders: Collection[Path], source: str
) -> Any:
    """Make image paths absolute, and cast their columns to images so that they can be mixed with other datasets."""
    is_stream = isinstance(dataset, datasets.IterableDataset)
    lists = [name for name, cells in paths.items() if name == "images" or any(map(_is_list, cells))]
    image = datasets.Image(decode=not is_stream)
    kinds = {name: datasets.List(image) if name in lists else image for name in paths}

    def locate(row: Row, number: int) -> Row:
        cells = {name: copy.deepcopy(row.get(name)) for name in (*kinds, *prompts)}
        try:
            cells = with_full_paths(cells, kinds, folders, prompts)
        except ValueError as error:
            raise ValueError(f"{source}, row {number}: {error}") from error
        return cells | {name: [cells[name]] for name in lists if isinstance(cells[name], str)}

    # Concatenating makes a stream infer its features.
    known = dataset.features or datasets.concatenate_datasets([dataset]).features
    features = datasets.Features(known | kinds)
    if is_stream:  # features passed to `map` could not be switched to decoding later
        return dataset.map(locate, with_indices=True).cast(features)
    return dataset.map(locate, with_indices=True, features=features, load_from_cache_file=False)  # images may move


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]")
