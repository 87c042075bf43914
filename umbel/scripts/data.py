"""`umbel data`: showing how a trainer would encode a dataset, without loading any weights."""

import io
import sys
from collections.abc import Sequence
from itertools import islice

from rich.console import Console
from transformers.utils.logging import tqdm

from umbel.config.base import BaseConfig
from umbel.data.rows import all_rows, is_stream
from umbel.episodes.agent import with_prompt
from umbel.learning.models import Models
from umbel.learning.pack import check_tokens
from umbel.scripts.dry_run import empty_survey
from umbel.scripts.inputs import may_read_images
from umbel.scripts.mistakes import exiting_on_mistakes
from umbel.scripts.model_config import init_kwargs
from umbel.scripts.run import parse_options
from umbel.scripts.sources import load_datasets
from umbel.scripts.survey_text import row_text, summary
from umbel.utils.models import vocabulary_size


def show_data(config_class: type[BaseConfig], arguments: Sequence[str], shown_rows: int, max_rows: int) -> None:
    """Print the first rows as they will be trained, and a summary. `arguments` are those of the training command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # rows may hold characters that the terminal cannot encode
    with exiting_on_mistakes():
        run, model, config = parse_options(config_class, arguments, {})
        if not model.model_name_or_path:
            raise ValueError("The tokens depend on the model. Name one with `--model_name_or_path`.")
        if not run.has_rows:
            raise ValueError("There are no rows to show. Name a file or a dataset, as in `umbel data rows.jsonl`.")
        config.model_init_kwargs = init_kwargs(config, model)
        dataset, _ = load_datasets(run, False, (), may_read_images(model))
        models = Models.load(model.model_name_or_path, config, datasets=[dataset], loads_weights=False)
        survey, console = empty_survey(models, config, run.goal), Console(soft_wrap=True, highlight=False)
        total = None if is_stream(dataset) else len(dataset)
        rows = enumerate(map(dict if run.needs_prompts else with_prompt, islice(all_rows(dataset), max_rows)))
        for index, row in tqdm(rows, total=total and min(total, max_rows), leave=False, delay=2, disable=None):
            check_tokens(samples := survey.add(row, index), vocabulary_size(models.policy), None)
            if index < shown_rows:
                console.print(row_text(index, samples, survey), end="")
        if not survey.lengths:
            raise ValueError("The dataset is empty. Check the file, the split and any filter.")
        print(summary(survey, total))
        survey.require_signal()
