"""An unsharded copy of a sharded model for sampling, so that ranks do not have to decode in lockstep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.modeling.sharding import named_tensors, whole
from umbel.utils.models import copy_onto, is_packed, whole_shape


class Replica:
    """An unsharded copy of `source` whose parameters always have their shapes, but use memory only inside `filled`.

    Create it before FSDP2 or DeepSpeed wraps `source`.

    Args:
        dtype: The dtype of the floating-point parameters. None keeps the source's dtypes.
    """

    def __init__(self, source: PreTrainedModel, device: torch.device, dtype: torch.dtype | None = None) -> None:
        def placeholder(parameter: Tensor) -> nn.Parameter:
            casts = dtype and parameter.is_floating_point() and not is_packed(parameter)
            empty = torch.zeros((), dtype=dtype if casts else parameter.dtype, device=device)
            empty = empty.expand(whole_shape(parameter))
            if not is_packed(parameter):
                return nn.Parameter(empty, requires_grad=False)
            packed: Any = parameter
            layout = {name: getattr(packed, name) for name in ("quant_state", "quant_type", "quant_storage")}
            return type(packed)(empty, requires_grad=False, bnb_quantized=True, **layout)

        self.source = source
        placeholders = {id(each): placeholder(each) for each in source.parameters()}
        self.model = copy_onto(source, device, placeholders)

    @contextmanager
    def filled(self, module: str = "") -> Iterator[None]:
        """Gather the current weights of the submodule `module`, or of the whole model. Every rank must call this."""
        sources = named_tensors(self.source.get_submodule(module))
        own = self.model.get_submodule(module)
        # Unlike the state dict, this lists a tied weight once and omits the constant scales of 4-bit weights.
        names = {tensor: name for name, tensor in (*own.named_parameters(), *own.named_buffers()) if name in sources}
        placeholders = {tensor: tensor.data for tensor in names if isinstance(tensor, nn.Parameter)}
        try:
            for tensor, name in names.items():
                tensor.data = whole(sources[name]).to(tensor)
            yield
        finally:
            for tensor, placeholder in placeholders.items():
                tensor.data = placeholder
