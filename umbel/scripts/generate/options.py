"""The options of `umbel generate`: those of `umbel eval` that affect sampling and rewards, and a few of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from umbel.config.options import COUNT, option, require_choice
from umbel.scripts.eval.options import (
    TRAINING_ONLY,
    EvalConfig,
    EvalModelConfig,
    InferenceArguments,
    build_config,
    without_fields,
)
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.parser import TrlParser
from umbel.scripts.tasks import is_task


@dataclass
class GenerateArguments(InferenceArguments):
    output: str | None = option(None, "The JSONL or Parquet file to write.")
    num_problems: int | None = option(None, "Sample only the first N rows, or N tasks of an environment.", COUNT)
    keep: str = option(
        "all",
        "What to write for each row: 'all' completions, those that 'passed', the 'best' ones, one pair of its best and "
        "worst for DPO ('pairs'), or the row itself with its pass rate ('rows').",
    )
    num_best: int | None = option(None, "The number of completions that `keep='best'` keeps. By default, 1.", COUNT)
    pass_rate_range: list[float] | None = option(
        None, "The lowest and the highest pass rate of the rows to write, such as `0.1 0.9`. Both ends are included."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("keep", self.keep, ("all", "passed", "best", "pairs", "rows"))
        if self.num_best and self.keep != "best":
            raise ValueError("`num_best` applies only with `--keep best`. Add that, or remove it.")
        if (ends := self.pass_rate_range) is not None and not (len(ends) == 2 and 0 <= ends[0] <= ends[1] <= 1):
            raise ValueError(f"`pass_rate_range` is {ends}, but must be two rates from 0 to 1, with the lower first.")
        if Path(self.output or "").suffix.lower() not in (".jsonl", ".parquet"):
            raise ValueError("Name a file that ends in .jsonl or .parquet with `--output`.")
        if not self.dataset_name and not (self.environment and self.num_problems):
            raise ValueError("There are no rows. Give `--dataset_name`, or `--environment` and `--num_problems`.")
        if self.keep == "rows" and not self.dataset_name:
            raise ValueError("`--keep rows` writes the rows of a dataset back. Give `--dataset_name`.")
        is_parquet = str(self.output).lower().endswith(".parquet")
        if is_parquet and is_task(self.dataset_name):
            raise ValueError("A task's `metadata` does not fit Parquet's column types. Write a .jsonl file.")
        if is_parquet and (self.tools or not self.needs_prompts) and self.keep != "rows":
            raise ValueError("Parquet's column types would change the arguments of tool calls. Write a .jsonl file.")

    @property
    def needs_passes(self) -> bool:
        return self.keep in ("passed", "rows") or self.pass_rate_range is not None


@dataclass
class GenerateConfig(EvalConfig):
    per_device_eval_batch_size: int = option(
        1024, "The number of completions that each rank samples between two writes to the file.", COUNT
    )


def parse_options(arguments: Sequence[str] | None, folder: str) -> tuple[GenerateArguments, ModelConfig, EvalConfig]:
    """Parse the options of `umbel generate`. `folder` is a scratch directory."""
    unused = {"pass_k", "log_completions", "num_completions_to_print", "log_unique_prompts", "dataset_test_split"}
    unused |= TRAINING_ONLY - {"dataset_train_split"}
    kinds = [without_fields(kind, unused) for kind in (GenerateArguments, EvalModelConfig, GenerateConfig)]
    usage = "--model_name_or_path MODEL --dataset_name DATA --output FILE [--config FILE] [--OPTION VALUE …]"
    run, model, config = TrlParser(kinds, usage=usage).parse_args_and_config(arguments)
    if not model.model_name_or_path:
        raise ValueError("There is no model to sample from. Name one with `--model_name_or_path`.")
    config = build_config(GenerateConfig, config, folder, model)
    if run.keep == "pairs" and config.eval_group_size < 2:
        raise ValueError("`--keep pairs` needs two completions of each row. Set `--num_generations` to at least 2.")
    return GenerateArguments(**vars(run)), ModelConfig(**vars(model)), config
