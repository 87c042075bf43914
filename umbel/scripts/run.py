"""Running a training job from flags or YAML. The training commands, such as `umbel grpo`, and the examples use it."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from transformers import Trainer

from umbel.config.base import BaseConfig
from umbel.report.text import visible
from umbel.scripts.arguments import (
    DPOArguments,
    KTOArguments,
    MiniLLMArguments,
    OfflineArguments,
    RunArguments,
    SFTArguments,
)
from umbel.scripts.dry_run import dry_run
from umbel.scripts.episodes import episode_keywords
from umbel.scripts.held_out import TrainingParser, finish_evaluating, prepare_evaluating
from umbel.scripts.inputs import load_rewards, may_read_images
from umbel.scripts.mistakes import exiting_on_mistakes
from umbel.scripts.model_config import ModelConfig, get_peft_config, get_quantization_config, init_kwargs
from umbel.scripts.rewards import columns_read_by
from umbel.scripts.sources import load_datasets
from umbel.scripts.survey_text import short_summary
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.distillation import DistillationConfig
from umbel.trainers.dpo.config import DPOConfig
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.trainers.reward.config import RewardConfig
from umbel.trainers.sft.config import SFTConfig

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_ARGUMENTS: dict[type, type[RunArguments]] = {
    SFTConfig: SFTArguments,
    DPOConfig: DPOArguments,
    RewardConfig: DPOArguments,
    KTOConfig: KTOArguments,
    MiniLLMConfig: MiniLLMArguments,
    DistillationConfig: RunArguments,  # its config already has the teacher option
    object: RunArguments,
}


def run_training(
    trainer_class: type[AnyTrainer],
    config_class: type[BaseConfig],
    arguments: Sequence[str] | None = None,
    **defaults: Any,
) -> AnyTrainer:
    """Parse the options, train, and save the model. An error in the options exits with only its message.

    With `--dry_run`, the program exits once it has printed the plan.

    Args:
        arguments: The command-line arguments to parse. By default, `sys.argv[1:]`.
        defaults: Default values for any of the options. A config file and flags override them.
    """
    trainer: AnyTrainer | None = None

    def is_fault(error: Exception) -> bool:
        """Return whether the error is likely a bug in code: it follows a successful step, or is a TypeError."""
        return trainer is not None and (trainer.state.global_step > 0 or isinstance(error, TypeError))

    with exiting_on_mistakes(is_fault):
        run, model, config = parse_options(config_class, arguments, defaults)
        if run.device_memory_gb:  # The defaults of a GPU apply, although this machine may have none.
            on_a_gpu = {"bf16": not config.fp16, "torch_compile": True}
            run, model, config = parse_options(config_class, arguments, on_a_gpu | defaults)
        keywords = _trainer_keywords(run, model, config)
        if run.dry_run:
            dry_run(trainer_class, run, keywords)
            sys.exit(0)
        trainer = trainer_class(**keywords)
        if isinstance(trainer, BaseTrainer):
            trainer._record.script = vars(run) | vars(model)
        is_shown = run.has_rows and trainer.is_world_process_zero()
        if is_shown and isinstance(trainer, BaseTrainer) and (survey := trainer._survey_rows()):
            print(short_summary(survey, len(trainer.train_dataset)))
        _train(trainer, config)
    return trainer


def parse_options(
    config_class: type[BaseConfig], arguments: Sequence[str] | None, defaults: dict[str, Any]
) -> Sequence[Any]:
    run_class = next(_ARGUMENTS[kind] for kind in config_class.__mro__ if kind in _ARGUMENTS)
    usage = "--model_name_or_path MODEL --dataset_name DATA [--config FILE] [--OPTION VALUE …]"
    parser = TrainingParser([run_class, ModelConfig, config_class], usage=usage)
    if unknown := parser.set_defaults_with_config(**defaults):
        raise TypeError(f"`run_training` got a default for {unknown[0]}, which is not an option. Remove it.")
    return parser.parse_args_and_config(arguments)


def _trainer_keywords(run: RunArguments, model: ModelConfig, config: Any) -> dict[str, Any]:
    if not model.model_name_or_path:
        raise ValueError("There is no model to train. Name one with `--model_name_or_path`.")
    config.model_init_kwargs = init_kwargs(config, model)
    rewards = load_rewards(run)
    episodes = episode_keywords(run)
    evaluates = config.do_eval or config.eval_on_start or config.eval_strategy != "no"
    if run.environment and not run.has_rows and config.max_steps <= 0:
        raise ValueError("Without a dataset, there are no epochs to count. Set `--max_steps`, or `--dataset_name`.")
    needed, label = columns_read_by(rewards), getattr(config, "mixture_column", None)
    train_dataset, eval_dataset = load_datasets(run, evaluates, needed, may_read_images(model), label)
    return dict(
        model=model.model_name_or_path,
        args=config,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        peft_config=get_peft_config(model),
        quantization_config=get_quantization_config(model),
        **({} if isinstance(run, OfflineArguments) else {"reward_funcs": rewards or None}),
        **run.trainer_keywords(),
        **episodes,
    )


def _train(trainer: Trainer, config: BaseConfig) -> None:
    prepare_evaluating(trainer)
    checkpoint = config.resume_from_checkpoint
    trainer.train(resume_from_checkpoint={"true": True, "false": None}.get(str(checkpoint).lower(), checkpoint))
    trainer.save_model()  # this also pushes to the Hub if `push_to_hub` is set
    finish_evaluating(trainer)
    if trainer.is_world_process_zero():
        print(visible(f"The model is in {config.output_dir}."))
    trainer.end()
