r"""Distill a teacher into a smaller model with the same tokenizer.

This script takes the same arguments as `umbel minillm`:

accelerate launch examples/minillm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
    --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct \
    --dataset_name prompts.jsonl --as_chat --output_dir outputs/minillm
"""

from umbel import MiniLLMConfig, MiniLLMTrainer
from umbel.scripts import run_training

if __name__ == "__main__":
    run_training(MiniLLMTrainer, MiniLLMConfig)
