"""The GRPO cases. Each trains for three steps on one scripted rollout."""

import random
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.models import EOS, VOCABULARY, tiny_tokenizer

LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.2, "entropy_coef_delta": 0.15}
CASES = [
    *({"loss_type": name} for name in LOSS_TYPES),
    *({"loss_type": name, "beta": 0.2, "mask_truncated_completions": True} for name in LOSS_TYPES),
    *({"loss_type": name, "importance_sampling_level": "sequence"} for name in LOSS_TYPES),
    {"epsilon": 0.05, "epsilon_high": 0.4},
    {"delta": 1.05},
    {"loss_type": "cispo", "epsilon_high": 1.1},
    {"loss_type": "sapo", "sapo_temperature_pos": 3.0, "sapo_temperature_neg": 6.0},
    {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_pos": 0.5, "vespo_k_neg": 1.5, "vespo_lambda_neg": 2.5},
    {"temperature": 0.7},
    {"beta": 0.5, "use_bias_correction_kl": False},
    {"beta": 0.5, "importance_sampling_level": "sequence"},
    {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "num_iterations": 1},
    {"scale_rewards": "batch"},
    {"scale_rewards": "none"},
    {"reward_weights": [2.0, -0.5]},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.5]},
    {"off_policy_mask_threshold": 0.05, "beta": 0.1},
    {"off_policy_mask_threshold": 0.3, "script": "logprobs"},
    {"script": "env_mask", "beta": 0.1},
    {"script": "env_mask", "loss_type": "grpo", "importance_sampling_level": "sequence"},
    {"top_entropy_quantile": 0.4, "beta": 0.1},
    {"entropy_coef": 0.3},
    {"entropy_coef": 0.3, "loss_type": "grpo", "mask_truncated_completions": True},
    {"entropy_coef": 0.3, "top_entropy_quantile": 0.4},
    ADAPTIVE | {"entropy_target": 5.0},
    ADAPTIVE | {"entropy_target": 5.0, "entropy_coef_max": 0.25},
    ADAPTIVE | {"entropy_target": 0.1},
    {"cast_lm_head_to_fp32": True},
    {"gradient_checkpointing": True},
    {"model": "mixtral", "router_aux_loss_coef": 0.5},
    {"model": "mixtral"},
]


def scripted_rollout(extra_key):
    def rollout(prompts, trainer):
        draw = random.Random(0)
        completions = [[draw.randrange(3, VOCABULARY) for _ in range(draw.randint(1, 8))] for _ in prompts]
        completions = [ids if len(ids) == 8 else [*ids, EOS] for ids in completions]
        output = {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": completions}
        extras = {
            "logprobs": [[draw.uniform(-5, -3) for _ in ids] for ids in completions],
            "env_mask": [[1] + [int(draw.random() < 0.7) for _ in ids[1:]] for ids in completions],
        }
        return output | {"logprobs": None} | ({extra_key: extras[extra_key]} if extra_key else {})

    return rollout


def dense_reward(completion_ids, **_):
    return [sum(ids) % 7 / 4 for ids in completion_ids]


def patchy_reward(completion_ids, **_):
    return [None if sum(ids) % 4 == 0 else float(ids[0] % 5) for ids in completion_ids]


def build(library, folder: Path, plain: dict, case: dict):
    rows = Dataset.from_dict({"prompt": ["say ox", "say heron", "say tortoise", "say i"] * 3})
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 8}
    options = plain | sizes | {"num_iterations": 3, "gradient_checkpointing": False, "shuffle_dataset": False} | case
    model = AutoModelForCausalLM.from_pretrained(folder / options.pop("model", "llama"))
    extra = {"processing_class": tiny_tokenizer(), "rollout_func": scripted_rollout(options.pop("script", None))}
    return library.GRPOTrainer(model, [dense_reward, patchy_reward], library.GRPOConfig(**options), rows, **extra)
