"""`umbel check`: report which fast paths a model can use on this machine, and time a short training step."""

import argparse
import sys
from typing import Any

from umbel.cli.env import environment, print_sections


def add_commands(commands: Any) -> None:
    summary = "run a model's start-up checks, time a short training step, and print a summary for bug reports"
    parser = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="the model's name or folder, which is not modified")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, help="the dtype of the weights (default: as in training)")
    parser.add_argument("--torch_compile", choices=["true", "false"], help="use torch.compile (default: true on CUDA)")
    parser.add_argument("--use_peft", action="store_true", help="train a LoRA adapter, which takes less memory")
    parser.add_argument("--use_cpu", action="store_true", help="run on the CPU even if a GPU is available")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with the model")
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> None:
    from umbel.scripts.check import check_model

    sections = {title: entries for title, entries in environment().items() if title != "Backends"}
    settings = {
        "model_init_kwargs": {"dtype": options.dtype},
        "torch_compile": options.torch_compile and options.torch_compile == "true",
        "use_cpu": options.use_cpu,
        "trust_remote_code": options.trust_remote_code,
    }
    sections |= check_model(options.model, settings, options.use_peft)
    print_sections(sections)
    if "Failure" in sections:
        sys.exit(1)
