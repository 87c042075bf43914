"""`umbel generate`: sample completions into a dataset."""

import argparse
from collections.abc import Sequence
from typing import Any

_SUMMARY = "sample completions into a dataset, and filter them by reward"
_FLAGS = {
    "--model_name_or_path MODEL": "the name or folder of a model or an adapter",
    "--dataset_name DATA": "a JSONL, JSON, CSV, TSV or Parquet file, or a dataset on the Hub",
    "--output FILE": "the JSONL or Parquet file to write",
    "--num_generations N": "completions per row (default: 8)",
    "--max_completion_length N": "the maximum completion length in tokens",
    "--reward_funcs REWARD …": "built-in names such as accuracy_reward, file.py:function, or reward models",
    "--tools FILE.py:NAME …": "functions or MCP servers that the model may call",
    "--environment FILE.py:NAME": "an environment class with a `reset` method",
    "--keep KIND": "all, passed, best, pairs or rows (default: all)",
    "--pass_rate_range LOW HIGH": "write only the rows whose pass rate is in this range",
    "--config FILE": "a YAML file of options; flags override it",
}


def add_commands(commands: Any) -> None:
    flags = [f"  {flag:<35} {words}" for flag, words in _FLAGS.items()]
    parser = commands.add_parser(
        "generate",
        allow_abbrev=False,
        help=_SUMMARY,
        usage="%(prog)s --model_name_or_path MODEL --dataset_name DATA --output FILE [--OPTION VALUE …]",
        description="\n".join([f"{_SUMMARY.capitalize()}.", "", "main options:", *flags]),
        epilog="On several devices: accelerate launch -m umbel generate …",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--help-all", action="store_true", help="list every option, which takes a few seconds")
    parser.set_defaults(run=_generate, passes_flags_on=True)


def _generate(options: argparse.Namespace, flags: Sequence[str]) -> None:
    from umbel.scripts.generate.run import run_generation

    run_generation(["--help"] if options.help_all else flags)
