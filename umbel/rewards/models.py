"""Using a sequence classification model as a reward function."""

import warnings
from typing import Any, Literal

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from umbel.data.encoder import Encoder
from umbel.data.messages import are_blocks
from umbel.data.scored_text import scored_ids
from umbel.modeling.sharding import is_sharded, whole_copy
from umbel.modeling.traits import context_length
from umbel.utils.classifiers import TEXT_END
from umbel.utils.models import base_model, inference, load_tokenizer, loading_whole
from umbel.utils.tensors import index_tensor


class RewardModel:
    """A reward function that scores each prompt and completion with a classifier, `batch_size` at a time.

    Args:
        label: For a model with several labels, the index or name of the label whose log-odds are the reward.
        truncation: The side from which to truncate an input that is longer than the model's context.
    """

    is_thread_safe = False

    def __init__(
        self,
        model: str | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        batch_size: int = 8,
        device: torch.device | None = None,
        *,
        label: int | str | None = None,
        truncation: Literal["left", "right"] | None = None,
        **load_options: Any,
    ) -> None:
        self._model = _load(model, load_options) if isinstance(model, str) else model
        self._model = whole_copy(self._model) if is_sharded(self._model) else self._model
        base = base_model(self._model)
        self.__name__ = base.name_or_path.rstrip("/").rpartition("/")[2] or type(base).__name__
        if base.can_generate():
            raise ValueError(
                f"The reward model {self.__name__!r} must be a sequence classifier with one label. For any other "
                "model, write a reward function that turns its outputs into a number."
            )
        self._label, self._truncation = _label_index(base.config, label, self.__name__), truncation
        if device is not None and not getattr(base, "hf_device_map", None):
            self._model.to(device)
        trust = load_options.get("trust_remote_code", False)
        self._tokenizer = tokenizer or load_tokenizer(base, "reward_processing_classes", trust_remote_code=trust)
        self._encoder = Encoder(self._tokenizer)
        self._max_length = min(filter(None, (context_length(base), self._tokenizer.model_max_length)))
        # A classifier finds the end of a row by its own pad token id. Without one, it can only take unpadded rows.
        self._pad_id = base.config.get_text_config().pad_token_id
        self._batch_size = 1 if self._pad_id is None else batch_size

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        rows = [self._fit(self._encode(*pair)) for pair in zip(prompts, completions, strict=True)]
        with inference(self._model):
            starts = range(0, len(rows), self._batch_size)
            return torch.cat([self._score(rows[start : start + self._batch_size]) for start in starts]).tolist()

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        """Tokenize a prompt and completion with escaping, so that the policy cannot forge control tokens."""
        template, trained_end = self._encoder.template, getattr(self._model.config, TEXT_END, None)
        completion = template.escaped_text(completion) if isinstance(prompt, str) else list(map(_as_read, completion))
        end = template.text.end_ids if trained_end is None else [trained_end]
        return scored_ids(self._encoder, prompt, completion, end)

    def _fit(self, ids: list[int]) -> list[int]:
        """Truncate `ids` to the limit. The first and last tokens are kept, because a classifier reads one of them."""
        limit = self._max_length
        if len(ids) <= limit:
            return ids
        if self._truncation:
            return ids[:1] + ids[1 - limit :] if self._truncation == "left" else ids[: limit - 1] + ids[-1:]
        problem = (
            f"The reward model {self.__name__!r} reads {limit} tokens at most, but a prompt with its completion is "
            "longer. Set `reward_model_truncation` to 'left' or 'right'."
        )
        if not getattr(self._model.config.get_text_config(), "rope_parameters", None):
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)  # RoPE extends past the limit, although quality suffers
        return ids

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        width, device = max(map(len, rows)), self._model.device
        input_ids = index_tensor([row + [self._pad_id] * (width - len(row)) for row in rows], device)
        mask = index_tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device)
        logits = self._model(input_ids=input_ids, attention_mask=mask).logits.float()
        if logits.size(-1) == 1 or self._model.config.problem_type in ("regression", "multi_label_classification"):
            return logits[:, self._label]
        others = torch.cat([logits[:, : self._label], logits[:, self._label + 1 :]], dim=-1)
        return logits[:, self._label] - others.logsumexp(-1)


def _label_index(config: Any, label: int | str | None, name: str) -> int:
    if config.num_labels == 1:
        return 0
    numbers = {str(key): number for number, word in config.id2label.items() for key in (number, word)}
    if str(label) not in numbers:
        raise ValueError(
            f"The reward model {name!r} must be a sequence classifier with one label, but has "
            f"{list(config.id2label.values())}. Choose the one to reward with `reward_model_label`."
        )
    return numbers[str(label)]


def _as_read(message: Any) -> Any:
    """Convert a tool result that is a list to the text that the policy read. Reward functions get it as a list."""
    content = message.get("content")
    return {**message, "content": str(content)} if isinstance(content, list) and not are_blocks(content) else message


def _load(name: str, options: dict[str, Any]) -> PreTrainedModel:
    with loading_whole():
        model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The reward model {name!r} has no weights for {', '.join(missing[:3])}, so its rewards would be random. "
            "Name a trained sequence classifier."
        )
    return model
