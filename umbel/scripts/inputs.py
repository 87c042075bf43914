"""The processing of options that training and evaluation share, before any model is loaded."""

from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from umbel.rollouts.rewards import RewardSource
from umbel.scripts.arguments import RunArguments
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.rewards import load_reward
from umbel.scripts.tasks import task_rewards


def load_rewards(run: RunArguments, *others: RunArguments) -> list[RewardSource]:
    """Return the run's rewards, with a task's own last. `others` are the same options with other datasets."""
    names = [name for each in (run, *others) for name in (each.dataset_name, each.eval_dataset_name)]
    reward_models = [run.reward_model_name_or_path] if run.reward_model_name_or_path else []
    return [*reward_models, *map(load_reward, run.reward_funcs or []), *task_rewards(names)]


def may_read_images(model: ModelConfig) -> bool:
    """Return whether the model has a vision config, or True if its config cannot be read.

    An adapter has no model config, and a missing model gets a clearer error when it is loaded.
    """
    stored: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        stored, _ = PreTrainedConfig.get_config_dict(model.model_name_or_path, revision=model.model_revision)
    return not stored or "vision_config" in stored
