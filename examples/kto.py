r"""Train with KTO on rows of `prompt`, `completion` and `label`. This script takes the same arguments as `umbel kto`.

accelerate launch examples/kto.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset_name feedback.csv --as_chat --output_dir outputs/kto
"""

from umbel import KTOConfig, KTOTrainer
from umbel.scripts import run_training

if __name__ == "__main__":
    run_training(KTOTrainer, KTOConfig)
