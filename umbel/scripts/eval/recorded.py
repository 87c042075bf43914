"""Taking defaults from a model's run record, so that the model is prompted as it was in training."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from umbel.data.reader import Reader
from umbel.report.record import find_record
from umbel.report.text import shorten
from umbel.scripts.eval.options import EvalConfig, InferenceArguments
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.sources import formatted

RowFormat = Callable[[Any, int], Any]


def follow_record(
    run: InferenceArguments, model: ModelConfig, config: EvalConfig, baseline: str | None = None
) -> tuple[RowFormat, list[str]]:
    """Give `config` the training run's chat template options, unless it has its own.

    Both models of a comparison get the same prompts, so the baseline's record is used only if the model has none.

    Returns:
        A function that converts a row and its index to the training run's prompt format, and a note for each setting
        that was taken from the record.
    """
    record = find_record(str(model.model_name_or_path), model.model_revision) or (baseline and find_record(baseline))
    format_row: RowFormat = _unchanged
    if not record or not run.use_training_format:
        return format_row, []
    trained, notes = record["prompt_format"], []
    if run.system_prompt is None and trained["as_chat"] and run.dataset_name:
        system = trained["system_prompt"]
        format_row = partial(_in_format, run=run, system=system)
        notes += [f"The prompts get the training run's system prompt: {shorten(system, 200)!r}."] if system else []
        notes += [] if system or run.as_chat else ["The prompts are put in the chat template, as in training."]
    if config.chat_template_kwargs is None and trained["chat_template_kwargs"]:
        config.chat_template_kwargs = trained["chat_template_kwargs"]
        notes.append(f"The chat template gets the training run's keywords: {config.chat_template_kwargs}.")
    notes += ["`--use_training_format false` turns that off."] if notes else []
    for kind in ("tools", "environment", "harness"):  # a record is data, so the code that it names is never run
        if record["code"].get(kind) and not (run.tools or run.environment or run.harness):
            names = ", ".join(str(each["name"]) for each in record["code"][kind])
            notes.append(f"The model was trained with the {kind} {names}, and this command has none. Pass `--{kind}`.")
    return format_row, notes


def _unchanged(row: Any, _number: int) -> Any:
    return row


def _in_format(row: Any, number: int, run: InferenceArguments, system: str | None) -> Any:
    """Convert a row to a chat with the recorded system prompt, unless the row has its own system message."""
    if not isinstance(row, Mapping) or ("prompt" not in row and not run.needs_prompts):
        return row
    row = formatted(dict(row), number, replace(run, as_chat=True), True)
    messages = Reader("prompts").read(row, number).messages if system else []
    is_open = bool(messages) and messages[0]["role"] != "system"
    return formatted(row, number, replace(run, system_prompt=system), True) if is_open else row
