"""Rejecting a classifier or a bare backbone where a causal language model is needed."""

import re
from collections.abc import Mapping
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

_OTHER_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|Reward|Score)")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_REMEDY = (
    "Use a causal language model, of the kind that `AutoModelForCausalLM` loads. A reward model belongs in "
    "`reward_funcs`, or in `RewardTrainer`."
)


def require_language_model(model: Any, argument: str, peft_config: Any = None) -> None:
    """Raise unless the model, with its adapters and with `peft_config`, predicts the next token."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(base, "can_generate") or (not base.can_generate() and base.get_output_embeddings() is None):
        raise ValueError(f"`{argument}` is a {type(base).__name__}, which does not predict tokens. {_REMEDY}")
    for adapter in (peft_config, *getattr(model, "peft_config", {}).values()):
        require_language_adapter(adapter, f"The adapter of `{argument}`")


def require_language_adapter(config: Any, subject: str) -> None:
    """Raise if a PEFT config is for classification."""
    for task in _OTHER_TASKS:
        if getattr(config, "task_type", None) == task:
            raise ValueError(f"{subject} has the task type {task}, but a causal language model needs CAUSAL_LM.")


def require_language_checkpoint(name: str, stored: Mapping[str, Any]) -> None:
    """Raise if a checkpoint's config shows that it has no LM head, which transformers would initialize randomly."""
    declared = stored.get("architectures") or ()
    is_tied, backbone = stored.get("tie_word_embeddings", True), MODEL_MAPPING_NAMES.get(stored.get("model_type", ""))
    # A composite model's backbone class does not show whether it has a head.
    is_tied = is_tied or "text_config" in stored
    if declared and all(_OTHER_HEAD.search(each) or (each == backbone and not is_tied) for each in declared):
        raise ValueError(
            f"{name!r} holds a {declared[0]}, which does not predict tokens. {_REMEDY} To start from this checkpoint's "
            "backbone anyway, load it with `AutoModelForCausalLM` yourself and pass the model."
        )
