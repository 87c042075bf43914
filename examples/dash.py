r"""DASH (arXiv 2505.17218): sample a large batch at once, and skip the completions with small advantages.

This script takes the same arguments as `umbel grpo`. For example, to train on GSM8K:

accelerate launch examples/dash.py --model_name_or_path Qwen/Qwen2.5-0.5B-Instruct \
    --dataset_name openai/gsm8k --dataset_config main --prompt_column question --solution_column answer \
    --system_prompt 'Think step by step, and put the answer in \boxed{}.' --reward_funcs accuracy_reward
"""

from umbel import GRPOConfig, GRPOTrainer
from umbel.scripts import run_training

DASH = {
    "output_dir": "outputs/dash",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 4,
    "generation_batch_size": 512,  # enough for several steps, since large batches sample faster
    "gradient_filtering": True,
    "gradient_filtering_threshold": 0.1,
    "scale_rewards": "none",  # so that the threshold is in units of reward
    "max_completion_length": 256,
}

if __name__ == "__main__":
    run_training(GRPOTrainer, GRPOConfig, **DASH)
