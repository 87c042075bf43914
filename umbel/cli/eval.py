"""`umbel eval`: measure the pass@k of a model or an adapter, optionally against a baseline."""

from collections.abc import Sequence
from typing import Any

from umbel.cli.configured import add_configured_command

_SUMMARY = "measure pass@k with confidence intervals, or compare two models"
_FLAGS = {
    "--model_name_or_path MODEL": "the name or folder of a model or an adapter",
    "--baseline MODEL": "a second model to compare with on the same problems and seeds",
    "--all_checkpoints": "evaluate every checkpoint of the run in that folder",
    "--dataset_name DATA …": "JSONL, JSON, CSV, TSV or Parquet files, Hub datasets, or reasoning_gym:TASK",
    "--test_split_size FRACTION": "evaluate the rows that training held out with this flag",
    "--breakdown_column NAME": "also report the pass rates for each value of this column",
    "--prompt_column NAME": "the column of prompts, if it is not `prompt`",
    "--as_chat": "put string prompts in the model's chat template",
    "--num_problems N": "evaluate only the first N rows, or N tasks of an environment",
    "--reward_funcs REWARD …": "built-in names such as accuracy_reward, file.py:function, or reward models",
    "--tools FILE.py:NAME …": "functions or MCP servers that the model may call",
    "--environment FILE.py:NAME": "an environment class with a `reset` method, or openenv:URL",
    "--harness FILE.py:NAME": "a function that runs your own agent program",
    "--num_generations N": "completions per problem (default: 8)",
    "--pass_k K …": "values of k to report besides 1 (default: `num_generations`)",
    "--pass_reward NAME": "the reward that decides a pass if there are several, or `total`",
    "--pass_threshold VALUE": "the minimum reward that counts as a pass (default: 1)",
    "--temperature T": "the sampling temperature; 0 means greedy decoding",
    "--max_completion_length N": "the maximum completion length in tokens",
    "--use_vllm": "sample with vLLM",
    "--log_completions": "print the completions, and include them in the result",
    "--output FILE": "write the result as JSON",
    "--config FILE": "a YAML file of options; flags override it",
}


def add_commands(commands: Any) -> None:
    usage = "--dataset_name DATA --reward_funcs REWARD"
    add_configured_command(commands, "eval", _evaluate, summary=_SUMMARY, usage=usage, flags=_FLAGS)


def _evaluate(flags: Sequence[str]) -> None:
    from umbel.scripts.eval.run import run_evaluation

    run_evaluation(flags)
