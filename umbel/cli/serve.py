"""`umbel serve`: start a vLLM server for a trainer to sample from."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        allow_abbrev=False,
        help="start a vLLM server for a trainer to sample from",
        description="Run `vllm serve` with the flags that training needs. Any further flags are passed on to it.",
    )
    parser.add_argument("model", help="the name or folder of the model that you will train")
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to bind; anyone who can reach it can replace the weights"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.set_defaults(run=_serve, passes_flags_on=True)


def _serve(options: argparse.Namespace, further: Sequence[str]) -> None:
    from umbel.generation.vllm.common import MISSING_VLLM
    from umbel.generation.vllm.server import serve_flags

    if importlib.util.find_spec("vllm") is None:
        sys.exit(MISSING_VLLM)
    model, host, port = options.model, options.host, options.port
    defaults = {"VLLM_HOST_IP": "127.0.0.1"} if host in _LOOPBACK else {}
    if not defaults:
        print(
            f"Warning: the routes that replace this server's weights have no authentication. Let only the trainer "
            f"reach port {port} on {host}.",
            file=sys.stderr,
            flush=True,
        )
    command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", host, "--port", str(port)]
    environment = {**defaults, **os.environ, "VLLM_SERVER_DEV_MODE": "1"}
    if {"--enable-lora", "--enable_lora"} & set(further):  # vLLM rejects this variable with several API servers
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    os.execve(sys.executable, [sys.executable, *command, *serve_flags(), *further], environment)
