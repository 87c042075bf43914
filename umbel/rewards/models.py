"""A sequence-classification model as a reward function."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from umbel.data.prompts import encode_text
from umbel.modeling.sharding import is_sharded, whole_copy
from umbel.utils.models import base_model, inference, load_tokenizer, loading_whole
from umbel.utils.tensors import index_tensor


class RewardModel:
    """Scores each prompt and completion by the model's single logit, `batch_size` at a time."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        batch_size: int = 8,
        device: torch.device | None = None,
        **load_options: Any,
    ) -> None:
        self._model = _load(model, load_options) if isinstance(model, str) else model
        self._model = whole_copy(self._model) if is_sharded(self._model) else self._model
        base = base_model(self._model)
        self.__name__ = base.name_or_path.rstrip("/").rpartition("/")[2] or type(base).__name__
        if base.can_generate() or base.config.num_labels != 1:
            raise ValueError(
                f"The reward model {self.__name__!r} must be a sequence classifier with one label. For any other "
                "model, write a reward function that turns its outputs into a number."
            )
        if device is not None and not getattr(base, "hf_device_map", None):
            self._model.to(device)
        trust = load_options.get("trust_remote_code", False)
        self._tokenizer = tokenizer or load_tokenizer(base, "reward_processing_classes", trust_remote_code=trust)
        # A classifier finds the end of a row by its own pad id. Without one, it can only take unpadded rows.
        self._pad_id = base.config.get_text_config().pad_token_id
        self._batch_size = 1 if self._pad_id is None else batch_size

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        rows = [self._encode(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        with inference(self._model):
            starts = range(0, len(rows), self._batch_size)
            return torch.cat([self._score(rows[start : start + self._batch_size]) for start in starts]).tolist()

    def _encode(self, text: str | list[Any]) -> list[int]:
        if isinstance(text, str):
            return encode_text(self._tokenizer, text)
        return self._tokenizer.apply_chat_template(text, tokenize=True, return_dict=True)["input_ids"]

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        width, device = max(map(len, rows)), self._model.device
        input_ids = index_tensor([row + [self._pad_id] * (width - len(row)) for row in rows], device)
        mask = index_tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device)
        return self._model(input_ids=input_ids, attention_mask=mask).logits[:, 0].float()


def _load(name: str, options: dict[str, Any]) -> PreTrainedModel:
    with loading_whole():
        model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The reward model {name!r} has no weights for {', '.join(missing[:3])}, so its rewards would be random. "
            "Name a trained sequence classifier."
        )
    return model
