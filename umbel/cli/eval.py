"""`umbel eval`: pass@k of a model or an adapter, alone or against another."""

import argparse
from collections.abc import Sequence
from typing import Any

_SUMMARY = "measure pass@k with confidence intervals, or compare two models"
_FLAGS = {
    "--model_name_or_path MODEL": "the name or folder of a model or an adapter",
    "--baseline MODEL": "a second one, to compare with on the same problems and seeds",
    "--dataset_name DATA": "a JSONL, JSON, CSV, TSV or Parquet file, or a data set on the hub",
    "--prompt_column NAME": "the column of prompts, if it is not `prompt`",
    "--as_chat": "put string prompts in the model's chat template",
    "--num_problems N": "only the first so many rows, or so many tasks of an environment",
    "--reward_funcs REWARD …": "built-in names such as accuracy_reward, file.py:function, or reward models",
    "--tools FILE.py:NAME …": "functions or MCP servers that the model may call",
    "--environment FILE.py:NAME": "a class with `reset`",
    "--harness FILE.py:NAME": "a function that runs an agent program of your own",
    "--num_generations N": "completions of each problem. By default 8",
    "--pass_k K …": "beside pass@1. By default, `num_generations`",
    "--pass_reward NAME": "the reward that decides a pass if there are several, or `total`",
    "--pass_threshold VALUE": "the least reward that passes. By default 1",
    "--temperature T": "0 is greedy",
    "--max_completion_length N": "the most tokens in a completion",
    "--use_vllm": "sample with vLLM",
    "--log_completions": "print the completions, and keep them in the result",
    "--output FILE": "write the result as JSON",
    "--config FILE": "a YAML file of options; flags override it",
}


def add_commands(commands: Any) -> None:
    flags = [f"  {flag:<35} {words}" for flag, words in _FLAGS.items()]
    parser = commands.add_parser(
        "eval",
        allow_abbrev=False,
        help=_SUMMARY,
        usage="%(prog)s --model_name_or_path MODEL --dataset_name DATA --reward_funcs REWARD [--OPTION VALUE …]",
        description="\n".join([f"{_SUMMARY.capitalize()}.", "", "main options:", *flags]),
        epilog="On several devices: accelerate launch -m umbel eval …",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--help-all", action="store_true", help="list every option, which takes a few seconds")
    parser.set_defaults(run=_evaluate, passes_flags_on=True)


def _evaluate(options: argparse.Namespace, flags: Sequence[str]) -> None:
    from umbel.scripts.eval.run import run_evaluation

    run_evaluation(["--help"] if options.help_all else flags)
