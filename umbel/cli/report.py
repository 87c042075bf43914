"""`umbel report`: write an HTML report on one or more runs."""

import argparse
import sys
from pathlib import Path
from typing import Any


def add_commands(commands: Any) -> None:
    summary = "write an HTML report with a summary, the metrics and the best and worst completions of the runs"
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's `output_dir`")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default="report.html",
        help="the HTML file to write (default: %(default)s)",
    )
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    from umbel.report import write_report

    try:
        write_report(options.runs, options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    print(f"The report is in {options.output}.")
