"""Loading the problems of one dataset, and describing them in a result."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from umbel.data import Columns
from umbel.data.columns import loose
from umbel.data.messages import listed_messages
from umbel.data.reader import CHAT_COLUMNS
from umbel.data.row_mixture import label_of
from umbel.data.rows import all_rows
from umbel.episodes.agent import empty_prompt
from umbel.report.jsonl import plain
from umbel.report.text import as_text, shorten
from umbel.rollouts.rewards import RewardSource
from umbel.scripts.arguments import ScriptArguments
from umbel.scripts.eval.options import EvalArguments, EvalConfig
from umbel.scripts.eval.recorded import follow_record
from umbel.scripts.inputs import may_read_images
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.rewards import columns_read_by
from umbel.scripts.sources import is_file, load_datasets
from umbel.utils.secrets import mask_known


@dataclass(frozen=True)
class Problems:
    """The rows of one dataset.

    Attributes:
        name: The dataset's name, or None for the tasks of an environment.
        parts: The numbers of the rows that have each value in `breakdown_column`.
        notes: What the prompts have taken from the model's run record.
    """

    name: str | None
    rows: list[Any]
    parts: dict[str, list[int]]
    notes: list[str]

    def excerpt(self, number: int) -> str:
        """Return a short text by which to recognize a row: its last user message, or else its prompt or its cells."""
        row = plain(self.rows[number])
        prompt = next(filter(None, map(row.get, ("prompt", *CHAT_COLUMNS))), row)
        said = [each.get("content") for each in listed_messages(prompt) or () if each.get("role") == "user"]
        shown = mask_known(said[-1] if said and said[-1] else prompt)
        return shorten(shown if isinstance(shown, str) else as_text(shown), 120)


def load_problems(run: EvalArguments, model: ModelConfig, config: EvalConfig, rewards: list[RewardSource]) -> Problems:
    rows = _rows(run, model, config, rewards)
    format_row, notes = follow_record(run, model, config, run.baseline)
    formatted = [format_row(row, number) for number, row in enumerate(rows)]
    return Problems(run.dataset_name, formatted, _parts(run, rows), notes)


def _rows(run: EvalArguments, model: ModelConfig, config: EvalConfig, rewards: list[RewardSource]) -> list[Any]:
    if run.dataset_name and not is_file(run.dataset_name) and not run.test_split_size:
        run = replace(run, dataset_train_split=run.dataset_test_split)  # `dataset_name` is read as in training
        run.dataset_test_split = ScriptArguments.dataset_test_split
    whole, held_out = load_datasets(run, False, columns_read_by(rewards), may_read_images(model))
    if (dataset := held_out if run.test_split_size else whole) is None:
        return [{"prompt": empty_prompt()} for _ in range(run.num_problems or 0)]
    # A stream may yield different rows on each rank.
    if not (rows := config.ranks.from_main(lambda: list(islice(all_rows(dataset), run.num_problems)))):
        raise ValueError(f"{run.dataset_name} has no rows to evaluate on.")
    return rows


def _parts(run: EvalArguments, rows: list[Any]) -> dict[str, list[int]]:
    if (column := run.breakdown_column) is None:
        return {}
    renamed = {loose(source): name for name, source in run.column_sources().items()}
    columns, parts = Columns({"breakdown": renamed.get(loose(column), column)}), defaultdict(list)
    for number, row in enumerate(rows):
        try:
            value = columns.rename(row, f"row {number}")["breakdown"]
            parts[label_of({**row, column: value}, number, column, "breakdown_column")].append(number)
        except ValueError as error:
            raise ValueError(f"{run.dataset_name}, {error}") from error
    return {value: parts[value] for value in sorted(parts, key=lambda text: text.zfill(20 * text.isdecimal()))}
