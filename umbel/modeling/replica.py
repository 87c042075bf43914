"""A plain copy of a sharded model to sample from, so that ranks need not decode in step with each other."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.modeling.sharding import named_tensors, whole
from umbel.utils.models import whole_shape


class Replica:
    """Its parameters have their shapes at all times, but take memory only while it is `filled`.

    Make it before an engine wraps `source`.

    Args:
        dtype: Of its floating-point parameters. None keeps the source's.
    """

    def __init__(self, source: PreTrainedModel, device: torch.device, dtype: torch.dtype | None = None) -> None:
        def placeholder(parameter: Tensor) -> nn.Parameter:
            kind = dtype if dtype and parameter.is_floating_point() else parameter.dtype
            shape = whole_shape(parameter)
            return nn.Parameter(torch.zeros((), dtype=kind, device=device).expand(shape), requires_grad=False)

        self.source = source
        placeholders = {id(each): placeholder(each) for each in source.parameters()}
        self.model = copy.deepcopy(source, memo=placeholders).to(device)

    @contextmanager
    def filled(self, module: str = "") -> Iterator[None]:
        """Gather the current weights of `module`, or of all. Every rank must do so together."""
        sources = named_tensors(self.source.get_submodule(module))
        state = self.model.get_submodule(module).state_dict(keep_vars=True)
        names = {tensor: name for name, tensor in state.items()}  # a tied weight comes once
        placeholders = {tensor: tensor.data for tensor in names if isinstance(tensor, nn.Parameter)}
        try:
            for tensor, name in names.items():
                tensor.data = whole(sources[name]).to(tensor)
            yield
        finally:
            for tensor, placeholder in placeholders.items():
                tensor.data = placeholder
