"""The training commands, such as `umbel grpo`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import umbel
from umbel.cli.configured import add_configured_command


class Command(NamedTuple):
    algorithm: str
    summary: str
    flags: dict[str, str]
    reads_images: bool = True


_REWARDS = {"--reward_funcs REWARD …": "built-in names such as accuracy_reward, file.py:function, or reward models"}
_SAMPLING = {
    "--num_generations N": "completions per prompt",
    "--max_completion_length N": "the maximum completion length in tokens",
    "--use_vllm": "sample with vLLM",
}
_AGENTS = {
    "--tools FILE.py:NAME …": "functions or MCP servers that the model may call",
    "--environment FILE.py:NAME": "an environment class or openenv:URL; with --max_steps, no dataset is needed",
}
_HARNESS = {"--harness FILE.py:NAME": "a function that runs your own agent program"}
_POLICY_GRADIENT = {
    **_REWARDS,
    "--solution_column NAME": "the column of answers, if it is not `solution`",
    **_SAMPLING,
    "--log_completions": "print completions, and save them for `umbel report`",
    **_AGENTS,
    **_HARNESS,
}
_TEACHER = {"--teacher_model_name_or_path MODEL": "the teacher model"}
_COMPLETION = {"--completion_column NAME": "the column of completions, if it is not `completion`"}
_PAIRS = {
    "--chosen_column NAME": "the column of preferred completions, if it is not `chosen`",
    "--rejected_column NAME": "the column of rejected completions, if it is not `rejected`",
}
_BETA = {"--beta BETA": "the strength of the regularization toward the reference model"}
_SOURCES = {
    "--model_name_or_path MODEL": "the name or folder of the model to train",
    "--dataset_name DATA": "a JSONL, JSON, CSV, TSV or Parquet file, or a dataset on the Hub",
    "--output_dir FOLDER": "where the model, checkpoints and logs go",
    "--config FILE": "a YAML file of options; flags override it",
}
_IMAGES = {"--image_column NAME": "the column of images or their paths, if it is not `image`"}
_COMMON = {
    "--prompt_column NAME": "the column of prompts, if it is not `prompt`",
    "--as_chat": "put string prompts in the model's chat template",
    "--system_prompt TEXT": "like --as_chat, with this system message first",
    "--eval_dataset_name DATA": "a file or dataset to evaluate on",
    "--test_split_size FRACTION": "or hold out this fraction of the rows to evaluate on",
    "--use_peft": "train a LoRA adapter",
    "--learning_rate RATE": "the optimizer's initial learning rate",
    "--per_device_train_batch_size N": "rows or completions per batch on each device",
    "--max_steps N": "stop after this many steps",
    "--save_steps N": "save a checkpoint every N steps",
    "--resume_from_checkpoint FOLDER": "a checkpoint, or `auto` for the last complete one if there is any",
    "--dry_run": "check the inputs and print the run's size and memory plan, without training",
}
COMMANDS = {
    "sft": Command(
        "SFT",
        "supervised fine-tuning on texts, completions or conversations",
        {
            **_COMPLETION,
            "--messages_column NAME": "the column of conversations, if it is not `messages`",
            "--dataset_text_field NAME": "the column of plain texts, if it is not `text`",
            "--assistant_only_loss": "compute the loss only on assistant turns",
            "--chat_template_path FILE": "a Jinja template, or a tokenizer to take one from",
            "--max_length N": "the maximum sequence length in tokens",
            "--packing": "fill each batch entry with several rows, up to --max_length",
        },
    ),
    "dpo": Command(
        "DPO",
        "direct preference optimization on pairs of chosen and rejected completions",
        {
            **_PAIRS,
            **_BETA,
            "--loss_type NAME …": "sigmoid, ipo or another loss; several losses are summed",
            "--precompute_ref_log_probs": "score all pairs with the reference model first, then free it",
        },
    ),
    "kto": Command(
        "KTO",
        "learn from completions that are labeled good or bad",
        {
            **_COMPLETION,
            "--label_column NAME": "the column of labels, if it is not `label`",
            **_BETA,
            **_REWARDS,
            **_AGENTS,
            **_HARNESS,
        },
    ),
    "reward": Command(
        "Reward",
        "train a reward model on pairs of chosen and rejected completions",
        {
            **_PAIRS,
            "--max_length N": "leave out pairs with more tokens than this",
            "--center_rewards_coefficient WEIGHT": "the weight of a penalty that centers the rewards on 0",
        },
        reads_images=False,
    ),
    "grpo": Command("GRPO", "policy optimization with advantages relative to each prompt's group", _POLICY_GRADIENT),
    "rloo": Command("RLOO", "REINFORCE with a leave-one-out baseline", _POLICY_GRADIENT),
    "distillation": Command(
        "Distillation",
        "match a teacher's next-token distribution on the student's own completions",
        {
            **_TEACHER,
            "--teacher_prompt_column NAME": "self-distillation: the model teaches itself from this column's prompts",
            "--beta BETA": "0 for forward KL, 1 for reverse KL, and in between for Jensen-Shannon",
            "--max_completion_length N": "the maximum completion length in tokens",
            **_AGENTS,
        },
    ),
    "minillm": Command(
        "MiniLLM", "distill a teacher by policy gradient on the reverse KL", _TEACHER | _SAMPLING | _AGENTS | _HARNESS
    ),
}


def add_commands(commands: Any) -> None:
    for name, command in COMMANDS.items():
        run, summary = partial(_train, command.algorithm), f"{command.algorithm}: {command.summary}"
        flags = _SOURCES | command.flags | (_IMAGES if command.reads_images else {}) | _COMMON
        add_configured_command(commands, name, run, summary=summary, usage="--dataset_name DATA", flags=flags)


def _train(algorithm: str, flags: Sequence[str]) -> None:
    from umbel.scripts import run_training

    trainer_class, config_class = (getattr(umbel, algorithm + kind) for kind in ("Trainer", "Config"))
    run_training(trainer_class, config_class, flags)
