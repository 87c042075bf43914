"""`umbel generate`: sample completions into a dataset."""

from collections.abc import Sequence
from typing import Any

from umbel.cli.configured import add_configured_command

_SUMMARY = "sample completions into a dataset, and filter them by reward"
_FLAGS = {
    "--model_name_or_path MODEL": "the name or folder of a model or an adapter",
    "--dataset_name DATA": "a JSONL, JSON, CSV, TSV or Parquet file, a Hub dataset, or reasoning_gym:TASK",
    "--output FILE": "the JSONL or Parquet file to write",
    "--num_generations N": "completions per row (default: 8)",
    "--max_completion_length N": "the maximum completion length in tokens",
    "--reward_funcs REWARD …": "built-in names such as accuracy_reward, file.py:function, or reward models",
    "--tools FILE.py:NAME …": "functions or MCP servers that the model may call",
    "--environment FILE.py:NAME": "an environment class with a `reset` method, or openenv:URL",
    "--keep KIND": "all, passed, best, pairs or rows (default: all)",
    "--pass_rate_range LOW HIGH": "write only the rows whose pass rate is in this range",
    "--config FILE": "a YAML file of options; flags override it",
}


def add_commands(commands: Any) -> None:
    usage = "--dataset_name DATA --output FILE"
    add_configured_command(commands, "generate", _generate, summary=_SUMMARY, usage=usage, flags=_FLAGS)


def _generate(flags: Sequence[str]) -> None:
    from umbel.scripts.generate.run import run_generation

    run_generation(flags)
