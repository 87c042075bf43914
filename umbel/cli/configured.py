"""Adding a command whose options are the fields of dataclasses.

Those take seconds to import, so `--help` lists only the main options, and the command itself parses the flags.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def add_configured_command(
    commands: Any,
    name: str,
    run: Callable[[Sequence[str]], None],
    *,
    summary: str,
    usage: str,
    flags: Mapping[str, str],
) -> None:
    """Add the command `name`, which calls `run` with its flags. `usage` and `flags` are what `--help` shows."""
    lines = [f"  {flag:<35} {words}" for flag, words in flags.items()]
    parser = commands.add_parser(
        name,
        allow_abbrev=False,
        help=summary,
        usage=f"%(prog)s --model_name_or_path MODEL {usage} [--OPTION VALUE …]",
        description="\n".join([f"{summary[0].upper()}{summary[1:]}.", "", "main options:", *lines]),
        epilog=f"On several devices: accelerate launch -m umbel {name} …",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--help-all", action="store_true", help="list every option, which takes a few seconds")
    parser.set_defaults(run=lambda options, given: run(["--help"] if options.help_all else given), passes_flags_on=True)
