"""Fine-tuning and reinforcement learning for language models, with each prompt computed once for its whole group."""

import importlib
from typing import TYPE_CHECKING, Any

from umbel import trl_names

if TYPE_CHECKING:
    from umbel import chat_template_utils, data_utils, losses, rewards
    from umbel.callbacks.bema import BEMACallback
    from umbel.callbacks.completions import LogCompletionsCallback
    from umbel.callbacks.progress import RichProgressCallback
    from umbel.callbacks.reference import SyncRefModelCallback
    from umbel.chat_template_utils import (
        add_response_schema,
        clone_chat_template,
        get_training_chat_template,
        supports_tool_calling,
    )
    from umbel.config.base import BaseConfig
    from umbel.data_utils import (
        apply_chat_template,
        extract_prompt,
        is_conversational,
        is_conversational_from_value,
        maybe_apply_chat_template,
        maybe_convert_to_chatml,
        maybe_extract_prompt,
        maybe_unpair_preference_dataset,
        pack_dataset,
        prepare_multimodal_messages,
        unpair_preference_dataset,
    )
    from umbel.environments.openenv import OpenEnv
    from umbel.environments.reasoning_gym import ReasoningGym
    from umbel.episodes.mcp import MCPTools
    from umbel.episodes.tools import Tool, ToolResult
    from umbel.generation import EngineError
    from umbel.learning.learner import Learner
    from umbel.learning.pack import Pack, Scores
    from umbel.rewards import RewardError
    from umbel.rewards.faults import EnvironmentCrashError
    from umbel.rollouts.prompts import Prompts
    from umbel.rollouts.rollouts import Rollouts
    from umbel.scripts import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config
    from umbel.scripts.mixture import DatasetMixtureConfig, get_dataset
    from umbel.scripts.verbosity import init_zero_verbose
    from umbel.trainers.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer
    from umbel.trainers.base.source import Source
    from umbel.trainers.base.trainer import BaseTrainer
    from umbel.trainers.distillation import DistillationConfig, DistillationTrainer
    from umbel.trainers.dpo.config import DPOConfig
    from umbel.trainers.dpo.trainer import DPOTrainer
    from umbel.trainers.evaluation import FeedbackPrediction, RolloutPrediction, TokenPrediction
    from umbel.trainers.grpo.config import GRPOConfig
    from umbel.trainers.grpo.trainer import GRPOTrainer
    from umbel.trainers.kto.config import KTOConfig
    from umbel.trainers.kto.trainer import KTOTrainer
    from umbel.trainers.minillm.config import MiniLLMConfig
    from umbel.trainers.minillm.trainer import MiniLLMTrainer
    from umbel.trainers.reward.config import RewardConfig
    from umbel.trainers.reward.trainer import RewardTrainer
    from umbel.trainers.rloo import RLOOConfig, RLOOTrainer
    from umbel.trainers.sft.config import SFTConfig
    from umbel.trainers.sft.trainer import SFTTrainer
    from umbel.transcript import Transcript, Turn
    from umbel.types import Completion, Group, ImageSpan, MicroBatch, Prompt, Sample, Sequence, TeacherScores

__version__ = "0.1.0"
__all__ = [
    "AsyncGRPOConfig",
    "AsyncGRPOTrainer",
    "BEMACallback",
    "BaseConfig",
    "BaseTrainer",
    "Completion",
    "DPOConfig",
    "DPOTrainer",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "EngineError",
    "EnvironmentCrashError",
    "FeedbackPrediction",
    "GRPOConfig",
    "GRPOTrainer",
    "Group",
    "ImageSpan",
    "KTOConfig",
    "KTOTrainer",
    "Learner",
    "LogCompletionsCallback",
    "MCPTools",
    "MicroBatch",
    "MiniLLMConfig",
    "MiniLLMTrainer",
    "ModelConfig",
    "OpenEnv",
    "Pack",
    "Prompt",
    "Prompts",
    "RLOOConfig",
    "RLOOTrainer",
    "ReasoningGym",
    "RewardConfig",
    "RewardError",
    "RewardTrainer",
    "RichProgressCallback",
    "RolloutPrediction",
    "Rollouts",
    "SFTConfig",
    "SFTTrainer",
    "Sample",
    "Scores",
    "ScriptArguments",
    "Sequence",
    "Source",
    "SyncRefModelCallback",
    "TeacherScores",
    "TokenPrediction",
    "Tool",
    "ToolResult",
    "Transcript",
    "TrlParser",
    "Turn",
    "add_response_schema",
    "apply_chat_template",
    "chat_template_utils",
    "clone_chat_template",
    "data_utils",
    "extract_prompt",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "get_training_chat_template",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "losses",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "maybe_unpair_preference_dataset",
    "pack_dataset",
    "prepare_multimodal_messages",
    "rewards",
    "supports_tool_calling",
    "unpair_preference_dataset",
]

# Names are imported on first use, so that the command line and `umbel.losses` start without importing transformers.
_NAMES = {
    "callbacks.bema": ["BEMACallback"],
    "callbacks.completions": ["LogCompletionsCallback"],
    "callbacks.progress": ["RichProgressCallback"],
    "callbacks.reference": ["SyncRefModelCallback"],
    "chat_template_utils": [
        "add_response_schema",
        "clone_chat_template",
        "get_training_chat_template",
        "supports_tool_calling",
    ],
    "data_utils": [
        "apply_chat_template",
        "extract_prompt",
        "is_conversational",
        "is_conversational_from_value",
        "maybe_apply_chat_template",
        "maybe_convert_to_chatml",
        "maybe_extract_prompt",
        "maybe_unpair_preference_dataset",
        "pack_dataset",
        "prepare_multimodal_messages",
        "unpair_preference_dataset",
    ],
    "scripts.verbosity": ["init_zero_verbose"],
    "environments.openenv": ["OpenEnv"],
    "environments.reasoning_gym": ["ReasoningGym"],
    "episodes.mcp": ["MCPTools"],
    "episodes.tools": ["Tool", "ToolResult"],
    "rewards.faults": ["EnvironmentCrashError"],
    "generation": ["EngineError"],
    "rewards": ["RewardError"],
    "scripts": ["ModelConfig", "ScriptArguments", "TrlParser", "get_peft_config", "get_quantization_config"],
    "scripts.mixture": ["DatasetMixtureConfig", "get_dataset"],
    "trainers.async_grpo": ["AsyncGRPOConfig", "AsyncGRPOTrainer"],
    "config.base": ["BaseConfig"],
    "learning.learner": ["Learner"],
    "learning.pack": ["Pack", "Scores"],
    "rollouts.prompts": ["Prompts"],
    "rollouts.rollouts": ["Rollouts"],
    "trainers.base.source": ["Source"],
    "trainers.base.trainer": ["BaseTrainer"],
    "trainers.evaluation": ["FeedbackPrediction", "RolloutPrediction", "TokenPrediction"],
    "trainers.grpo.trainer": ["GRPOTrainer"],
    "trainers.grpo.config": ["GRPOConfig"],
    "trainers.kto.trainer": ["KTOTrainer"],
    "trainers.kto.config": ["KTOConfig"],
    "trainers.minillm.trainer": ["MiniLLMTrainer"],
    "trainers.minillm.config": ["MiniLLMConfig"],
    "trainers.distillation": ["DistillationConfig", "DistillationTrainer"],
    "trainers.dpo.config": ["DPOConfig"],
    "trainers.dpo.trainer": ["DPOTrainer"],
    "trainers.reward.config": ["RewardConfig"],
    "trainers.reward.trainer": ["RewardTrainer"],
    "trainers.rloo": ["RLOOConfig", "RLOOTrainer"],
    "trainers.sft.config": ["SFTConfig"],
    "trainers.sft.trainer": ["SFTTrainer"],
    "transcript": ["Transcript", "Turn"],
    "types": ["Completion", "Group", "ImageSpan", "MicroBatch", "Prompt", "Sample", "Sequence", "TeacherScores"],
}

trl_names.explain_failed_imports()

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> Any:
        if name in ("chat_template_utils", "data_utils", "losses", "rewards"):
            return importlib.import_module(f"umbel.{name}")
        for module, names in _NAMES.items():
            if name in names:
                return getattr(importlib.import_module(f"umbel.{module}"), name)
        raise AttributeError(trl_names.explanation(name) or f"module 'umbel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
