"""Do Umbel and TRL reach the same weights? Three steps on one scripted rollout, for each option that both have.

A step is one micro-batch, where TRL's averages over a micro-batch and Umbel's over a step coincide.
"""

import argparse
import importlib
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks import differential_kto
from tests.support.models import EOS, VOCABULARY, flat, relative_error, tiny_model, tiny_tokenizer

TOLERANCE = 1e-3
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
COMPARED_METRICS = ("loss", "reward", "reward_std", "frac_reward_zero_std", "kl", "entropy", "aux_loss")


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


def train_all(library_name: str, folder: Path) -> None:
    library = importlib.import_module(library_name)
    rows = Dataset.from_dict({"prompt": ["say ox", "say heron", "say tortoise", "say i"] * 3})
    results = {}
    for number, case in enumerate(CASES):
        options = {"num_iterations": 3, "gradient_checkpointing": False} | case
        model = AutoModelForCausalLM.from_pretrained(folder / options.pop("model", "llama"))
        rollout, start = scripted_rollout(options.pop("script", None)), flat(model.parameters())
        config = library.GRPOConfig(
            output_dir=str(folder / "run"),
            use_cpu=True,
            bf16=False,
            optim="sgd",
            learning_rate=0.03,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=8,
            max_steps=3,
            logging_steps=1,
            shuffle_dataset=False,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        rewards, tokenizer = [dense_reward, patchy_reward], tiny_tokenizer()
        trainer = library.GRPOTrainer(model, rewards, config, rows, processing_class=tokenizer, rollout_func=rollout)
        trainer.train()
        results[f"{number}/update"] = flat(model.parameters()) - start
        for name in {name for entry in trainer.state.log_history for name in entry}:
            if name in COMPARED_METRICS or name.startswith(("rewards/", "completions/", "clip_ratio/", "cispo")):
                values = [entry[name] for entry in trainer.state.log_history if name in entry]
                results[f"{number}/{name}"] = torch.tensor(values, dtype=torch.float64)
    results |= differential_kto.train_all(library, folder, len(CASES))
    save_file(results, folder / f"{library_name}.safetensors")


def compare(trl_python: str, folder: Path) -> bool:
    tiny_model("llama").save_pretrained(folder / "llama")
    tiny_model("mixtral", router_aux_loss_coef=0.3).save_pretrained(folder / "mixtral")
    tiny_model(seed=3, initializer_range=1.0).save_pretrained(folder / "other")
    for library, python in (("umbel", sys.executable), ("trl", trl_python)):
        command = [python, "-m", "benchmarks.differential", "--train", library, str(folder)]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            sys.exit(f"{library} failed:\n{done.stderr[-3000:]}")

    ours, theirs = (load_file(folder / f"{library}.safetensors") for library in ("umbel", "trl"))
    errors = []
    for number, case in enumerate([*CASES, *({"trainer": "KTO"} | case for case in differential_kto.CASES)]):
        errors.append(relative_error(ours[f"{number}/update"], theirs[f"{number}/update"]))
        shared = [key for key in theirs if key.startswith(f"{number}/") and not key.endswith("/update")]
        differing = [key.partition("/")[2] for key in shared if not agree(ours.get(key), theirs[key])]
        note = f"  metrics that differ: {', '.join(sorted(differing))}" if differing else ""
        print(f"{'ok  ' if errors[-1] < TOLERANCE else 'FAIL'} {errors[-1]:.1e}  {case}{note}")
    print(f"\n{len(errors)} cases; the largest relative difference between the updates is {max(errors):.1e}.")
    return max(errors) < TOLERANCE


def agree(ours, theirs) -> bool:
    return ours is not None and ours.shape == theirs.shape and torch.allclose(ours, theirs, TOLERANCE, 1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--trl-python", help="the Python of an environment that has TRL")
    mode.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train_all(arguments.train[0], Path(arguments.train[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not compare(arguments.trl_python, Path(temporary)))
