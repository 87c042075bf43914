"""Choosing the number of draft tokens for a batch, from a cost model and from how many drafts have been accepted.

The choice never depends on a clock. It changes how results are rounded, so it has to be the same in every run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from transformers import PreTrainedModel

from umbel.generation.waves import cache_itemsize, cached_sizes
from umbel.modeling.experts import experts_in
from umbel.modeling.footprint import Footprint, experts_per_token
from umbel.modeling.target import Target
from umbel.utils.models import whole_shape
from umbel.utils.tensors import has_native_bf16

MAX_DRAFTS = 15
_CHOICES = (1, 2, 4)  # Each needs its own CUDA graphs, and a fifth draft is seldom accepted.
_MIN_GAIN = 1.1  # a margin for the errors of the cost model
# Until there are counts, assume these chances that a draft is accepted if all the drafts before it were.
_PRIOR, _PRIOR_PASSES = np.array([0.28, 0.45, 0.55, 0.6]), 32
_HALF_LIFE = 256  # Counts halve in this many steps, so drafts that were turned off are tried again.


class Rates(NamedTuple):
    """The speeds of a typical device. Only their ratios matter.

    Attributes:
        layer: The seconds that a layer's kernel launches take.
        drafting: The seconds that each draft's lookup adds to a step. Accepting drafts adds as much as two lookups.
        weights, cache: The bytes per second at which weights and the KV cache are read.
        matmul, attention: The FLOPs per second of linear layers and of attention.
        logits: The logits per second that the sampler processes.
    """

    layer: float
    drafting: float
    weights: float
    cache: float
    matmul: float
    attention: float
    logits: float

    @classmethod
    def of(cls, target: Target, dtype: torch.dtype) -> Self:
        if target.is_accelerator:
            matmul = 7e14 if dtype.itemsize == 2 else 4e13  # These were fitted to an H100's kernel times in bf16.
            return cls(12 * 3.4e-6, 2e-5, 2.7e12, 2.7e12, matmul, matmul / 4, 4e11)
        threads = torch.get_num_threads()
        is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16(on_cpu=True))
        memory, matmul = 1.5e10 * min(threads, 4), (6e10 if is_native else 5e9) * threads
        return cls(1.2e-3, 5e-4, memory, memory / 4, matmul, 2e10 * threads, 2e8 * threads)


@dataclass(frozen=True)
class StepCost:
    """An estimate of the time that one model takes for a decoding step.

    Attributes:
        cached_bytes: The size of one token in the KV cache.
        attention_flops: The FLOPs that one query token spends on one cached token.
        window, windowed: The size of the sliding window, and the share of the layers that have it.
        expert_share, chosen_share: The share of the weights that are experts, and of the experts that a token uses.
    """

    rates: Rates
    footprint: Footprint
    weight_bytes: float
    cached_bytes: float
    attention_flops: float
    window: int
    windowed: float
    expert_share: float
    chosen_share: float

    @classmethod
    def of(cls, model: PreTrainedModel, target: Target, is_int8: bool) -> Self:
        config, dtype = model.config.get_text_config(), target.precision or model.dtype
        footprint, (values, _) = Footprint.of(model, target.precision), cached_sizes(model)
        layer = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
        heads = getattr(layer, "num_attention_heads", None) or 1
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        experts = [whole_shape(each) for module in experts_in(model) for each in module.parameters()]
        return cls(
            Rates.of(target, dtype),
            footprint,
            min(footprint.weights, footprint.parameters * dtype.itemsize),
            values * cache_itemsize(model, dtype, is_int8),
            2 * values * heads / (getattr(layer, "num_key_value_heads", None) or heads),
            window,
            sum(kind in ("sliding_attention", "chunked_attention") for kind in kinds) / len(kinds) if window else 0,
            sum(shape.numel() for shape in experts) / footprint.parameters,
            experts_per_token(config) / experts[0][0] if experts else 1,
        )

    def seconds(self, rows: int, width: int, own: Sequence[int], shared: Sequence[int]) -> float:
        """Return the time of a step that feeds `width` tokens for each of `rows` rows.

        Args:
            own, shared: The lengths in tokens of each row's own pages, and of the prefix that it shares with its group.
        """
        rates, model, tokens = self.rates, self.footprint, rows * width
        unread = self.expert_share * (1 - min(self.chosen_share, 1)) ** tokens
        linear = math.hypot(
            self.weight_bytes * (1 - unread) / rates.weights, 2 * model.parameters * tokens / rates.matmul
        )
        # A row's drafts share one read of its keys. A shared prefix is read so seldom that only its FLOPs count.
        reading = self._keys(own) * self.cached_bytes / rates.cache
        attending = (self._keys(own) + self._keys(shared)) * width * self.attention_flops / rates.attention
        fixed = model.layers * rates.layer + (width + 1) * rates.drafting * (width > 1)
        return fixed + linear + math.hypot(reading, attending) + tokens * model.vocabulary / rates.logits

    def _keys(self, lengths: Sequence[int]) -> float:
        near = sum(min(length, self.window) for length in lengths) if self.windowed else 0
        return self.windowed * near + (1 - self.windowed) * sum(lengths)


class DraftCount:
    """A policy that chooses the number of drafts with the highest expected throughput, which may be 0.

    Args:
        costs: The cost of the model, and of any teacher that decodes with it.
    """

    def __init__(self, costs: Sequence[StepCost]) -> None:
        self._costs = costs
        self._tried, self._accepted = np.zeros(len(_PRIOR)), np.zeros(len(_PRIOR))

    def choose(self, rows: int, own: Sequence[int], shared: Sequence[int], limit: int = MAX_DRAFTS) -> int:
        """Return the number of drafts for a batch, up to `limit`. The other arguments are as in `StepCost.seconds`."""
        chances = (self._accepted + _PRIOR * _PRIOR_PASSES) / (self._tried + _PRIOR_PASSES)
        tokens = [_MIN_GAIN, *(1 + chances.cumprod().cumsum())]

        def speed(drafts: int) -> float:
            return tokens[drafts] / sum(cost.seconds(rows, 1 + drafts, own, shared) for cost in self._costs)

        return max((drafts for drafts in (0, *_CHOICES) if drafts <= limit), key=speed, default=0)

    def record(self, steps: int, kept: Sequence[int]) -> None:
        """Count the results of some steps. `kept[n]` is the number of times that a row kept more than n tokens."""
        decay, depth = 0.5 ** (steps / _HALF_LIFE), min(len(kept) - 1, len(_PRIOR))
        self._tried *= decay
        self._accepted *= decay
        self._tried[:depth] += kept[:depth]
        self._accepted[:depth] += kept[1 : depth + 1]
