"""`umbel env`: print the installed versions, and which generation backends can run."""

import platform
from importlib import metadata
from typing import Any

_REQUIRED = ("umbel", "torch", "transformers", "accelerate", "datasets")
_OPTIONAL = ("triton", "peft", "math-verify", "bitsandbytes", "vllm", "deepspeed", "wandb", "trackio")


def add_commands(commands: Any) -> None:
    summary = "print versions, devices, and which generation backends can run"
    commands.add_parser("env", help=summary, description=summary).set_defaults(
        run=lambda _: print_sections(environment())
    )


def environment() -> dict[str, dict[str, str]]:
    has_vllm = _version("vllm") is not None
    return {
        "Machine": {"platform": platform.platform(), "python": platform.python_version(), "devices": _devices()},
        "Packages": {name: _version(name) or "not installed" for name in (*_REQUIRED, *_OPTIONAL)},
        "Backends": {
            **dict.fromkeys(["Umbel's engine", "generate", "continuous batching"], "can run"),
            "vLLM in process": "can run" if has_vllm else "needs the `vllm` extra",
            "vLLM server": "can run"
            if has_vllm
            else "can connect; starting a server or using NCCL needs the `vllm` extra",
        },
    }


def print_sections(sections: dict[str, dict[str, str]]) -> None:
    for title, entries in sections.items():
        print(title, *(f"  {name:<22} {value}" for name, value in entries.items()), sep="\n")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _devices() -> str:
    import torch

    if torch.cuda.is_available():
        return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    return str(torch.accelerator.current_accelerator(check_available=True) or "CPU only")
