"""Helpers for training scripts, by TRL's names, and the run that the command line and the examples share."""

from umbel.scripts.arguments import ScriptArguments
from umbel.scripts.model_config import ModelConfig, get_peft_config, get_quantization_config
from umbel.scripts.parser import TrlParser
from umbel.scripts.run import run_training

__all__ = ["ModelConfig", "ScriptArguments", "TrlParser", "get_peft_config", "get_quantization_config", "run_training"]
