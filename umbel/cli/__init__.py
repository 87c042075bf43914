"""The `umbel` command. It imports nothing heavy until a subcommand needs it."""

import argparse
from collections.abc import Sequence

from umbel.cli import check, data, env, eval, generate, merge, report, serve, train


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="umbel", description="Fine-tuning and reinforcement learning for language models."
    )
    parser.set_defaults(passes_flags_on=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (train, data, eval, generate, merge, report, serve, check, env):
        module.add_commands(commands)
    options, further = parser.parse_known_args(arguments)
    if options.passes_flags_on:
        options.run(options, further)
    else:
        options.run(parser.parse_args(arguments))  # parsing again rejects unknown flags
