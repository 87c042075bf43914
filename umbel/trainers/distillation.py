"""On-policy distillation with the generalized Jensen-Shannon divergence (arXiv 2306.13649), built on MiniLLM."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.config.options import COUNT, FRACTION, NON_NEGATIVE, Rule, option
from umbel.learning.pack import Pack
from umbel.learning.teacher import TEACHER_ID, TeacherSource
from umbel.trainers.grpo.config import INEXACT
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.trainers.minillm.trainer import MiniLLMTrainer
from umbel.trainers.rollout.source import StepSamples
from umbel.types import MicroBatch, spread

_NO_POLICY_LOSS = "Distillation's loss has no advantages or importance ratios. Use `MiniLLMTrainer` for those."
_OWN_TEACHER = "With `teacher_prompt_column`, the model is its own teacher. Remove that option, or the other teacher."
_OF_THE_POLICY_LOSS = (
    *("multi_objective_aggregation", "scale_rewards", "importance_weighted_advantages", "turn_advantages"),
    *("gradient_filtering", "dynamic_sampling", "importance_sampling_level", "epsilon", "epsilon_high", "delta"),
    *("off_policy_mask_threshold", "single_step_decomposition", "teacher_mixed_alpha"),
)


@dataclass
class DistillationConfig(MiniLLMConfig):
    """The options of `DistillationTrainer`.

    It has the names and defaults of TRL's `DistillationConfig`, and also the options of `MiniLLMConfig` that apply to
    distillation.
    """

    _fixed_once_built = MiniLLMConfig._fixed_once_built | {
        *("teacher_model_name_or_path", "teacher_model_revision", "teacher_prompt_column", "teacher_ema_decay"),
    }

    teacher_model_name_or_path: dict[str, Any] | str | None = option(
        None,
        "The name or path of the teacher model, used if the trainer is given no `teacher_model`. For several teachers, "
        "give a dict from ids to names or paths. Each row's `teacher_id` column then selects one.",
    )
    teacher_model_revision: str | None = option(
        None, "The branch, tag or commit of the teacher model on the Hugging Face Hub."
    )
    teacher_prompt_column: str | None = option(
        None,
        "The column that holds a privileged prompt for each row, such as the question with its solution. Setting it "
        "turns on self-distillation: the teacher is the model itself, and sees that prompt in place of the student's.",
    )
    teacher_ema_decay: float = option(
        0.0,
        "The decay d of the teacher's weights in self-distillation. After each optimizer step, teacher = d × teacher + "
        "(1 − d) × student. At 0, the teacher is the current student, and at 1, it is the initial model.",
        FRACTION,
        Rule(lambda config: config.teacher_prompt_column, "`teacher_prompt_column`"),
    )
    beta: float = option(
        1.0,
        "The interpolation coefficient of the generalized Jensen-Shannon divergence. 0 gives the forward KL, "
        "KL(teacher ‖ student), and 1 gives the reverse KL, KL(student ‖ teacher).",
        FRACTION,
    )
    num_generations: int = option(1, "The number of completions that the student samples for each prompt.", COUNT)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "luspo"] = option(
        "dapo",
        "How the per-token divergence is averaged over an optimizer step, as for GRPO's loss of the same name. 'dapo' "
        "takes the mean over all tokens, and 'grpo' gives every completion the same weight.",
    )
    disable_dropout: bool = option(
        False, "Whether to disable dropout in the training pass. Sampling never uses dropout."
    )
    router_aux_loss_coef: float | None = option(
        0.0,
        "The weight of the load-balancing loss of a mixture-of-experts model. With None, it is read from the model's "
        "config.",
        NON_NEGATIVE,
    )
    vllm_importance_sampling_correction: bool = option(
        False,
        "Whether to apply the importance-sampling correction, which multiplies the loss by the ratio of the trainer's "
        "probability to the sampler's.",
        needs=INEXACT,
    )
    rkl_advantage: bool = option(
        False,
        "Not supported, because distillation has no policy-gradient term. Use `MiniLLMTrainer` for that.",
        refused=_NO_POLICY_LOSS,
    )

    def check(self) -> None:
        self.refuse(_OF_THE_POLICY_LOSS, _NO_POLICY_LOSS)
        self.refuse(["sync_ref_model"], "Distillation has no reference. In self-distillation, set `teacher_ema_decay`.")
        self.refuse(["use_bias_correction_kl"], "Distillation has no reference. Remove it.")
        self.refuse(["kd_temperature"], "Set `temperature`, which applies to both sampling and the divergence.")
        super().check()
        if self.teacher_prompt_column:
            self.refuse([f"teacher_model_{name}" for name in ("name_or_path", "revision", "init_kwargs")], _OWN_TEACHER)
        if self.teacher_prompt_column and self.max_completion_length is None:
            raise ValueError("A completion must also fit after the teacher's prompt. Set `max_completion_length`.")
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
    def privileged_column(self) -> str | None:
        return self.teacher_prompt_column

    @property
    def uses_reference(self) -> bool:
        return bool(self.teacher_prompt_column and self.teacher_ema_decay)  # The reference holds the moving average.

    @property
    def reference_updates(self) -> tuple[int, float] | None:
        return (1, 1 - self.teacher_ema_decay) if self.uses_reference and self.teacher_ema_decay < 1 else None

    @property
    def learns_from_rewards(self) -> bool:
        return False


class DistillationTrainer(MiniLLMTrainer):
    """A trainer that distills a teacher into a student, on the student's own completions.

    The loss is the divergence between the two models' next-token distributions, over the whole vocabulary. Rewards are
    logged, but not trained on. With the config's `teacher_prompt_column`, the model is its own teacher.

    The positional arguments are in TRL's order. Pass any other argument of `MiniLLMTrainer` by keyword.

    Args:
        teacher_model: A causal language model that uses the student's tokenizer, or its name or path. For several
            teachers, pass a dict of them, from which each row's `teacher_id` column selects one. The default is the
            config's `teacher_model_name_or_path`.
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
        episodes = {"tools": tools or None, "environment_factory": environment_factory} | keywords
        for name in ("tools", "environment_factory", "harness", "rollout_func") if args.teacher_prompt_column else ():
            if episodes.get(name) is not None:
                raise NotImplementedError(
                    f"`{name}` builds its own prompts, which `teacher_prompt_column` cannot replace. Remove either."
                )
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


def _chosen_teacher(given: TeacherSource | None, args: DistillationConfig) -> TeacherSource | None:
    if args.teacher_prompt_column:
        if given is not None:
            raise ValueError(_OWN_TEACHER)
        return None
    named = args.teacher_model_name_or_path
    if (teacher := named if given is None else given) is None:
        raise ValueError(
            "There is no teacher to learn from. Pass `teacher_model`, or set `teacher_model_name_or_path`. For "
            "self-distillation, set `teacher_prompt_column`."
        )
    if named is not None and str(named) != str(getattr(teacher, "name_or_path", teacher)):
        warnings.warn(
            f"`teacher_model_name_or_path={named!r}` has no effect, since `teacher_model` is given.", stacklevel=3
        )
    if args.teacher_model_revision and not isinstance(teacher, str | Path):
        raise ValueError(
            "`teacher_model_revision` is for one teacher that is given by name. Remove it. For a dict of teachers, put "
            "each one's `revision` in `teacher_model_init_kwargs`, under its id."
        )
    return teacher
