"""Loading the training and evaluation rows that a script's options name."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from umbel.data import SUFFIXES, Columns, Row, read_rows
from umbel.data.images import IMAGE_COLUMNS, has_images, undecoded
from umbel.data.messages import listed_messages
from umbel.data.reader import CHAT_COLUMNS, LAYOUT_COLUMNS, Reader
from umbel.scripts.arguments import RunArguments, ScriptArguments
from umbel.scripts.hub import ROWS_CHECKED, load_split
from umbel.scripts.mixture import load_mixture, split_rows
from umbel.scripts.tasks import is_task, task_rows


def load_datasets(
    run: RunArguments,
    evaluates: bool,
    needed: Collection[str] = (),
    reads_images: bool = True,
    label: str | None = None,
) -> tuple[Any, Any]:
    """Return the training and evaluation rows, either of which may be None.

    `needed` lists the columns that reward functions read. `label` is the config's `mixture_column`.
    """
    if not run.has_rows:
        _require_rows_unneeded(run, needed)
    eval_name = run.eval_dataset_name or (run.dataset_name if evaluates and not run.test_split_size else None)
    has_test_rows = run.test_split_size or (run.dataset_name and not is_file(run.dataset_name))
    if evaluates and not (run.eval_dataset_name or has_test_rows):
        raise ValueError(
            "There is nothing to evaluate on. Name a file for that with `--eval_dataset_name`, or hold rows out with "
            "`--test_split_size`."
        )
    if run.eval_dataset_name and run.test_split_size:
        raise ValueError("`test_split_size` and `eval_dataset_name` each give the rows to evaluate on. Remove one.")
    _refuse_unused_hub_options(run, eval_name)
    layouts = [name for name in LAYOUT_COLUMNS if run.goal != "prompts" or name in CHAT_COLUMNS]
    columns = Columns(run.column_sources(), (*layouts, *needed), reads_images)
    mixture = load_mixture(run, columns, label) if run.datasets else {}
    train = (
        _read(run.dataset_name, run.dataset_train_split, columns, run)
        if run.dataset_name
        else undecoded(mixture.get("train"))
    )
    held = _read(eval_name, run.dataset_test_split, columns, run) if eval_name else undecoded(mixture.get("test"))
    # Tool results and images need the chat format, and text-only rows in an image dataset must use it too.
    holds_images = any(_holds_images(rows) for rows in (train, held) if rows is not None)
    is_chat = holds_images or bool(run.tools or run.environment)
    prepare = partial(_prepare, columns=columns.without_image(), run=run, is_chat=is_chat, needed=needed)
    if run.dataset_name and run.test_split_size:
        return split_rows(prepare(train, run.dataset_name), run.test_split_size)
    return prepare(train, run.dataset_name or "The mixture"), prepare(held, eval_name or "The mixture")


def _require_rows_unneeded(run: RunArguments, needed: Collection[str]) -> None:
    """Raise unless training can run without a dataset, which needs an environment and no option that uses rows."""
    remedy = "Name a file or a dataset with `--dataset_name`."
    if not run.environment:
        raise ValueError(f"There is nothing to train on. {remedy}")
    if needed:
        raise ValueError(f"A reward function reads the column {next(iter(needed))!r}, but there are no rows. {remedy}")
    if run.system_prompt is not None:
        raise ValueError(f"`--system_prompt` goes before each row's prompt, but there are no rows. {remedy}")
    if not run.eval_dataset_name and (sources := run.column_sources()):
        raise ValueError(f"`--{next(iter(sources))}_column` names a column, but there are no rows. {remedy}")


def _read(name: str, split: str, columns: Columns, run: RunArguments) -> Any:
    if is_task(name):
        if run.goal != "prompts":
            raise ValueError(f"{name} has prompts and a reward, but no completions. Write some with `umbel generate`.")
        if unused := [f"{each}_column" for each in run.column_sources()] + [
            each for each in ("dataset_config", "dataset_streaming") if getattr(run, each)
        ]:
            raise ValueError(f"`{unused[0]}` does not apply to {name}, whose rows are generated. Remove it.")
        return task_rows(name, split)
    if is_file(name):
        return read_rows(name, columns)
    return undecoded(load_split(name, run.dataset_config, split, run.dataset_streaming, columns))


def _holds_images(rows: Any) -> bool:
    if isinstance(rows, list):
        return any(map(has_images, rows))
    names = [name for name in _column_names(rows) if name in IMAGE_COLUMNS]
    if isinstance(rows, datasets.IterableDataset):
        return bool(names)
    return bool(names) and any(map(has_images, rows.select_columns(names)))


def _column_names(dataset: Any) -> list[str]:
    return dataset.column_names or list(next(iter(dataset)))  # a stream may not know its columns


def _prepare(rows: Any, name: str, columns: Columns, run: RunArguments, is_chat: bool, needed: Collection[str]) -> Any:
    if rows is None:
        return None
    if isinstance(rows, list):
        rows = [formatted(row, number, run, is_chat) for number, row in enumerate(rows)]
    else:
        rows = _mapped(rows, partial(_prepared, columns=columns, run=run, is_chat=is_chat))
    _require_columns(rows, ["prompt"] * (run.goal == "prompts" and run.needs_prompts) + list(needed), name)
    return rows


def _mapped(dataset: Any, function: Callable[[Row, int], Row]) -> Any:
    names = _column_names(dataset)
    images = [name for name in names if name in IMAGE_COLUMNS]
    if isinstance(dataset, datasets.Dataset) and 0 < len(images) < len(names):  # `map` would copy them all on disk
        parts = [_mapped(dataset.remove_columns(images), function), dataset.select_columns(images)]
        return datasets.concatenate_datasets(parts, axis=1)
    return dataset.map(function, with_indices=True, remove_columns=names)


def _require_columns(rows: Iterable[Row], columns: list[str], name: str) -> None:
    """Raise if a required column is missing and the reader cannot derive it from another layout."""
    missing = set(columns)
    for number, row in enumerate(islice(rows, ROWS_CHECKED)):
        missing -= row.keys()
        if missing and row.keys() & {"reward_model", "instruction", *CHAT_COLUMNS}:
            missing -= {"prompt", *Reader().read(row, number).columns}
        if not missing:
            return
    for column in (each for each in columns if each in missing):
        remedy = (
            f"Say which one to use with `--{column}_column`."
            if hasattr(RunArguments, f"{column}_column")
            else "A reward function reads it: rename a column, or that parameter."
        )
        raise ValueError(f"{name} has no column {column!r}, only {list(next(iter(rows), ()))}. {remedy}")


def is_file(name: str) -> bool:
    path = Path(name)
    return path.is_file() or (path.suffix.lower() in SUFFIXES and not path.is_dir())


def _refuse_unused_hub_options(run: RunArguments, eval_name: str | None) -> None:
    train_is_hub, eval_is_hub = (name is not None and not is_file(name) for name in (run.dataset_name, eval_name))
    is_used = {
        "dataset_config": train_is_hub or eval_is_hub,
        "dataset_streaming": train_is_hub or eval_is_hub,
        "dataset_train_split": train_is_hub,
        "dataset_test_split": eval_is_hub,
    }
    if run.test_split_size and run.dataset_test_split != ScriptArguments.dataset_test_split:
        raise ValueError("`test_split_size` and `dataset_test_split` each give the rows to evaluate on. Remove one.")
    for name, used in is_used.items():
        if not used and getattr(run, name) != getattr(ScriptArguments, name):
            remedy = "Remove it, or set `eval_strategy`." if train_is_hub and not eval_name else "Remove it."
            raise ValueError(f"`{name}` applies to no dataset of this run: files have no splits or subsets. {remedy}")


def _prepared(row: Row, number: int, columns: Columns, run: RunArguments, is_chat: bool) -> Row:
    return formatted(columns.rename(dict(row)), number, run, is_chat)  # `map` empties the dict that it passed


def formatted(row: Row, number: int, run: RunArguments, is_chat: bool) -> Row:
    """Convert the row's prompt to a chat if that is requested or required. The trainer's reader does the rest."""
    if getattr(run, "messages_column", None):  # an explicitly named column takes precedence
        row = {name: cell for name, cell in row.items() if name not in ("completion", "input_ids")}
    if not (run.as_chat or run.system_prompt is not None or is_chat):
        return row
    has_chat = any(row.get(name) is not None for name in (*CHAT_COLUMNS, "instruction", "chosen", "preferred_output"))
    if "prompt" not in row and run.environment and (run.as_chat or run.system_prompt is not None):
        # The environment's `reset` fills it in.
        row = row if any(row.get(name) for name in CHAT_COLUMNS) else {**row, "prompt": ""}
    if "prompt" not in row and not has_chat and (run.system_prompt is not None or (run.as_chat and run.needs_prompts)):
        raise ValueError(f"Row {number} has no prompt to convert to a chat, only {list(row)}. Set `--prompt_column`.")
    # An empty prompt is left for the trainer to refuse, unless an environment is to fill it.
    if (
        isinstance(text := row.get("prompt"), str)
        and (text or run.environment)
        and not _is_in_sides(row, run)
        and "given_prompt" not in row
    ):
        row = row | {"prompt": listed_messages(text) or [{"role": "user", "content": text}]}
    return row if run.system_prompt is None else _with_system_prompt(row, number, run)


def _is_in_sides(row: Row, run: RunArguments) -> bool:
    """Return whether the row is a pair of whole conversations, in which case the reader ignores a string prompt."""
    chosen = listed_messages(row.get("chosen")) if run.goal in ("pairs", "labels") else None
    return bool(chosen and chosen[0].get("role", chosen[0].get("from")) not in ("assistant", "gpt", "function_call"))


def _with_system_prompt(row: Row, number: int, run: RunArguments) -> Row:
    example = Reader(run.goal).read(row, number)
    if not example.messages:
        raise ValueError(f"Row {number} has no prompt to convert to a chat, only {list(row)}. Set `--prompt_column`.")
    if example.messages[0]["role"] == "system":
        raise ValueError(f"Row {number} has a system message of its own. Remove that, or `--system_prompt`.")
    # This avoids passing an extra column to reward functions.
    if run.goal == "prompts" and isinstance(row.get("prompt"), list):
        return row | {"prompt": [{"role": "system", "content": run.system_prompt}, *row["prompt"]]}
    return row | {"system": run.system_prompt}
