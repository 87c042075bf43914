r"""Train with GRPO on GSM8K, or on any other prompts. This script takes the same arguments as `umbel grpo`.

accelerate launch examples/grpo.py --model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --output_dir outputs/grpo \
    --dataset_name openai/gsm8k --dataset_config main --prompt_column question --solution_column answer \
    --system_prompt 'Think step by step, and put the answer in \boxed{}.' --reward_funcs accuracy_reward
"""

from umbel import GRPOConfig, GRPOTrainer
from umbel.scripts import run_training

if __name__ == "__main__":
    run_training(GRPOTrainer, GRPOConfig)
