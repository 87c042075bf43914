"""Presenting samples to a user's reward functions, by the keywords that TRL's take."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from umbel.data.prompts import decode_completion
from umbel.rewards import RewardModel, RewardRunner
from umbel.trainers.base.config import BaseConfig
from umbel.types import Sample

RewardSource: TypeAlias = str | nn.Module | Callable[..., Any]


class RewardFunctions:
    """The reward functions of a run.

    Attributes:
        names: Of each function, as in the metrics.
    """

    def __init__(
        self,
        sources: RewardSource | Sequence[RewardSource] | None,
        reward_tokenizers: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None,
        weights: Sequence[float] | None,
        tokenizer: PreTrainedTokenizerBase,
        args: BaseConfig,
    ) -> None:
        functions = _as_list(sources)
        tokenizers = _as_list(reward_tokenizers) or [None] * len(functions)
        weights = [1.0] * len(functions) if weights is None else weights
        for name, values in (("reward_processing_classes", tokenizers), ("reward_weights", weights)):
            if len(values) != len(functions):
                raise ValueError(
                    f"`{name}` has {len(values)} entries, but there are {len(functions)} reward functions. Give one "
                    "for each, in the same order."
                )
        self._runner = RewardRunner([_as_function(*pair, args) for pair in zip(functions, tokenizers, strict=True)])
        self._tokenizer = tokenizer
        self.names = self._runner.names
        self._weights = torch.tensor(weights, dtype=torch.float32)

    def weights_for(self, columns: int) -> Tensor:
        """Each function's weight in the total. With no functions, a hook's own `columns` of rewards weigh alike."""
        return self._weights if self.names else torch.ones(columns)

    def __call__(self, samples: list[Sample], **shared: Any) -> Tensor:
        """`[samples, functions]`. Each function also gets the keywords `shared`."""
        if not samples:
            return torch.zeros(0, len(self.names))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(samples):
                raise ValueError(f"`log_extra({column!r}, …)` needs {len(samples)} values, one for each completion.")
            for sample, value in zip(samples, values, strict=True):
                sample.extras[column] = value

        shared["log_extra"] = log_extra
        prompts = [sample.prompt.content for sample in samples]
        ids = [sample.completion.id_array.tolist() for sample in samples]
        completions = [decode_completion(self._tokenizer, *pair) for pair in zip(prompts, ids, strict=True)]
        ours = {"prompts": prompts, "completions": completions, "completion_ids": ids}

        fields = [{**sample.prompt.row, **sample.extras} for sample in samples]
        names = dict.fromkeys(name for row in fields for name in row if name != "prompt")
        if clashes := [name for name in names if name in ours or name in shared]:
            raise ValueError(f"The column {clashes[0]!r} has the name of a keyword of reward functions. Rename it.")
        theirs = {name: [row.get(name) for row in fields] for name in names}
        return self._runner(ours | theirs, shared, [sample.prompt.index for sample in samples])


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _as_function(source: Any, tokenizer: PreTrainedTokenizerBase | None, args: BaseConfig) -> Callable[..., Any]:
    if isinstance(source, str) or (isinstance(source, nn.Module) and hasattr(source, "config")):
        batch_size, trust = args.per_device_train_batch_size, args.trust_remote_code
        return RewardModel(source, tokenizer, batch_size, args.device, trust_remote_code=trust)
    if not callable(source):
        raise TypeError(f"`reward_funcs` holds {source!r:.80}. Give a function, a sequence classifier or its name.")
    return source
