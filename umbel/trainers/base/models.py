"""Loading a trainer's models before anything is placed or proven, so that its data can be checked against them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from umbel.modeling.traits import context_length
from umbel.modeling.vision import Vision
from umbel.trainers.base.config import BaseConfig
from umbel.trainers.base.policy import load_policy, policy_tokenizer, require_apart
from umbel.trainers.base.teacher import load_teacher
from umbel.utils.models import base_model


@dataclass(frozen=True)
class Models:
    """`processing_class` is the tokenizer, or the processor that holds it. `name` is the policy's, if it had one."""

    policy: nn.Module
    tokenizer: PreTrainedTokenizerBase
    processing_class: Any
    teacher: nn.Module | None
    name: str | None
    vision: Vision | None = None

    @classmethod
    def load(
        cls,
        model: str | Path | nn.Module,
        args: BaseConfig,
        processing_class: Any = None,
        quantization_config: Any = None,
        teacher_model: str | Path | nn.Module | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
    ) -> "Models":
        require_apart(model, teacher_model, "teacher_model")
        if teacher_model is None and teacher_processing_class is not None:
            raise ValueError("`teacher_processing_class` has no teacher. Pass `teacher_model` too, or remove it.")
        policy = load_policy(model, args, quantization_config)
        name = None if isinstance(model, nn.Module) else str(model)
        tokenizer, teacher = policy_tokenizer(processing_class, policy, name, args), None
        if teacher_model is not None:
            teacher = load_teacher(teacher_model, teacher_processing_class, tokenizer, args)
        return cls(policy, tokenizer, tokenizer if processing_class is None else processing_class, teacher, name)

    @property
    def context(self) -> int | None:
        """The most tokens that both the policy and the teacher can read."""
        lengths = (context_length(base_model(each)) for each in (self.policy, self.teacher) if each is not None)
        return min(filter(None, lengths), default=None)
