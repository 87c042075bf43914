"""`umbel data`: show a dataset's rows as a trainer will see them."""

import argparse
from collections.abc import Sequence
from typing import Any

import umbel
from umbel.cli.train import COMMANDS

_SUMMARY = "show rows exactly as they will be trained, and summarize the dataset, without loading any weights"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "data",
        allow_abbrev=False,
        help=_SUMMARY,
        usage="%(prog)s FILE --model_name_or_path MODEL [--trainer NAME] [--OPTION VALUE …]",
        description=f"{_SUMMARY.capitalize()}. FILE is a data file, a folder, or a dataset on the Hub.",
        epilog="It also takes every option of the trainer's own command, such as --prompt_column, --as_chat, "
        "--assistant_only_loss, --max_length and --config.",
    )
    parser.add_argument(
        "--trainer", choices=COMMANDS, default="sft", help="the trainer whose encoding to show (default: sft)"
    )
    parser.add_argument("--rows", type=_count, default=3, metavar="N", help="the number of rows to show (default: 3)")
    parser.add_argument(
        "--max_rows", type=_count, default=10_000, metavar="N", help="the number of rows to summarize (default: 10,000)"
    )
    parser.set_defaults(run=_show, passes_flags_on=True)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of rows")
    return int(text)


def _show(options: argparse.Namespace, flags: Sequence[str]) -> None:
    from umbel.scripts.data import show_data

    # The parser here does not know which of the trainer's flags take a value, so FILE must come before them.
    flags = ["--dataset_name", *flags] if flags and not flags[0].startswith("-") else flags
    config_class = getattr(umbel, f"{COMMANDS[options.trainer].algorithm}Config")
    show_data(config_class, flags, options.rows, max(options.max_rows, options.rows, 1))
