"""TRL-compatible helpers for training scripts, and the training entry point of the command line and the examples."""

from umbel.scripts.arguments import ScriptArguments
from umbel.scripts.model_config import ModelConfig, get_peft_config, get_quantization_config
from umbel.scripts.parser import TrlParser
from umbel.scripts.run import run_training
from umbel.scripts.verbosity import init_zero_verbose

__all__ = [
    "ModelConfig",
    "ScriptArguments",
    "TrlParser",
    "get_peft_config",
    "get_quantization_config",
    "init_zero_verbose",
    "run_training",
]
