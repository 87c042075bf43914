"""The engine's own copy of each model, with its cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from umbel.generation.linear import prepacked_linears
from umbel.generation.protocol import Sampling
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.compiler import Compiler
from umbel.kernels.paged_plain import PagedAttention, Pool, Segments
from umbel.modeling.attention import routed_attention, routed_inputs
from umbel.modeling.layers import compiled_layers
from umbel.modeling.target import Target
from umbel.modeling.twin import twin

_TYPICAL_ROWS = 32


@dataclass(frozen=True)
class Kernels:
    """What a step runs on. The defaults serve any device."""

    attention: type[PagedAttention] = PagedAttention
    compiler: Compiler | None = None
    graphs: bool = False


class Runner:
    """Runs the model, and any teacher beside it, on rows of one token each. Call it within `mode`.

    Attributes:
        pages: How many the cache has room for.
    """

    def __init__(self, model: PreTrainedModel, sampling: Sampling, target: Target, kernels: Kernels, page: int) -> None:
        self.device, self.kernels = model.device, kernels
        self._sampling, self._target, self._page = sampling, target, page
        self._changes = ExitStack()
        with self.mode():
            sources = (model, sampling.mixture.teacher) if sampling.mixture else (model,)
            self._models = [(self._own(source), list[Pool]()) for source in sources]
        self.pages = 0

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Any thread may drive the engine, and each has settings of its own."""
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with on_device, torch.inference_mode(False), torch.no_grad(), self._target.autocast():
            yield

    def logits(
        self, tokens: Tensor, positions: Tensor, places: Tensor, levels: Sequence[Segments], keep: Tensor | int = 0
    ) -> Tensor:
        """What to draw from after each of the rows `keep`, or after all. The arguments are a `PagedAttention`'s."""
        attention = self.kernels.attention(positions, places, levels)
        positions = positions.clamp(min=0)[None]
        own = self._forward(*self._models[0], tokens, positions, attention, keep)
        if (mixture := self._sampling.mixture) is None:
            return own
        teacher_logits = self._forward(*self._models[1], mixture.readable(tokens), positions, attention, keep)
        return mixture.logits(own, teacher_logits, self._sampling.temperature)

    def grow(self, pages: int) -> None:
        """A layer at a time, so that the old cache and the new never both exist whole."""
        for _, pools in self._models:
            for number, pool in enumerate(pools):
                pools[number] = Pool(*(F.pad(each, (0, 0, 0, 0, 0, 0, 0, pages - self.pages)) for each in pool))
        self.pages = pages

    def close(self) -> None:
        self._changes.close()  # a replaced `forward` refers to its module, so the memory would wait for the collector
        self._models = []

    def _own(self, source: PreTrainedModel) -> PreTrainedModel:
        model = twin(source)
        model.config.get_text_config().pad_token_id = None  # or some models wait for the device, to look for padding
        self._changes.enter_context(routed_attention(model))
        compiler = self.kernels.compiler
        changes = compiled_layers(model, compiler) if compiler else prepacked_linears(model, _TYPICAL_ROWS)
        self._changes.enter_context(changes)
        return model

    def _forward(
        self,
        model: PreTrainedModel,
        pools: list[Pool],
        tokens: Tensor,
        positions: Tensor,
        attention: PagedAttention,
        keep: Tensor | int,
    ) -> Tensor:
        calls = count()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if (number := next(calls)) == len(pools):  # only a layer's own call tells its sizes
                empty = (each.new_zeros(self.pages, each.size(1), self._page, each.size(3)) for each in (key, value))
                pools.append(Pool(*empty))
            return attention(query, key, value, pools[number], options)

        return model(**routed_inputs(tokens[None], positions, attend), logits_to_keep=keep).logits[0]
