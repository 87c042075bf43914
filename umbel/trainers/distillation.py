"""On-policy distillation by a generalised Jensen-Shannon divergence (arXiv 2306.13649), as a form of MiniLLM."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.config.options import COUNT, FRACTION, NON_NEGATIVE, needing, option
from umbel.learning.pack import Pack
from umbel.learning.teacher import TEACHER_ID, TeacherSource
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.trainers.minillm.trainer import MiniLLMTrainer
from umbel.trainers.rollout.source import StepSamples
from umbel.types import MicroBatch, spread

_NO_POLICY_LOSS = "The divergence is the whole loss, without advantages or ratios. Use `MiniLLMTrainer` to have those."
_OF_THE_POLICY_LOSS = (
    *("multi_objective_aggregation", "scale_rewards", "importance_weighted_advantages", "turn_advantages"),
    *("gradient_filtering", "dynamic_sampling", "importance_sampling_level", "epsilon", "epsilon_high", "delta"),
    *("off_policy_mask_threshold", "single_step_decomposition", "teacher_mixed_alpha"),
)


@dataclass
class DistillationConfig(MiniLLMConfig):
    """TRL's `DistillationConfig`, by the same names and defaults, and those options of `MiniLLMConfig` that suit it."""

    _fixed_once_built = MiniLLMConfig._fixed_once_built | {"teacher_model_name_or_path", "teacher_model_revision"}

    teacher_model_name_or_path: dict[str, Any] | str | None = option(
        None, "The teacher's name or folder, or a dict of several, from which each row's `teacher_id` picks."
    )
    teacher_model_revision: str | None = option(None, "The branch, tag or commit of a teacher on the hub.")
    beta: float = option(
        1.0, "0 is the forward KL, 1 the reverse KL, and between them lies Jensen-Shannon's.", FRACTION
    )
    num_generations: int = option(1, "Completions for each prompt.", COUNT)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "luspo"] = option(
        "dapo", "How the divergence is averaged over the step. 'dapo' is the mean over its tokens."
    )
    disable_dropout: bool = option(False, "Turn the model's dropout off in the training pass too.")
    router_aux_loss_coef: float | None = option(
        0.0, "The weight of a mixture of experts' balancing loss. None takes the model config's.", NON_NEGATIVE
    )
    vllm_importance_sampling_correction: bool = option(
        False, "Weight the loss by the trainer's probabilities over the engine's.", needs=needing("use_vllm")
    )
    rkl_advantage: bool = option(False, "Not supported.", refused=_NO_POLICY_LOSS)

    def check(self) -> None:
        self.refuse(_OF_THE_POLICY_LOSS, _NO_POLICY_LOSS)
        self.refuse(["sync_ref_model", "use_bias_correction_kl"], "Distillation has no reference. Remove it.")
        self.refuse(["kd_temperature"], "`temperature` serves both sampling and the divergence. Set that.")
        super().check()
        revision, given = self.teacher_model_revision, super().teacher_load_options.get("revision")
        if revision and given and revision != given:
            raise ValueError("`teacher_model_revision` and `teacher_model_init_kwargs` name two revisions. Remove one.")

    @property
    def teacher_temperature(self) -> float:
        return self.temperature

    @property
    def teacher_load_options(self) -> dict[str, Any]:
        revision = self.teacher_model_revision
        return super().teacher_load_options | ({"revision": revision} if revision else {})

    @property
    def kl_loss_weight(self) -> float:
        return 0.0

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def learns_from_rewards(self) -> bool:
        return False


class DistillationTrainer(MiniLLMTrainer):
    """The student samples, and lowers its divergence from the teacher at each token, over the whole vocabulary.

    The arguments come in TRL's order. Any other of `MiniLLMTrainer` is a keyword. Rewards are only logged.

    Args:
        teacher_model: A causal language model with the student's tokenizer, or its name or folder. Or a dict of such,
            from which each row's `teacher_id` picks. By default, the config's `teacher_model_name_or_path`.
    """

    args: DistillationConfig
    algorithm = "Distillation"
    config_class = DistillationConfig

    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        teacher_model: TeacherSource | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        **keywords: Any,
    ) -> None:
        args = DistillationConfig.given(args)
        if keywords.get("ref_model") is not None:
            raise ValueError("Distillation has no reference. Remove `ref_model`, or pass it as `teacher_model`.")
        super().__init__(
            model,
            _chosen_teacher(teacher_model, args),
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
            **keywords,
        )

    def plan_step(self, data: StepSamples) -> list[Pack]:
        return [replace(pack, beta=self.args.beta) for pack in super().plan_step(data)]

    def token_loss(self, batch: MicroBatch) -> Tensor:
        assert batch.divergence is not None
        for name in self.teacher_model if isinstance(self.teacher_model, dict) else {}:
            chosen = [sample.prompt.row[TEACHER_ID] == name for sample in batch.samples]
            is_own = spread(batch.samples, chosen, batch.mask.device).bool() & batch.mask
            self.log_metric(f"teacher/{name}/jsd", batch.divergence, is_own)
            self.log_metric(f"teacher/{name}/token_frac", is_own, batch.mask)
        return batch.divergence


def _chosen_teacher(given: TeacherSource | None, args: DistillationConfig) -> TeacherSource:
    named = args.teacher_model_name_or_path
    if (teacher := named if given is None else given) is None:
        raise ValueError(
            "There is no teacher to learn from. Pass `teacher_model`, or set `teacher_model_name_or_path`."
        )
    if named is not None and str(named) != str(getattr(teacher, "name_or_path", teacher)):
        warnings.warn(f"`teacher_model_name_or_path={named!r}` has no effect beside `teacher_model`.", stacklevel=3)
    if args.teacher_model_revision and not isinstance(teacher, str | Path):
        raise ValueError(
            "`teacher_model_revision` is for one teacher that is given by name. Remove it. For a dict of teachers, put "
            "each one's `revision` in `teacher_model_init_kwargs`, under its id."
        )
    return teacher
