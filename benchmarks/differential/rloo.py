"""The RLOO cases, which train on scripted rollouts."""

from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from benchmarks.differential.grpo import dense_reward, patchy_reward, scripted_rollout
from tests.support.models import EOS, tiny_tokenizer

REUSED = {"num_iterations": 3, "num_generations": 4, "learning_rate": 0.003}
CASES = [
    {},
    {"beta": 0.0},
    {"beta": 0.5, "num_generations": 4},
    {"beta": 0.5, "num_generations": 4, "normalize_advantages": True},
    {"beta": 0.5, "reward_clip_range": (0.5, 3.0), "reward_weights": [2.0, 0.5]},
    {"beta": 0.5, "num_generations": 4, "mask_truncated_completions": True},
    {"beta": 0.5, "temperature": 0.7},
    {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1},
    {"rewards": "patchy", "normalize_advantages": True},
    REUSED,
    REUSED | {"epsilon": 0.05, "epsilon_high": 0.4},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
    {"gradient_checkpointing": True},
    {"model": "mixtral"},
]
PROMPTS = ["say ox", "say heron", "say tortoise", "say i", "say yak", "say moth", "say kiwi", "say owl"] * 6
SIZES = {"per_device_train_batch_size": 16, "max_completion_length": 8}
SCRIPTED = SIZES | {"gradient_checkpointing": False, "shuffle_dataset": False}


def scripted(library, model) -> dict:
    """Return the trainer's keyword arguments for scripted rollouts.

    TRL's trainer has no `rollout_func`, so for TRL the model's `generate` is patched to follow the same script.
    """
    rollout, keywords = scripted_rollout(None), {"processing_class": tiny_tokenizer()}
    if library.__name__ == "umbel":
        return keywords | {"rollout_func": rollout}

    def generate(input_ids, **_):
        completions = rollout(["any"] * len(input_ids), SimpleNamespace(**keywords))["completion_ids"]
        return torch.cat([input_ids, torch.tensor([(ids + [EOS] * 8)[:8] for ids in completions])], dim=1)

    model.generate = generate
    return keywords


def build(library, folder: Path, plain: dict, case: dict):
    model = AutoModelForCausalLM.from_pretrained(folder / case.pop("model", "llama"))
    rewards = [patchy_reward] if case.pop("rewards", None) else [dense_reward, patchy_reward]
    config = library.RLOOConfig(**plain | SCRIPTED | case)
    rows = Dataset.from_dict({"prompt": PROMPTS})
    return library.RLOOTrainer(model, rewards, config, rows, **scripted(library, model))
